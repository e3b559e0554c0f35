import pytest

from tests.actors.serve.support import REQUEST, exported, row_by_row, serving_here
from tests.support.command import ROOT
from tests.support.server import TOKEN
from trainer.serving.export import Export


@pytest.fixture(scope="session")
def ranker(trained, tmp_path_factory):
    """The folder of the `trained` model's export."""
    return exported(trained, tmp_path_factory.mktemp("ranker"))


@pytest.fixture(scope="session")
def expected(ranker):
    """The scores of `REQUEST`."""
    scores = Export.open(ranker).predict(row_by_row(REQUEST))["score"].to_pylist()
    assert len({round(score, 4) for score in scores}) == 3
    return pytest.approx(scores, abs=1e-6)


@pytest.fixture(scope="package")
def server(ranker):
    with serving_here(ranker, TOKEN, max_body_mb=0.2, max_rows=300) as client:
        yield client


@pytest.fixture(scope="package")
def joining():
    """The server of a model whose `tags` were joined by | in training."""
    with serving_here(ROOT / "tests/trainer/checkpoint/format1/export") as client:
        yield client


@pytest.fixture(scope="package")
def retrieving(retrievers, tmp_path_factory):
    folder = exported(retrievers("two_tower"), tmp_path_factory.mktemp("retriever"))
    with serving_here(folder, name="films", max_top=50, max_rows=1000) as client:
        yield client
