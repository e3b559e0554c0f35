"""The replay of graphs, on a model of a device whose graphs share and reuse their memory."""

import weakref
from collections import defaultdict
from functools import cache
from itertools import count

import pytest
import torch

from trainer.pipeline import replay
from trainer.pipeline.capacities import Capacities
from trainer.pipeline.executor import Executor
from trainer.pipeline.lanes import make_lane
from trainer.pipeline.schedule import Row
from trainer.pipeline.stage import State, stage
from trainer.training.schedules import COMPUTE, COPY, DISK, IDS
from trainer.training.stages import made_eager

CPU = torch.device("cpu")
SPOILT = -(10**9)


class Device:
    """Runs a kernel at once or, in a capture, only when the graph is replayed."""

    def __init__(self):
        self.captures = self.replays = self.pools = 0
        self.small = True
        self._kernels = None
        self._blocks = []
        self._free = defaultdict(list)

    def empty(self, size):
        if self._kernels is None:
            return torch.full((size,), SPOILT)
        if not self._free[size]:
            self._blocks.append(torch.full((size,), SPOILT))
            self._free[size].append(self._blocks[-1])
        block = self._free[size].pop()
        owner = block[:]
        weakref.finalize(owner, self._free[size].append, block)
        return owner

    def launch(self, kernel, *tensors):
        addresses = [tensor[:] for tensor in tensors]
        if self._kernels is None:
            kernel(*addresses)
        else:
            self._kernels.append(lambda: kernel(*addresses))

    def open(self):
        self.pools += 1
        self._free = defaultdict(list)
        return self

    def capture(self, issue):
        self.captures += 1
        kernels = self._kernels = []
        result = issue()
        self._kernels = None

        def run():
            self.replays += 1
            for kernel in kernels:
                kernel()

        return run, result

    def is_small(self):
        return self.small

    def close(self):
        for block in self._blocks:
            block.fill_(SPOILT)


TOTAL = State("total")


@stage(writes=["batch"], eager=True)
def read(model):
    number = next(model.numbers)
    return torch.arange(model.length_of(number)) + number


@stage(writes=["inputs"], eager=True)
def copy_in(model, batch):
    size = int(model.capacities.fit(torch.tensor([len(batch)])))
    return torch.cat([batch, batch.new_zeros(size - len(batch))])


@stage(writes=["squares", "same"], views={"same": "inputs"})
def square(model, inputs):
    squares = model.device.empty(len(inputs))
    model.device.launch(lambda out, x: out.copy_(x * x), squares, inputs)
    return squares, [inputs]


@stage(writes=["passed"], views={"passed": "squares"})
def pass_on(model, squares):
    return squares


@stage(writes=["result"], changes=[TOTAL])
def add_up(model, passed, same):
    scratch = model.device.empty(len(passed))
    result = torch.zeros((1,), dtype=torch.int64)
    model.device.launch(lambda out, x, y: out.copy_(x + 7 * y), scratch, passed, same[0])
    model.device.launch(lambda total, x: total.mul_(3).add_(x.sum()), model.total, scratch)
    model.device.launch(lambda out, total: out.copy_(total.remainder_(10007)), result, model.total)
    return result


STAGES = read, copy_in, square, pass_on, add_up
SCHEDULE = (
    Row("read", 5, DISK),
    Row("copy_in", 4, COPY),
    Row("add_up", 0, COMPUTE),
    Row("pass_on", 2, IDS),
    Row("square", 4, IDS),
)


class Model:
    def __init__(self, length_of, device):
        self.length_of, self.device = length_of, device
        self.numbers, self.total = count(), torch.zeros(1, dtype=torch.int64)
        self.capacities = Capacities(CPU, lasting=True)


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(replay, "GraphPool", device.open)
    monkeypatch.setattr(replay, "borrowed", lambda tensor: tensor[:])
    monkeypatch.setattr(torch, "empty_like", lambda tensor: device.empty(len(tensor)))
    return device


def results(device, length_of, runs, stages=STAGES, graphed=True, limit=10**9, keeps=False):
    model = Model(length_of, device)
    shapes = (lambda: model.capacities.version) if graphed else None
    lanes = cache(lambda spec: make_lane(spec, CPU))
    executor = Executor(SCHEDULE, stages, ("result",), model, lanes, None, shapes, keeps)
    return [int(x) for batches in runs for (x,) in executor.run(batches, limit.__ge__)]


@pytest.mark.parametrize(("eager", "segments"), [((), 1), (("pass_on",), 2), (("add_up",), 1)])
def test_replays_give_what_the_stages_do_through_several_cycles(device, eager, segments):
    stages = made_eager(STAGES, *eager)
    expected = results(device, lambda n: 5, [100, 70], graphed=False)
    assert results(device, lambda n: 5, [100, 70], stages) == expected
    assert device.captures == 2 * segments * replay.CYCLE
    assert device.replays > segments * 140


@pytest.mark.parametrize("eager", [(), ("pass_on",)])
@pytest.mark.parametrize("at", range(20, 20 + 2 * replay.CYCLE, 3))
def test_a_batch_that_overflows_at_any_point_of_the_cycle_loses_nothing(device, eager, at):
    def length_of(number):
        return 500 if number == at else 5 * (number % 7 != 3)

    expected = results(device, length_of, [140], graphed=False)
    assert results(device, length_of, [140], made_eager(STAGES, *eager)) == expected
    assert device.pools == 2


@pytest.mark.parametrize(("eager", "segments"), [((), 1), (("pass_on",), 2), (("add_up",), 1)])
def test_kept_graphs_serve_later_runs_of_any_length(device, eager, segments):
    runs = [70, 3, 12, 13, 14, 29, 45, 70]
    expected = results(device, lambda n: 5, runs, graphed=False)
    assert results(device, lambda n: 5, runs, made_eager(STAGES, *eager), keeps=True) == expected
    assert (device.pools, device.captures) == (1, segments * replay.CYCLE)
    assert device.replays > segments * 160


@pytest.mark.parametrize("at", [66, 69, 70, 72, 76, 81, 82, 90])
def test_kept_graphs_are_dropped_once_a_batch_overflows(device, at):
    def length_of(number):
        return 500 if number == at else 5

    expected = results(device, length_of, [70, 100, 30], graphed=False)
    assert results(device, length_of, [70, 100, 30], keeps=True) == expected
    assert device.pools == 2


@pytest.mark.parametrize(("small", "limit"), [(False, 10**9), (True, 25)])
def test_graphs_are_not_kept_if_large_or_short_of_a_cycle(device, small, limit):
    device.small = small
    expected = results(device, lambda n: 5, [70, 70], graphed=False, limit=limit)
    assert results(device, lambda n: 5, [70, 70], limit=limit, keeps=True) == expected
    assert device.pools == 2


def test_a_run_that_is_stopped_drains_out_of_its_graphs(device):
    expected = results(device, lambda n: 5, [45], graphed=False)
    assert results(device, lambda n: 5, [1000], limit=45) == expected
    assert device.replays > 25


def test_a_short_run_is_not_worth_capturing(device):
    results(device, lambda n: 5, [replay.LEAST_TICKS])
    assert not device.captures
