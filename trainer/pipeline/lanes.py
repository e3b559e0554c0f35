"""Lanes run work in the order given, side by side. Only they know about streams."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from trainer.pipeline.schedules import HOST_LANES, Schedule

# The end of some work on a lane. None: it is already done.
Mark = torch.Event | Future[None] | None


def wait(mark: Mark) -> None:
    """Block this thread until the work is done, and raise what it raised."""
    if isinstance(mark, Future):
        mark.result()
    elif mark is not None:
        mark.synchronize()


class Lane(Protocol):
    def submit(self, work: Callable[[], None], after: Iterable[Mark]) -> Mark:
        """Run `work` once this lane's earlier work, and that of `after`, is done."""

    def protect(self, tensor: Tensor) -> None:
        """Keep the memory of another lane's tensor from reuse until this lane is done with it."""


class InlineLane:
    """The issuing thread itself: a CPU has no streams."""

    def submit(self, work: Callable[[], None], after: Iterable[Mark]) -> Mark:
        for mark in after:
            wait(mark)
        work()
        return None

    def protect(self, tensor: Tensor) -> None:
        """Host work holds a reference to its tensors for as long as it runs."""


class ThreadLane(InlineLane):
    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)

    def submit(self, work: Callable[[], None], after: Iterable[Mark]) -> Mark:
        return self._thread.submit(super().submit, work, after)  # type: ignore[arg-type]


class StreamLane:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)

    def submit(self, work: Callable[[], None], after: Iterable[Mark]) -> Mark:
        for mark in after:
            if isinstance(mark, torch.Event):
                self._stream.wait_event(mark)
            else:
                wait(mark)
        with self._stream:
            work()
        return self._stream.record_event()

    def protect(self, tensor: Tensor) -> None:
        # Pinned memory needs no care: its allocator tracks the copies that use it.
        if not tensor.is_cpu:
            tensor.record_stream(self._stream)


def make_lanes(schedule: Schedule, device: torch.device) -> dict[str, Lane]:
    def lane(name: str) -> Lane:
        if name in HOST_LANES:
            return ThreadLane(name)
        return InlineLane() if device.type == "cpu" else StreamLane(device)

    return {name: lane(name) for name in dict.fromkeys(row.lane for row in schedule)}
