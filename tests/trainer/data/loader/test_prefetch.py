import threading
from functools import partial
from itertools import count

import pytest

from trainer.core.errors import UserError
from trainer.data.loader.prefetch import FILES_AHEAD, prefetch, prefetch_chain


@pytest.mark.parametrize("good", [0, 1, 5])
def test_an_error_in_reading_ahead_comes_after_all_that_was_read_before_it(good):
    def stream(name):
        yield from (partial(int, n) for n in range(good))
        raise UserError(name)

    found = []
    with pytest.raises(UserError, match="first"):
        found.extend(prefetch(prefetch_chain(map(stream, ["first", "second"])), "encode", 2))
    assert found == [*range(good)]


def test_threads_go_only_so_far_into_endless_streams():
    taken, ahead = [], threading.Semaphore(0)

    def stream():
        for n in count():
            taken.append(name := threading.current_thread().name)
            if name.startswith("read"):
                ahead.release()
            yield n

    items = prefetch_chain(stream() for _ in count())
    assert [next(items) for _ in range(10)] == [*range(10)]
    assert all(ahead.acquire(timeout=60) for _ in range(FILES_AHEAD))
    items.close()
    assert sum(name.startswith("read") for name in taken) <= FILES_AHEAD + 1
