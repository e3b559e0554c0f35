import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.faults import held_back, released_early, sound, without_waits
from trainer.pipeline.checker import check_run
from trainer.pipeline.executor import Executor, checked_program
from trainer.pipeline.lanes import make_lane
from trainer.pipeline.schedule import HOST, LaneKind, LaneSpec
from trainer.pipeline.stage import ScheduleError
from trainer.training.schedules import (
    COMPUTE,
    DISK,
    EMBEDDING,
    SEMI_SYNC,
    SEMI_SYNC_DELAYED,
    SERIAL,
    SYNC,
    rows_for,
)
from trainer.training.stages import EVALUATION, RESULTS, TRAINING

SCHEDULES = {"serial": SERIAL, "sync": SYNC, "semi_sync": SEMI_SYNC, "delayed": SEMI_SYNC_DELAYED}
BATCHES = 10


def complaint(schedule, fault, chosen):
    instructions, declarations = sound(schedule, BATCHES)
    with pytest.raises(ScheduleError) as error:
        check_run(fault(instructions, declarations, chosen=chosen), declarations, BATCHES)
    return str(error.value)


def first_race(schedule, chosen):
    """Without the chosen waits, and with no release for the checker to object to sooner."""

    def fault(instructions, declarations, chosen):
        kept = [i for i in instructions if i.action in ("wait", "run")]
        return without_waits(kept, declarations, chosen=chosen)

    return complaint(schedule, fault, chosen)


def moved(schedule, stage, **fields):
    return tuple(row._replace(**fields) if row.stage == stage else row for row in schedule)


@pytest.mark.parametrize("stages", [TRAINING, EVALUATION], ids=["training", "evaluation"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_run_far_longer_than_those_checked_is_sound(name, stages):
    program = checked_program(rows_for(SCHEDULES[name], stages), stages, RESULTS)
    instructions = list(program.instructions(101))
    check_run(instructions, program.declarations, 101)
    assert sum(i.action == "run" for i in instructions) == 101 * len(stages)


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_single_wait_is_needed(name):
    waits = [i for i in sound(SCHEDULES[name], BATCHES)[0] if i.action == "wait"]
    assert len(waits) >= 2 * BATCHES
    for wait in waits:
        assert complaint(SCHEDULES[name], without_waits, wait.__eq__)


@pytest.mark.parametrize("name", ["sync", "semi_sync", "delayed"])
def test_every_single_lifetime_across_lanes_is_needed(name):
    instructions, declarations = sound(SCHEDULES[name], BATCHES)
    releases = held_back(instructions, declarations)
    assert len(releases) >= 12 * BATCHES
    for release in releases:
        assert f"`{release.name}`" in complaint(SCHEDULES[name], released_early, release.__eq__)


def test_a_divisor_freed_early_is_named_with_its_stages():
    assert complaint(SYNC, released_early, lambda i: i[2:] == ("divisor", 4)) == (
        "`divisor`, written by route of batch 4, is released after agree_on_sizes of batch 8 "
        "while merge of batch 4 may still read it on the embedding lane."
    )


def test_embeddings_freed_under_the_compute_lane_are_named_with_their_stages():
    assert complaint(SEMI_SYNC, released_early, lambda i: i[2:] == ("sums", 4)) == (
        "`sums`, written by look_up of batch 4, is released after update_replicas of batch 3 "
        "while dense of batch 4 may still read it on the compute lane."
    )


def test_a_read_before_its_write_is_named_with_its_stages():
    assert first_race(SYNC, lambda i: i[1:] == (COMPUTE, "merge", 4)) == (
        "`embeddings` may be read by dense of batch 4 before merge of batch 4 writes it."
    )


def test_a_missing_wait_for_shared_state_is_named_with_its_stages():
    schedule = moved(SYNC, "update_replicas", lane=LaneSpec("other", LaneKind.STREAM))
    assert first_race(schedule, lambda i: i[1:3] == (EMBEDDING, "update_replicas")) == (
        "`replicas` may be touched at once by update_replicas of batch 0 and look_up of batch 1, "
        "and one of them changes it."
    )


def test_a_buffer_that_is_never_released_is_refused():
    def leak(instructions, _, chosen):
        return [i for i in instructions if not chosen(i)]

    message = complaint(SYNC, leak, lambda i: i.action == "release" and i.name == "gradient")
    assert message == "`gradient`, written by dense of batch 0, is never released."


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (
            moved(SYNC, "merge", lead=1),
            "`received_sums` may be read by merge .* exchange_embeddings",
        ),
        (
            moved(SYNC, "route", lead=0),
            "`needs` may be read by agree_on_sizes .* route",
        ),
        (moved(SYNC, "all_reduce", lane=DISK), "all_reduce is a collective"),
        (tuple(row for row in SYNC if row.stage != "update_dense"), "update_dense"),
        ((*SYNC, SYNC[-1]), "copy_out of batch 0 runs twice"),
    ],
    ids=["early", "late", "thread", "missing", "twice"],
)
def test_an_executor_refuses_a_faulty_schedule_before_it_runs(schedule, message):
    with pytest.raises(ScheduleError, match=message):
        Executor(
            schedule, TRAINING, RESULTS, None, lambda spec: make_lane(spec, torch.device("cpu"))
        )


STREAMS = [LaneSpec(name, LaneKind.STREAM) for name in "abcd"]


@settings(max_examples=10)
@given(st.lists(st.sampled_from(STREAMS), min_size=len(SYNC), max_size=len(SYNC)))
def test_stages_may_be_put_on_any_streams(lanes):
    schedule = tuple(
        row if row.lane == HOST else row._replace(lane=lane)
        for row, lane in zip(SEMI_SYNC_DELAYED, lanes, strict=True)
    )
    instructions, _ = sound(schedule, BATCHES)
    assert {i.lane for i in instructions} <= {*lanes, HOST}
