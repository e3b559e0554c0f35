import gc
import os
from functools import cache
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from tests.support.notations import notated_config
from tests.support.ranks import Ranks
from tests.support.recommending import retriever
from tests.support.runs import run
from tests.support.s3 import proxied_bucket
from tests.support.samples import sharded
from tests.support.scoring import Trained, rich_config
from trainer.io.folder import Folder

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)  # other tests are running on the other cores
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    # xdist would deal the files with the fewest tests last, but those are the long, whole runs.
    config.option.loadscopereorder = False


def pytest_collection_finish():
    gc.freeze()  # the imports hold no garbage to look for


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def ranks():
    with Ranks("cpu", 4) as started:
        yield started


@pytest.fixture(scope="session")
def gpu_ranks():
    with Ranks("cuda", 4) as started:
        yield started


@pytest.fixture(scope="session")
def interpreter():
    """A process that runs Triton's kernels on the CPU, as is settled when Triton is imported."""
    with Ranks("cpu", 1, spawn=True) as started:
        with patch.dict(os.environ, TRITON_INTERPRET="1"):
            started.run(1, bool)
        yield started


@pytest.fixture(scope="session")
def trained(ranks, tmp_path_factory):
    """A full save by two workers, and on it a delta by one, so its chunks are cut in two ways."""
    folder, cuts = tmp_path_factory.mktemp("trained"), sharded("column_wise", "row_wise")
    first = run(ranks, 2, rich_config(folder, tables=cuts), 3, 4)  # both saves are full
    config = rich_config(folder, train={"batch_size": 13})
    second = run(ranks, 1, config, 5, start=first.start(), scored=True)
    assert len(second.start().manifest.layers) == 2
    return Trained(second.checkpoint, second.valid.metrics(config.data.label))


@pytest.fixture(scope="session")
def notated(tmp_path_factory):
    """A model with a vector, a padded list, pairs, and a list of words."""
    return Trained.alone(notated_config(tmp_path_factory.mktemp("notated")))


@pytest.fixture(scope="session")
def retrievers(tmp_path_factory):
    """Gives a retrieval model by its name, and trains it when it is first asked for."""
    return cache(lambda name: retriever(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def store():
    """An empty bucket, and the proxy in front of it."""
    with proxied_bucket() as (uri, variables, proxy), patch.dict("os.environ", variables):
        yield Folder(uri), proxy


@pytest.fixture
def proxy(store):
    yield store[1]
    store[1].reset()
