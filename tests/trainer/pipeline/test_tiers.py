"""The tiers' stages under the checker, the simulated lanes and the audit."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.support.audit import AuditedLane, Undeclared
from tests.support.faults import faulty, sound_with_tiers, without_waits
from tests.support.runs import ALONE, learn, small_segments
from tests.support.simulation import Race, Simulation
from trainer.embeddings.storage.disk.cache import DiskCache
from trainer.embeddings.storage.slots import Slots
from trainer.pipeline.checker import check_run
from trainer.pipeline.compiler import Program
from trainer.pipeline.executor import checked_program
from trainer.pipeline.schedule import HOST, Row
from trainer.pipeline.stage import Declarations, ScheduleError
from trainer.runtime.host_memory import HostMemory
from trainer.training.schedules import (
    DISK,
    DISK_READS,
    EMBEDDING,
    PREFETCH,
    SEMI_SYNC,
    SERIAL,
    SYNC,
    batches_held,
    rows_for,
    with_tiers,
)
from trainer.training.stages import TRAINING
from trainer.training.tier_stages import tier_results, with_tier_stages
from trainer.training.trainer import Trainer

STOPS = (9, 12)
BATCHES = 10


@pytest.fixture(autouse=True)
def _on_disk():
    with small_segments():
        yield


def issued_last(*rows):
    """`sync` with tiers, in which these rows replace those of their stages."""
    moved = {row.stage for row in rows}
    return (*(row for row in with_tiers(SYNC) if row.stage not in moved), *rows)


def complaint(schedule, depth):
    declarations = Declarations(with_tier_stages(TRAINING, depth, True), tier_results(True))
    with pytest.raises(ScheduleError) as error:
        check_run(Program(schedule, declarations).instructions(BATCHES), declarations, BATCHES)
    return str(error.value)


def test_the_checker_refuses_to_evict_before_the_backward_pass():
    assert complaint(issued_last(Row("update_shards", 0, EMBEDDING)), depth=1) == (
        "`slots` may be evicted by swap of batch 1 before update_shards of batch 0 is done with it."
    )


def test_the_checker_refuses_to_reuse_the_scratch_pad_before_its_rows_are_stored():
    assert complaint(issued_last(Row("write_back", 0, DISK)), depth=2) == (
        "`scratch_pad` may be evicted by fetch of batch 1 before write_back of batch 0 is done "
        "with it."
    )


@pytest.mark.parametrize("schedule", [SERIAL, SYNC, SEMI_SYNC], ids=["serial", "sync", "semi_sync"])
def test_every_single_wait_is_needed(schedule):
    instructions, declarations = sound_with_tiers(schedule, 6)
    for wait in (i for i in instructions if i.action == "wait"):
        with pytest.raises(ScheduleError):
            check_run(without_waits(instructions, None, chosen=wait.__eq__), declarations, 6)


@pytest.mark.parametrize("schedule", [SYNC, SEMI_SYNC], ids=["sync", "semi_sync"])
def test_rows_come_in_during_a_dense_pass_and_the_host_never_waits_for_their_count(schedule):
    depth = batches_held(schedule)
    stages = with_tier_stages(TRAINING, depth, disk=False)
    program = checked_program(rows_for(with_tiers(schedule), stages), stages, tier_results(False))
    steady = [i for i in program.instructions(30) if i.action in ("wait", "run")]
    index = steady.index(("run", PREFETCH, "swap", 15))
    waits = {i[2:] for i in steady[:index] if i[:2] == ("wait", PREFETCH)}
    assert max(batch for stage, batch in waits if stage != "assign") == 15 - depth
    assert not {i.name for i in steady[:index] if i[:2] == ("wait", HOST) and i.batch > 12} & {
        "assign",
        "swap",
    }


@pytest.mark.parametrize(
    ("pipeline", "workers", "orders"),
    [("sync", 1, 20), ("semi_sync", 1, 20), ("delayed", 2, 8)],
)
def test_no_legal_order_changes_a_bit(ranks, tiered_case, pipeline, workers, orders):
    case = tiered_case(pipeline, workers)

    def work(comm):
        with small_segments():
            expected = learn(Trainer(*case, comm), *STOPS)
            for seed in range(orders):
                simulation = Simulation(f"{seed} {comm.rank}", workers)
                learnt = learn(Trainer(*case, comm, simulation.lane), *STOPS)
                assert torch.equal(learnt, expected), f"seed {seed}"

    ranks.run(workers, work)


def is_noticed(case, trainer_on):
    expected = learn(Trainer(*case, ALONE), *STOPS)
    for seed in range(60):
        try:
            learnt = learn(trainer_on(Simulation(seed).lane), *STOPS)
        except Race:
            return True
        if not torch.equal(learnt, expected):
            return True
    return False


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_evicting_the_scratch_pads_rows_before_the_backward_pass_loses_updates(tiered_case, tier):
    """The cache has one row, so a batch lives in the spare slots. It lets go of them too soon."""
    case = tiered_case("semi_sync", tiers=[tier])
    caches = tuple(replace(cache, spare_slots=12) for cache in case.plan.caches)
    case = case._replace(plan=replace(case.plan, caches=caches))
    expected = learn(Trainer(*case, ALONE), *STOPS)

    def forgetful(count, keys, depth, *others):
        return Slots(count, keys, 1, *others)

    with patch("trainer.embeddings.storage.cache.Slots", forgetful):
        learnt = learn(Trainer(*case, ALONE), *STOPS)
    assert learnt.isfinite().all()
    assert not torch.equal(learnt[:2], expected[:2]), "the losses"


@pytest.mark.parametrize(
    "wait",
    [
        (PREFETCH, "update_shards"),
        (EMBEDDING, "swap"),
        (DISK, "assign"),
        (DISK, "swap"),
        (DISK, "read_ahead"),
        (DISK_READS, "find"),
        (HOST, "fetch"),
    ],
    ids=lambda wait: f"{wait[0]} for {wait[1]}",
)
def test_some_order_fails_without_any_one_wait(tiered_case, wait):
    case = tiered_case("sync")
    fault = partial(without_waits, chosen=lambda i: (i.lane, i.name) == wait)
    assert wait in {i[1:3] for i in sound_with_tiers(SYNC, BATCHES)[0] if i.action == "wait"}

    def trainer_on(lanes):
        with faulty(fault):
            return Trainer(*case, ALONE, lanes)

    assert is_noticed(case, trainer_on)


def audited(case, stages):
    lane = AuditedLane(Declarations(stages, tier_results(True)))
    trainer = Trainer(*case, ALONE, lambda spec, device: lane)
    lane.name_state("dense_step", [trainer.dense.step])
    lane.name_state("weights", trainer.dense.tensors().values())
    for cache in trainer.tables.caches:
        store = cache.store
        lane.name_state("slots", cache.backend.buffers.parts(0).values())
        lane.name_state("cache_index", tensors_of(cache.slots, cache.slots.hash_table))
        if isinstance(cache, DiskCache):
            store.scratch_pad = HostMemory(99, cache.layout.floats, ALONE.device)
            lane.name_state("cache_index", tensors_of(cache.dirty_slots))
            lane.name_state("scratch_pad", tensors_of(store.scratch_pad))
        else:
            lane.name_state("cache_index", tensors_of(store, store.dirty))
            lane.name_state("host", tensors_of(store.memory))
    return trainer


def tensors_of(*owners):
    return [x for owner in owners for x in vars(owner).values() if isinstance(x, torch.Tensor)]


def test_the_tiers_stages_touch_only_what_they_declare(tiered_case):
    case, stages = tiered_case("sync"), with_tier_stages(TRAINING, 2, disk=True)
    caches = tuple(replace(cache, spare_slots=26) for cache in case.plan.caches)
    case = case._replace(plan=replace(case.plan, caches=caches))
    assert torch.equal(learn(audited(case, stages), 6), learn(Trainer(*case, ALONE), 6))

    for name, fields, touched in [
        ("assign", {"changes": ()}, "cache_index"),
        ("swap", {"changes": ()}, "host"),
        ("swap", {"takes": ()}, "slots"),
        ("look_up", {"holds": ()}, "slots"),
    ]:
        lacking = [replace(stage, **fields) if stage.name == name else stage for stage in stages]
        with pytest.raises(Undeclared, match=f"{name} touches {touched}"):
            learn(audited(case, lacking), 6)
