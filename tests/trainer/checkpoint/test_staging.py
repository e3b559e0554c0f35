"""Where files wait for their writers, and how much of a device they may take."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from trainer.checkpoint import spare_memory, staging
from trainer.checkpoint.spare_memory import SpareMemory
from trainer.checkpoint.staging import MIN_BLOCK_BYTES, WRITERS, StagingBuffer
from trainer.runtime.cuda_graph import GraphPool
from trainer.runtime.memory_stats import MemoryUsage, synchronize_and_release

CPU = torch.device("cpu")
GPU = torch.device("cuda:0")
BLOCK = MIN_BLOCK_BYTES
ON_DEVICE = 2 * WRITERS  # blocks
IN_RAM = 2


@pytest.fixture
def memory(monkeypatch):
    """What a made-up device of 1,000 bytes reports. Its margin is 150."""
    readings = SimpleNamespace(free=700, peak=0)
    monkeypatch.setattr(spare_memory, "total_memory", lambda _: 1000)
    monkeypatch.setattr(spare_memory, "free_memory", lambda _: readings.free)
    monkeypatch.setattr(spare_memory, "peak_above_present", lambda _: readings.peak)
    return readings


def has_exactly(spare, size):
    return spare.has_room(size) and not spare.has_room(size + 1)


@pytest.mark.parametrize(
    ("free", "peak", "growth", "room"),
    [(700, 20, 0, 500), (700, 300, 0, 250), (400, 20, 0, 230), (700, 20, 200, 330)],
    ids=["as planned", "a larger step", "another process", "keyed tables"],
)
def test_snapshots_get_only_what_is_both_planned_and_unused(memory, free, peak, growth, room):
    memory.free, memory.peak = free, peak
    spare = SpareMemory(500, CPU)
    spare.measure(growth)
    assert has_exactly(spare, room)


def test_a_steps_peak_is_remembered_and_a_snapshots_own_is_not(memory):
    spare, written = SpareMemory(500, CPU), Future()
    memory.peak = 300
    spare.measure(0)
    spare.lend(200, written)
    memory.free, memory.peak = 500, 0  # a second snapshot, with no step in between
    spare.measure(0)
    assert has_exactly(spare, 50)
    written.set_result(None)
    memory.free, memory.peak = 700, 500
    spare.measure(0)
    assert has_exactly(spare, 250)


def test_tables_that_have_grown_wait_only_for_the_files_in_their_way(memory):
    spare, files = SpareMemory(500, CPU), [Future() for _ in range(4)]
    spare.measure(50)
    for file in files:
        spare.lend(100, file)
    memory.free = 100
    spare.leave_room_to_grow(lambda: 50)  # they have not grown
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(spare.leave_room_to_grow, lambda: 100)
        files[0].set_result(None)
        finished_early, _ = wait([waiting], timeout=0.2)
        files[1].set_result(None)
        finished, _ = wait([waiting], timeout=30)
        for file in files[2:]:
            file.set_result(None)
    assert finished and not finished_early


def start_afresh(device):
    torch.zeros(1, device=device)  # starts the allocator
    synchronize_and_release(device)


class Files:
    """A small buffer's files, each a block of its own bytes. Each is written once allowed."""

    def __init__(self, device):
        self.device = device
        self._gates = [threading.Event() for _ in range(100)]
        self.added = []
        spare = SpareMemory(ON_DEVICE * BLOCK, device)
        self._buffer = StagingBuffer((WRITERS + IN_RAM) * BLOCK, device, spare)
        spare.measure(0)

    def allow(self, first=None):
        for gate in self._gates[:first]:
            gate.set()

    def add(self, count, fails=False):
        def write(gate, memory):
            assert gate.wait(60)
            if fails:
                raise OSError
            return memory.clone()

        for _ in range(count):
            values = torch.randint(256, (BLOCK,), dtype=torch.uint8)
            gated = partial(write, self._gates[len(self.added)])
            file = self._buffer.add(BLOCK, lambda x, y=values: x.copy_(y), gated, self.device)
            self.added.append((file, values))

    def are_right(self, start=0):
        return all(torch.equal(file.result(), values) for file, values in self.added[start:])


@pytest.fixture(params=[CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
def files(request, monkeypatch):
    monkeypatch.setattr(spare_memory, "MARGIN_SHARE", 0)
    monkeypatch.setattr(staging, "PIECE_BYTES", 5000)
    start_afresh(request.param)
    return Files(request.param)


def test_files_fill_the_device_and_the_ram_and_then_take_whichever_is_free_first(files):
    files.add(ON_DEVICE + IN_RAM)
    with ThreadPoolExecutor(1) as pool:
        one_more = pool.submit(files.add, 1)
        finished_early, _ = wait([one_more], timeout=0.2)
        files.allow(1)
        finished, _ = wait([one_more], timeout=30)
        files.allow()
    assert finished and not finished_early
    files.add(3 * ON_DEVICE)
    assert files.are_right()


def test_failed_writes_give_their_memory_back(files):
    files.allow(ON_DEVICE)
    files.add(ON_DEVICE, fails=True)
    assert all(isinstance(file.exception(), OSError) for file, _ in files.added)
    files.add(ON_DEVICE + IN_RAM)
    files.allow()
    assert files.are_right(ON_DEVICE)


@pytest.mark.gpu
def test_files_leave_the_gpu_during_a_capture_and_do_not_count_as_the_graphs_memory():
    start_afresh(GPU)
    pool, files = GraphPool(), Files(GPU)
    total = torch.zeros((), device=GPU)
    staged = torch.empty(torch.cuda.mem_get_info()[1] // 16, dtype=torch.uint8, device=GPU)
    files.add(ON_DEVICE)

    def issue():
        total.add_(1)
        files.allow()
        assert not wait([file for file, _ in files.added], timeout=30).not_done
        total.add_(2)

    with torch.Stream(GPU):
        replay, _ = pool.capture(issue)
        replay()
    torch.cuda.synchronize()
    assert (total.item(), files.are_right(), pool.is_small()) == (3, True, True)
    del staged
    pool.close()


@pytest.mark.gpu
def test_a_gpus_peak_is_left_free_though_reports_have_reset_it():
    start_afresh(GPU)
    free, total = torch.cuda.mem_get_info()
    peak = free // 4
    torch.empty(peak, dtype=torch.uint8, device=GPU)
    torch.cuda.empty_cache()
    MemoryUsage.read(GPU)
    spare = SpareMemory(total, GPU)
    spare.measure(0)
    room = free - peak - spare_memory.MARGIN_SHARE * total
    assert spare.has_room(0.95 * room) and not spare.has_room(1.05 * room)
    synchronize_and_release(GPU)
