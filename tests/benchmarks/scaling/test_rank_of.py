from unittest.mock import patch

import pytest
import torch

from benchmarks.scaling import rank_of
from benchmarks.scaling.lone_rank import LoneRank
from benchmarks.workloads import WORKLOADS
from trainer.planner.costs.step_time import StepTime

SIZES = {"user": 5000, "shop": 4000, "category": 30, "item": 3000}
TINY = (
    *("cluster.device=cpu", "train.batch_size=32", "model.top=[8]", "model.attention=[4]"),
    *(f"tables.{name}={{rows: {rows}, dim: 4}}" for name, rows in SIZES.items()),
    *(f"data.generate.columns.{name}.values={rows}" for name, rows in SIZES.items()),
    "data.generate.columns.history={values: 3000, length: 6, ragged: true}",
    "features.history.max_length=6",
)


def lone_rank(tmp_path, *settings):
    return LoneRank(WORKLOADS["din"].with_settings([*TINY, *settings]), 2, 2, str(tmp_path))


def test_the_rank_trains_just_the_rows_that_all_workers_batches_ask_of_it(tmp_path):
    rank = lone_rank(
        tmp_path,
        *(f"tables.{name}.sharding=row_wise" for name in ("user", "shop", "item")),
        *("tables.user.exchange=pooled", "tables.shop.exchange=rows"),
        "tables.category.sharding=data_parallel",
    )
    planned = rank.plan(16)
    trainer = rank.trainer(planned)
    before = {shard: parts["weights"].clone() for shard, parts in trainer.tables.tensors()}
    list(trainer.train(4))

    asked = {name: set() for name in SIZES}
    for number in range(2):
        for worker in range(16):
            lengths, ids, _ = rank.batch_of(planned, number, worker)
            by_feature = ids.split(lengths.sum(1).tolist())
            for feature, its_ids in zip(planned.config.features.values(), by_feature, strict=True):
                asked[feature.table].update(its_ids.tolist())
    asked["category"] = set(range(SIZES["category"]))  # the peers touch all of a replica
    for shard, parts in trainer.tables.tensors():
        changed = (parts["weights"] != before[shard]).any(1).nonzero().flatten() + shard.rows.start
        assert set(changed.tolist()) == asked[shard.table] & set(shard.rows) != set()


@pytest.mark.parametrize("ids", ["hash", "direct"])
def test_a_peers_batch_is_like_one_from_the_files(tmp_path, ids):
    rank = lone_rank(tmp_path, "train.batch_size=4096", f"tables.item.ids={ids}")
    planned = rank.plan(2)

    def history(worker):
        lengths, ids, _ = rank.batch_of(planned, 0, worker)
        rows, counts = ids[-lengths[-1].sum() :].unique(return_counts=True)
        return rows[counts.argsort()[-3:]].tolist(), [int(counts.sum()), len(rows)]

    own, peer = history(planned.rank), history(1 - planned.rank)
    assert own[0] == peer[0]
    assert own[1] == pytest.approx(peer[1], rel=0.05)
    assert not torch.equal(*(rank.batch_of(planned, n, 1 - planned.rank).lengths for n in (0, 1)))


def test_a_failing_case_leaves_the_others_rows(capsys):
    plan = LoneRank.plan

    def fails_for_three(rank, workers):
        assert workers != 3, "no plan"
        return plan(rank, workers)

    flags = ["--workload=din", "--workers=3", "--workers=2", "--profile"]
    with (
        patch("sys.argv", ["rank_of", *flags, *TINY]),
        patch.object(rank_of, "WINDOW", 2),
        patch.object(rank_of, "keep_freed_memory"),
        patch.object(LoneRank, "plan", fails_for_three),
        pytest.raises(SystemExit, match="din on 3"),
    ):
        rank_of.main()
    printed = capsys.readouterr()
    assert "| `din` | 2 |" in printed.out
    assert "aten::" in printed.out
    assert "no plan" in printed.err


def test_the_projection_adds_the_wire_to_the_measured_step():
    predicted = StepTime(dense=2e-3, tables=1e-3, exchanges=5e-3, cache_misses=0, host=0)
    row = rank_of.comparison(predicted, step_ms=4)
    assert (row["Predicted, ms"], row["Projected step, ms"]) == ("3.00 (-25%)", "9.00")
