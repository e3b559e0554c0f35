"""Lanes that do on a CPU the worst that a GPU's streams may: any order that the waits allow.

Work is only queued when it is issued. A release takes its turn on its lane too, and then poisons
the buffer's memory, as the lane's next allocation might.
"""

import random
from collections import defaultdict, deque
from functools import partial

import torch

from trainer.pipeline.lanes import InlineLane
from trainer.pipeline.schedule import HOST


class Race(Exception):
    """Something read a buffer before it was written, or after it was released."""


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return (
        [t for part in value for t in tensors_in(part)] if isinstance(value, list | tuple) else []
    )


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Simulation:
    """One worker's lanes, which run their queues in an order that the seed picks."""

    def __init__(self, seed, workers=1):
        self.order = []  # (stage, batch), as they ran
        self._random = random.Random(seed)
        self._workers = workers
        self._queues = defaultdict(deque)  # by lane: (mark to wait for, action)
        self._speeds = {}
        self._eagerness = self._random.choice([0, 0, 0.3, 0.7])
        self._last_collective = None
        self._made = {}  # by buffer, the tensors that are no views of its stage's arguments
        self._poisoned = {}  # by address; keeping them stops the address from being used again

    def lane(self, spec, device):
        """Stand in for `make_lane`."""
        return _Host() if spec == HOST else _Lane(self, spec.name)

    def enqueue(self, lane, action, after=None):
        self._queues[lane].append((after, action))
        while self._random.random() < self._eagerness and self.advance():
            pass

    def advance(self):
        """Let one lane take one step. Some lanes race ahead for a while, and others starve."""
        heads = {lane: queue[0][0] for lane, queue in self._queues.items() if queue}
        ready = [lane for lane, after in heads.items() if after is None or after.reached]
        if not ready:
            return False
        if self._random.random() < 0.02:
            self._speeds.clear()
        speeds = [self._speeds.setdefault(x, 1e6 ** self._random.random()) for x in ready]
        (lane,) = self._random.choices(ready, speeds)
        self._queues[lane].popleft()[1]()
        return True

    def issue(self, lane, work):
        _require([b for b in work.arguments if b.name in work.stage.on_host], "the host")
        for buffer in work.results:
            buffer.value = _Absent(f"`{buffer.name}` before it is written")
        if work.stage.collective and self._workers > 1:  # these run in the order issued
            self.enqueue(lane, partial(self._run, work), self._last_collective)
            self._last_collective = self.mark(lane)
        else:
            self.enqueue(lane, partial(self._run, work))

    def mark(self, lane):
        mark = _Mark(self)
        self.enqueue(lane, partial(setattr, mark, "reached", True))
        return mark

    def poison(self, buffer):
        for tensor in self._made.pop(buffer):
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            whole.fill_(torch.nan if tensor.is_floating_point() else 0)
            self._poisoned[address(tensor)] = tensor

    def _run(self, work):
        _require(work.arguments, work.stage.name)
        given = tensors_in([buffer.value for buffer in work.arguments])
        # NaNs go on to spoil the weights, but bad ids or offsets could crash a kernel.
        if any(not t.is_floating_point() and address(t) in self._poisoned for t in given):
            raise Race(f"{work.stage.name} reads integers that have been released")
        work()
        self.order.append((work.stage.name, work.batch))
        borrowed = {0, *map(address, given)}  # an empty tensor's address is 0
        for buffer in work.results:
            self._made[buffer] = [t for t in tensors_in(buffer.value) if address(t) not in borrowed]
            borrowed.update(map(address, self._made[buffer]))  # later results may be views of it


class _Lane:
    def __init__(self, simulation, name):
        self._simulation = simulation
        self._name = name

    def run(self, work):
        self._simulation.issue(self._name, work)

    def mark(self):
        return self._simulation.mark(self._name)

    def wait(self, mark):
        self._simulation.enqueue(self._name, lambda: None, mark)

    def release(self, buffer):
        self._simulation.enqueue(self._name, partial(self._simulation.poison, buffer))


class _Host(InlineLane):
    def release(self, buffer):
        buffer.value = _Absent(f"`{buffer.name}` after its release")


class _Mark:
    def __init__(self, simulation):
        self._simulation = simulation
        self.reached = False

    def synchronize(self):
        while not self.reached:
            assert self._simulation.advance(), "deadlock"


class _Absent:
    def __init__(self, what):
        self.what = what

    def __getattr__(self, _):
        raise Race(f"the caller reads {self.what}")


def _require(buffers, reader):
    for buffer in buffers:
        if isinstance(buffer.value, _Absent):
            raise Race(f"{reader} reads {buffer.value.what}")
