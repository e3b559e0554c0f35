"""The all-to-one merge, from four simulated devices, the host and the disk."""

import ctypes
from collections import defaultdict
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.audit import AuditedLane
from tests.support.faults import faulty, held_back, released_early, without_waits
from tests.support.scoring import CPU, PLACEMENTS, assert_scores
from tests.support.simulation import Race, Simulation
from trainer.embeddings.sharding.layout import ColumnSlice
from trainer.inference import stages
from trainer.inference.embeddings.all_to_one import AllToOne
from trainer.inference.embeddings.copies import block_of, copy_columns
from trainer.models.interface import Shapes
from trainer.pipeline.checker import check_run
from trainer.pipeline.executor import checked_program
from trainer.pipeline.lanes import InlineLane
from trainer.pipeline.schedule import HOST
from trainer.pipeline.stage import Declarations, ScheduleError, stage

SOURCES = ["device0", "device1", "device2", "device3", "host", "disk"]
BATCHES = 10  # of 20 rows


class Switch:
    """Gives one scorer other lanes, which spares loading it for every order."""

    def __init__(self, trained, name="four devices, host and disk"):
        self._trained = trained
        self._scorer = trained.scorer(PLACEMENTS[name], [CPU] * 4, batch_size=20)

    def predict(self, lanes):
        self._scorer._lanes, self._scorer._make_lane = {}, lambda spec: lanes(spec, CPU)
        return self._trained.predict(self._scorer)


@pytest.fixture(scope="module")
def switch(trained):
    return Switch(trained)


def sound():
    program = checked_program(stages.schedule(SOURCES), stages.stages(SOURCES), stages.RESULTS)
    return list(program.instructions(BATCHES)), program.declarations


@pytest.mark.parametrize("name", ["four devices", "four devices, host and disk"])
def test_no_legal_order_changes_a_bit(trained, name):
    switch, orders = Switch(trained, name), set()
    expected = switch.predict(lambda *_: InlineLane())
    assert_scores(expected, trained.expected)
    for seed in range(30):
        simulation = Simulation(seed)
        assert torch.equal(switch.predict(simulation.lane), expected), f"seed {seed}"
        orders.add(tuple(simulation.order))
    assert len(orders) >= 27


class Recorder(InlineLane):
    """Notes for each task all that it has waited for, even by way of other lanes or the host."""

    def __init__(self, spec, device, lanes, log):
        self.name, self.lanes, self.log, self.past, self.waits = spec.name, lanes, log, set(), []
        lanes[spec] = self

    def run(self, work):
        self.past |= self.lanes[HOST].past
        self.log[work.stage.name, work.batch] = self.name, set(self.past), self.waits
        self.past, self.waits = self.past | {(work.stage.name, work.batch)}, []
        work()

    def mark(self):
        return self.name, frozenset(self.past)

    def wait(self, mark):
        self.waits.append(mark[0])
        self.past |= mark[1]


@pytest.fixture(scope="module")
def recorded(switch):
    """By (stage, batch): its lane, the tasks sure to be over by then, and whom it waited for."""
    lanes, log = {}, {}
    switch.predict(partial(Recorder, lanes=lanes, log=log))
    return log


SENDERS = {source: f"{source} tables" for source in SOURCES[:4]}
SENDERS |= {"host": "host copy", "disk": "disk copy"}


def test_no_source_waits_for_another(recorded):
    for source in SOURCES:
        own = {f"copy_in_{source}", f"look_up_{source}", "read", "allocate"}
        # One thread launches both of these copies, each once it has seen the lookup end.
        seen = {"copy_in_host", "look_up_host"} if source == "disk" else set()
        for batch in range(BATCHES):
            lane, past, waits = recorded[f"send_{source}", batch]
            assert (lane, waits) == (SENDERS[source], ["allocation"])
            assert {name for name, of in past if of == batch} == own | seen
            _, past, _ = recorded[f"look_up_{source}", batch]
            assert {name for name, of in past if of == batch} == {f"copy_in_{source}", "read"}


def test_the_target_waits_once_for_each_source(recorded):
    for batch in range(BATCHES):
        _, past, waits = recorded["dense", batch]
        assert {(f"send_{source}", batch) for source in SOURCES} <= past
        assert sorted(waits) == sorted(["copy", *SENDERS.values()])


def test_the_next_batch_is_looked_up_and_sent_during_the_dense_pass(recorded):
    for batch in range(BATCHES - 1):
        for source in SOURCES:
            assert ("dense", batch) not in recorded[f"send_{source}", batch + 1][1]
            assert (f"look_up_{source}", batch + 1) not in recorded["dense", batch][1]


