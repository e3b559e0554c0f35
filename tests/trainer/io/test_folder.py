import pytest


@pytest.mark.parametrize("later", [b"a longer version", b"short", b"other one"])
def test_an_object_that_is_replaced_while_it_is_read_comes_whole(store, tmp_path, later):
    bucket, proxy = store
    folder = bucket / tmp_path.name
    folder.write("index", b"first one")

    def replace(request):
        if request.method == "GET":
            proxy.reset()
            folder.write("index", later)

    proxy.before = replace
    assert bytes(folder.read("index")) == later
