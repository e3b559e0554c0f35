"""Batches and workers get even shares of the tokens. Run with -s to see the figures."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.runs import ALONE
from tests.support.samples import load_splits
from trainer.config import Config
from trainer.data.loader.sampler import cut

BATCH = 512
STEPS = 32
MAX_LENGTH = 2048


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    """Lengths from 32 on, by Pareto's law with an index of 1.2."""
    rng = np.random.default_rng(0)
    lengths = (32 * (1 + rng.pareto(1.2, BATCH * STEPS))).clip(max=MAX_LENGTH).astype(int)
    ids = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], np.ones(lengths.sum(), np.int32))
    table = pa.table({"y": lengths % 2, "row": np.arange(len(lengths)), "ids": ids})
    path = tmp_path_factory.mktemp("histories") / "data.parquet"
    pq.write_table(table.set_column(1, "row", [rng.permutation(len(lengths))]), path, 512)
    return str(path)


def splits_of(path, pooling):
    tree = {
        "data": {"train": path, "label": "y", "dense": ["row"], "dense_transform": "none"},
        "tables": {"t": {"rows": 2, "dim": 4, "ids": "direct"}},
        "features": {"ids": {"table": "t", "pooling": pooling, "max_length": MAX_LENGTH}},
        "train": {"batch_size": BATCH},
    }
    return load_splits(Config.model_validate(tree))


def epoch_of(splits, epoch=0):
    """Return the samples' rows and their lengths, each [steps, batch]."""
    batches = list(splits.loader("train", ALONE).epoch(epoch))
    rows = np.array([batch.array("dense")[:, 0] for batch in batches])
    return rows, np.array([batch.array("lengths")[0] for batch in batches])


def excess(lengths, workers):
    """Return by what share the busiest worker of each step has more tokens than the mean one."""
    slices = (cut(BATCH, workers, rank) for rank in range(workers))
    tokens = np.array([lengths[:, own].sum(1) for own in slices])
    return tokens.max(0).sum() / tokens.mean(0).sum() - 1


def test_the_busiest_worker_has_few_more_tokens_than_the_others(histories):
    plain, balanced = (splits_of(histories, pooling) for pooling in ("sum", "sequence"))
    assert plain.order != balanced.order
    (_, before), (rows, after) = epoch_of(plain), epoch_of(balanced)
    assert sorted(rows.ravel()) == list(range(BATCH * STEPS))
    for workers, limit in [(8, 0.03), (6, 0.15)]:
        print(workers, "workers:", excess(before, workers), excess(after, workers))
        assert excess(after, workers) < limit < excess(before, workers)
    largest = [x.sum(1).max() / x.sum(1).mean() - 1 for x in (before, after)]
    print("The largest batch:", *largest)
    assert largest[1] < 0.02 < largest[0]

    # Each epoch still mixes the samples anew: two of a batch meet again only by chance.
    again, _ = epoch_of(balanced, 1)
    shared = np.array([np.isin(again, batch).sum(1) for batch in rows])
    assert shared.max() < 2.5 * BATCH / STEPS
