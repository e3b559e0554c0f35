from dataclasses import replace

import pytest

from benchmarks.harness.batches import generated_splits
from benchmarks.scaling import host_sides, host_time
from benchmarks.stock.variants import Variant
from benchmarks.workloads import WORKLOADS
from tests.support.runs import plan_for

TINY = (
    *("train.batch_size=16", "model.bottom=[128]", "model.top=[8]"),
    *("model.cross_layers=1", "model.cross_rank=4", "tables.C2.sharding=row_wise"),
    *(f"tables.C{n}.rows=50" for n in range(1, 27)),
    *(f"data.generate.columns.C{n}.values=50" for n in range(1, 27)),
    "optimizer.sparse.lr=0.01",  # or the tables' updates would not show in the loss
)


@pytest.mark.slow
def test_stock_torchrec_on_two_ranks_has_the_losses_of_shardline(ranks, tmp_path):
    config = host_sides.config_of(WORKLOADS["dcn"].with_settings(TINY), window=4)
    plan = plan_for(config, 2)
    splits = generated_splits(config, str(tmp_path))
    variants = [Variant(pipeline, "tf32", "eager") for pipeline in ("base", "sparse_dist")]

    def measure(communicator):
        return list(host_sides.measure(config, plan, splits, variants, communicator))

    by_rank = ranks.run(2, measure)
    for ours, *others in by_rank:
        assert all(side.loss == pytest.approx(ours.loss, abs=1e-4) for side in others)
        assert len(ours.windows) == len(others[0].windows) == 3

    ours, *peers = zip(*by_rank, strict=True)
    assert len(host_time.table(ours, peers)) == 3
    waiting = [replace(side, missed_waits={"a.py:7"}) for side in peers[0]]
    assert "a.py:7" in list(host_time.notes([waiting]))[-1]
    assert not list(host_time.loss_mismatches(ours, peers))
    other = [replace(side, loss=side.loss + 0.02) for side in peers[0]]
    assert list(host_time.loss_mismatches(ours, [other]))