def test_the_checker_refuses_the_program_without_any_one_wait_or_lifetime():
    instructions, declarations = sound()
    for index in (n for n, i in enumerate(instructions) if i.action == "wait" and i.batch == 3):
        with pytest.raises(ScheduleError):
            check_run(instructions[:index] + instructions[index + 1 :], declarations, BATCHES)
    early = released_early(instructions, declarations, chosen=lambda i: i.name == "merged")
    with pytest.raises(ScheduleError, match="`merged`, written by allocate of batch 0"):
        check_run(early, declarations, BATCHES)


def test_only_different_parts_of_a_buffer_may_be_changed_at_once():
    def declare(name, reads, **declaration):
        return stage(name=name, reads=[reads], **declaration)(lambda _, buffer: None)

    parts = {"left": "whole", "right": "whole"}
    declared = [
        stage(name="make", writes=["whole", *parts], parts=parts)(lambda _: None),
        *(declare(f"fill_{name}", name, changes=[name]) for name in parts),
        declare("clear", "whole", changes=["whole"]),
        declare("use", "whole"),
    ]
    declarations, conflicts = Declarations(declared, ()), defaultdict(set)
    touches = {each.name: declarations.touches(each.name, 0) for each in declared[1:]}
    for first, ours in touches.items():
        for second, theirs in touches.items():
            if any(ours[memory] or theirs[memory] for memory in ours.keys() & theirs.keys()):
                conflicts[first].add(second)
    assert conflicts["fill_left"] == {"fill_left", "clear", "use"}
    assert conflicts["use"] == {"fill_left", "fill_right", "clear"}


def is_noticed(switch, trained, fault):
    for seed in range(40):
        try:
            with faulty(fault):
                scores = switch.predict(Simulation(seed).lane)
        except Race:
            return True
        if not torch.allclose(scores, trained.expected, atol=1e-6, rtol=0):
            return True
    return False


def test_some_order_fails_without_the_wait_for_any_one_source_or_the_allocation(switch, trained):
    for name in ("allocate", *(f"send_{source}" for source in SOURCES)):
        fault = partial(without_waits, chosen=lambda i, name=name: i.name == name)
        assert is_noticed(switch, trained, fault), name


def test_some_order_fails_if_the_output_is_freed_early(switch, trained):
    assert "merged" in {i.name for i in held_back(*sound())}
    assert is_noticed(switch, trained, partial(released_early, chosen=lambda i: i.name == "merged"))


def test_stages_touch_only_what_they_declare(switch, trained):
    lane = AuditedLane(sound()[1])
    assert_scores(switch.predict(lambda *_: lane), trained.expected)


SHAPES = Shapes(0, {"a": (4,), "s": (3, 6), "b": (2,), "c": (8,)}, {}, ("label",))


def test_sources_fill_every_column_once_and_neighbours_share_a_copy():
    first = [
        [ColumnSlice(0, range(4), 0), ColumnSlice(2, range(2), 4), ColumnSlice(3, range(4), 8)],
        [ColumnSlice(1, range(4, 6), 0)],
    ]
    second = [[ColumnSlice(1, range(4), 0)], [ColumnSlice(3, range(4, 8), 0)]]
    merged, *targets = AllToOne(SHAPES, [first, second], CPU, torch.float32).allocate(5)
    assert [[view.shape[-1] for view in views] for views in targets] == [[6, 4, 2], [4, 4]]
    for tensor in merged:
        tensor.zero_()
    for view in (*targets[0], *targets[1]):
        view += 1
    assert [tensor.unique().tolist() for tensor in merged] == [[1], [1]]


@st.composite
def blocks(draw):
    """Equal blocks of columns, within two tensors of other widths."""
    rows, width = draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)), draw(st.integers(1, 5))
    dtype, margins = draw(st.sampled_from([torch.float32, torch.bfloat16])), st.integers(0, 3)
    before, after = ([draw(margins), draw(margins)] for _ in range(2))
    wholes = [
        torch.randn(*rows, a + width + b).to(dtype) for a, b in zip(before, after, strict=True)
    ]
    return wholes, [slice(start, start + width) for start in before]


def check_copy(copy, wholes, columns):
    (target, source), expected = wholes, wholes[0].clone()
    expected[..., columns[0]] = source[..., columns[1]].to(expected.device)
    copy(target[..., columns[0]], source[..., columns[1]])
    assert torch.equal(target, expected)


@given(blocks())
def test_a_blocks_addresses_are_its_columns_and_no_more(drawn):
    def by_address(target, source):
        to, start = block_of(target), block_of(source)
        assert min(to.pitch, start.pitch) >= start.width
        for row in range(start.height):
            ctypes.memmove(
                to.address + row * to.pitch, start.address + row * start.pitch, start.width
            )

    check_copy(by_address, *drawn)


@pytest.mark.gpu
@given(blocks(), st.sampled_from(["cpu", "cuda"]))
def test_a_gpu_takes_columns_from_the_host_and_from_a_gpu(drawn, device):
    (target, source), columns = drawn
    check_copy(copy_columns, (target.cuda(), source.pin_memory().to(device)), columns)
