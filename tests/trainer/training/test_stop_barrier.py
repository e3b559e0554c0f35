"""Workers that are stopped while they run stop at one step, with nothing left half done."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.runs import ALONE, learn
from trainer.training.stop_barrier import StopBarrier
from trainer.training.trainer import Trainer


def stopped_at(limit):
    barrier = StopBarrier()
    barrier.release(limit)
    return barrier


@pytest.mark.parametrize("pipeline", ["serial", "sync", "semi_sync"])
def test_a_stopped_run_equals_one_that_was_planned_to_end_at_that_step(tiered_case, pipeline):
    case = tiered_case(pipeline)
    trainer = Trainer(*case, ALONE)
    assert [report.step for report in trainer.train(1000, stopped_at(21))] == [21]
    planned = Trainer(*case, ALONE)
    list(planned.train(21))
    assert torch.equal(learn(trainer, 25), learn(planned, 25))


def test_a_stop_in_the_warm_up_does_not_start_the_next_schedule(cases):
    config, *others = cases("semi_sync", semi_sync={"warmup_steps": 40})[1]
    trainer = Trainer(config, *others, ALONE)
    assert [report.step for report in trainer.train(1000, stopped_at(30))] == [30]


def test_workers_stop_together_however_far_apart_they_were():
    barriers, started = [StopBarrier() for _ in range(3)], threading.Event()

    def work(barrier, pause):
        count = 0
        while barrier.allows(count + 5):
            count += 5
            time.sleep(pause)
            if count > 50:
                started.set()
        return count

    with ThreadPoolExecutor() as pool:
        counts = pool.map(work, barriers[:2], [0.001, 0.004])
        assert started.wait(60)
        limit = max(barrier.hold() for barrier in barriers)
        for barrier in barriers:
            barrier.release(limit)
        assert [*counts, work(barriers[2], 0)] == [limit] * 3
