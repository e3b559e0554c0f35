from unittest.mock import Mock

import pytest
import torch

from trainer.pipeline.schedules import SCHEDULES, SERIAL, SYNC
from trainer.pipeline.stages import forward_stages, training_stages
from trainer.pipeline.tasks import Key, unroll

# Only the declarations are looked at.
STAGES = forward_stages(iter([]), Mock(), torch.device("cpu")) + training_stages(Mock(), Mock())


def tasks_of(schedule, batches):
    ticks = unroll(schedule, {stage.name: stage for stage in STAGES}, batches)
    return {task.key: task for tick in ticks for task in tick}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("batches", [1, 2, 10])
def test_every_stage_runs_once_for_every_batch_after_what_it_reads(name, batches):
    place = {key: index for index, key in enumerate(tasks_of(SCHEDULES[name], batches))}
    assert place.keys() == {Key(stage.name, b) for stage in STAGES for b in range(batches)}
    producers = {value: stage.name for stage in STAGES for value in stage.writes}
    for stage in STAGES:
        for value in stage.reads:
            assert all(place[producers[value], b] < place[stage.name, b] for b in range(batches))


def test_serial_has_one_lane_and_so_nothing_to_wait_for():
    assert not any(task.waits or task.borrowed for task in tasks_of(SERIAL, 3).values())


def test_sync_prepares_later_batches_without_waiting_for_the_current_step():
    tasks = tasks_of(SYNC, 10)
    order = list(tasks)
    for stage in ("read", "copy_in", "route", "exchange_lengths", "exchange_ids"):
        assert tasks[stage, 5].lane not in ("compute", "embedding")
        assert {key.batch for key in tasks[stage, 5].waits} <= {5}
        assert order.index((stage, 5)) < order.index(("update_shards", 4))


def test_the_divisor_is_waited_for_and_protected_on_the_lane_that_divides():
    merge = tasks_of(SYNC, 10)["merge", 5]
    assert (merge.waits, merge.borrowed) == ({Key("route", 5)}, ["divisor"])


def test_shared_state_orders_batches_when_its_stages_are_on_different_lanes():
    moved = tuple(
        row._replace(lane="other") if row.stage == "update_dense" else row for row in SYNC
    )
    tasks = tasks_of(moved, 10)
    assert tasks["update_dense", 5].waits == {Key("dense", 5), Key("all_reduce", 5)}
    assert Key("update_dense", 5) in tasks["dense", 6].waits
