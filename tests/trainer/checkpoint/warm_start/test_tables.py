"""Each id keeps its trained row as a table grows, and none gets another id's."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support.runs import (
    assert_matches_plain,
    plan_for,
    run,
    with_host_rows,
)
from tests.support.samples import click_config, tiered
from tests.support.warm import assert_same_scores, changed, plain_at
from trainer.checkpoint import restore
from trainer.checkpoint.whole_tensors import read_table
from trainer.core.hashing import hash_rows
from trainer.embeddings.plan import Shard
from trainer.ops.initializer import initial_rows

GROWN = {"user": {"rows": 900}, "item": {"rows": 2000}, "tag": {"rows": 170}}
IDS = np.arange(-5000, 5000)


def config_of(path, tiers, sharding, sparse="adagrad"):
    changes = {"optimizer": {"sparse": {"name": sparse, "lr": 0.1}}, "train": {"batch_size": 29}}
    return click_config(path, **tiered(*tiers, sharding=sharding, **changes))


def initial_table(config, name):
    table = config.tables[name]
    rows = torch.arange(table.rows)
    return initial_rows(config.run.seed, name, table.init_scale, rows, range(table.dim))


@pytest.fixture(scope="module")
def source(ranks, spread_file):
    """A full save and a delta, in chunks that are cut by rows and by columns."""
    config = config_of(spread_file, ["device"], ["column_wise", "row_wise"])
    outcome = run(ranks, 2, config, 4, 5, 6)
    assert len(outcome.start().manifest.layers) == 2
    return outcome


@pytest.mark.parametrize(
    ("workers", "tiers", "sharding"),
    [
        (1, ["device"], ["table_wise"]),
        (2, ["device"], ["data_parallel", "column_wise", "row_wise"]),
        (2, ["host", "disk"], ["row_wise"]),
        (3, ["disk", "host"], ["column_wise", "row_wise"]),
    ],
)
def test_each_trained_id_keeps_its_vector_and_state_in_a_grown_table(
    ranks, spread_file, source, workers, tiers, sharding
):
    config = changed(config_of(spread_file, tiers, sharding), tables=GROWN)
    options = {"plan": with_host_rows(plan_for(config, workers), 5), "start": source.start(False)}
    first = run(ranks, workers, config, 0, **options).checkpoint
    for name in GROWN:
        before = read_table(source.checkpoint, name)
        after = read_table(first, name)
        old, new = (hash_rows(IDS, len(table["weights"])) for table in (before, after))
        if config.tables[name].ids == "direct":
            old = new = np.arange(len(before["weights"]))
        trained = before["sum"].any(dim=1)[old].numpy()
        assert 0 < trained.sum() < len(trained)
        for kind in ("weights", "sum"):
            assert torch.equal(after[kind][new[trained]], before[kind][old[trained]])
        others = ~after["sum"].any(dim=1)
        assert torch.equal(after["weights"][others], initial_table(config, name)[others])
        copies = 1 if name == "tag" else len(after["sum"]) // len(before["sum"])
        assert after["sum"].any(dim=1).sum() == copies * before["sum"].any(dim=1).sum()

    trained_on = run(ranks, workers, config, 4, **options)
    assert_matches_plain(trained_on, config, plain=plain_at(first).train(4))


def test_copies_of_a_row_start_from_the_mean_of_its_column_shards_state(ranks, spread_file):
    saved = run(ranks, 2, config_of(spread_file, ["device"], ["column_wise"], "rowwise_adagrad"), 3)
    config = changed(
        config_of(spread_file, ["disk"], ["row_wise"], "rowwise_adagrad"), tables=GROWN
    )
    after = run(ranks, 2, config, 0, start=saved.start(resumes=False)).tensors()["user/sum"]
    torch.testing.assert_close(after[:, 0], saved.tensors()["user/sum"].mean(dim=1).repeat(3))


def test_a_smaller_direct_table_keeps_the_rows_that_it_still_has(ranks, clicks_file, source):
    config = config_of(clicks_file, ["host"], ["row_wise"])
    config = changed(config, tables={"tag": {"rows": 40}})
    after = run(ranks, 2, config, 0, start=source.start(resumes=False)).tensors()
    assert torch.equal(after["tag/weights"], source.tensors()["tag/weights"][:40])


class CountingStore:
    def __init__(self, shard):
        self.shards = [shard]
        self.counts = []

    def put(self, shard, ids, tensors, level):
        self.counts.append(len(ids))


def test_a_table_grows_a_few_copies_at_a_time(source):
    start = source.start()
    chunks = [x for layer in start.manifest.layers for x in layer if x.table == "item"]
    store = CountingStore(Shard("item", 0, range(400 * 1000), range(10)))
    with patch.object(restore, "COPY_BYTES", 2**16):
        restore.restore_rows(start.folder, start.manifest, [store], (), 2**20, {"item": 1000})
    assert sum(store.counts) == 1000 * sum(chunk.rows for chunk in chunks)
    assert max(store.counts) * (8 + 4 * 10) <= 2**16
    assert len(store.counts) < 1000


@pytest.mark.parametrize(
    "change", [{"rows": 450}, {"rows": 150}, {"ids": "direct"}, {"dim": 12}], ids=str
)
def test_a_table_whose_ids_or_columns_would_move_starts_fresh(ranks, spread_file, source, change):
    config = changed(config_of(spread_file, ["device"], ["table_wise"]), tables={"user": change})
    outcome = run(ranks, 1, config, 0, start=source.start(resumes=False))
    assert torch.equal(outcome.tensors()["user/weights"], initial_table(config, "user"))
    # The weights that read the old rows are not set loose on the new ones.
    expected = plain_at(source.checkpoint)
    expected.tables["user"] = torch.zeros_like(expected.tables["user"])
    assert_same_scores(outcome.checkpoint, expected)
