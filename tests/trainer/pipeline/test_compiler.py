"""What overlaps, and what is held meanwhile."""

from collections import Counter

import pytest

from tests.support.faults import sound
from trainer.pipeline.schedule import HOST
from trainer.training.schedules import (
    COMPUTE,
    EMBEDDING,
    SEMI_SYNC,
    SEMI_SYNC_DELAYED,
    SERIAL,
    SYNC,
)
from trainer.training.stages import TRAINING

BATCHES = 30


def overlaps(schedule, stage, batch):
    """Return the tasks that may run at the same time as this one."""
    over, follows = {row.lane: set() for row in schedule} | {HOST: set()}, {}
    for action, lane, *task in sound(schedule, BATCHES)[0]:
        if action == "wait":
            over[lane] |= follows[*task]
        elif action == "run":
            over[lane] |= over[HOST] | {(*task,)}
            follows[*task] = set(over[lane])
    return {
        x for x in follows if x not in follows[stage, batch] and (stage, batch) not in follows[x]
    }


def most_held(schedule):
    writes = {stage.name: stage.writes for stage in TRAINING}
    held, most = Counter(), Counter()
    for action, _, name, _ in sound(schedule, BATCHES)[0]:
        if action == "run":
            held.update(writes[name])
        elif action == "release":
            held[name] -= 1
        most |= held
    return most


def test_serial_overlaps_nothing():
    assert not overlaps(SERIAL, "dense", 15)


def test_sync_prepares_later_batches_but_looks_none_up():
    beside = overlaps(SYNC, "dense", 15)
    assert {("copy_in", 19), ("route", 19), ("exchange_ids", 16)} <= beside
    assert not {stage for stage, _ in beside} & {"look_up", "update_shards"}


@pytest.mark.parametrize("schedule", [SEMI_SYNC, SEMI_SYNC_DELAYED])
def test_semi_sync_looks_up_and_exchanges_the_next_batch_during_the_dense_pass(schedule):
    wanted = {("update_shards", 14), ("look_up", 16), ("exchange_embeddings", 16), ("merge", 16)}
    assert wanted <= overlaps(schedule, "dense", 15)


def test_only_a_delayed_all_reduce_overlaps_the_next_dense_pass():
    assert ("all_reduce", 14) in overlaps(SEMI_SYNC_DELAYED, "dense", 15)
    assert ("all_reduce", 14) not in overlaps(SEMI_SYNC, "dense", 15)


@pytest.mark.parametrize(
    ("schedule", "copies"), [(SERIAL, 1), (SYNC, 1), (SEMI_SYNC, 2), (SEMI_SYNC_DELAYED, 2)]
)
def test_large_buffers_are_held_only_for_the_batches_that_overlap(schedule, copies):
    most = most_held(schedule)
    assert [most[name] for name in ("sums", "embeddings", "gradient")] == [copies] * 3


@pytest.mark.parametrize("schedule", [SYNC, SEMI_SYNC, SEMI_SYNC_DELAYED])
def test_the_tables_have_one_stream_and_small_buffers_come_earlier_on_others(schedule):
    rows = {row.stage: row for row in schedule}
    for stage in TRAINING:
        row = rows[stage.name]
        if {"shards", "replicas"} & {*stage.uses, *stage.changes}:
            assert row.lane == EMBEDDING
        if {"inputs", "divisor", "bags"} & {*stage.writes}:
            assert row.lead > rows["look_up"].lead
            assert row.lane not in (EMBEDDING, COMPUTE)
