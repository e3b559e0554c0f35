import threading
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from benchmarks import host_time
from benchmarks.host_clock import HostClock
from benchmarks.scaling import generated_splits
from benchmarks.stock import Variant
from benchmarks.workloads import WORKLOADS
from tests.support.runs import plan_for
from trainer.pipeline.lanes import InlineLane

TINY = (
    *("train.batch_size=16", "model.bottom=[128]", "model.top=[8]"),
    *("model.cross_layers=1", "model.cross_rank=4", "tables.C2.sharding=row_wise"),
    *(f"tables.C{n}.rows=50" for n in range(1, 27)),
    *(f"data.generate.columns.C{n}.values=50" for n in range(1, 27)),
    "optimizer.sparse.lr=0.01",  # or the tables' updates would not show in the loss
)


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def test_two_ranks_of_stock_learn_what_shardline_does(ranks, tmp_path):
    config = host_time.config_of(WORKLOADS["dcn"].changed(TINY), window=4)
    case = config, plan_for(config, 2), generated_splits(config, str(tmp_path))
    variants = [Variant(pipeline, "tf32", "eager") for pipeline in ("base", "sparse_dist")]
    found = ranks.run(2, lambda peers: list(host_time.measure(*case, variants, peers)))
    for ours, *others in found:
        assert all(side.losses == pytest.approx(ours.losses, abs=1e-4) for side in others)

    sides = list(zip(*found, strict=True))
    assert len(list(host_time.table(sides))) >= 5
    waiting = [replace(side, missed={"a.py:7"}) for side in sides[1]]
    assert "a.py:7" in list(host_time.table([sides[0], waiting]))[-1]
    assert not list(host_time.astray(sides))
    other = [replace(side, losses=[x + 0.02 for x in side.losses]) for side in sides[1]]
    assert list(host_time.astray([sides[0], other]))


def test_the_clock_counts_other_threads_but_not_a_wait_that_spins():
    clock, spun, read = HostClock(torch.device("cpu")), threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (spin(0.1), spun.set(), read.wait()))
    with clock.without_waits():
        before = clock.read()
        InlineLane().wait(Mock(synchronize=lambda: spin(0.3)))
        thread.start()
        spun.wait()
        after = clock.read()
    read.set()
    assert 0.1 <= after.cpu - before.cpu < 0.3
    assert after.unwaited - before.unwaited <= after.wall - before.wall - 0.29
