"""The threads and streams that run stages. Only this module creates streams or waits on them.

Each lane runs its work in the order given, side by side with the other lanes.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Protocol

import torch

from trainer.pipeline.schedule import LaneKind, LaneSpec
from trainer.pipeline.work import Buffer

# The end of some work on a lane. None: it is already done.
Mark = torch.Event | Future[None] | None


class Lane(Protocol):
    """A queue of work, as the executor sees it."""

    def run(self, work: Callable[[], None]) -> None:
        """Queue the work. It may not be done when this returns."""

    def mark(self) -> Mark:
        """Return the end of this lane's work so far."""

    def wait(self, mark: Mark) -> None:
        """Hold this lane's later work back until the mark is reached."""

    def release(self, buffer: Buffer) -> None:
        """Let this lane's later work reuse the memory of a buffer that it made."""


class InlineLane:
    """The issuing thread itself: the host, which also stands in for streams on a CPU."""

    def run(self, work: Callable[[], None]) -> None:
        work()

    def mark(self) -> Mark:
        return None

    def wait(self, mark: Mark) -> None:
        _block(mark)

    def release(self, buffer: Buffer) -> None:
        buffer.value = buffer.fed_from = None


class ThreadLane(InlineLane):
    """A thread of its own, for work that blocks. After an error, all its later work fails too."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._last: Future[None] | None = None

    def run(self, work: Callable[[], None]) -> None:
        def in_turn(earlier: Mark) -> None:
            _block(earlier)  # passes an error on to whoever waits for this lane
            work()

        self._last = self._thread.submit(in_turn, self._last)

    def mark(self) -> Mark:
        return self._last

    def wait(self, mark: Mark) -> None:
        self.run(partial(_block, mark))


class StreamLane(InlineLane):
    """The host runs a stage's Python at once, and the device runs its kernels later."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)

    def run(self, work: Callable[[], None]) -> None:
        with self._stream:
            work()

    def mark(self) -> Mark:
        return self._stream.record_event()

    def wait(self, mark: Mark) -> None:
        assert isinstance(mark, torch.Event)
        self._stream.wait_event(mark)


def make_lane(spec: LaneSpec, device: torch.device) -> Lane:
    if spec.is_thread:
        return ThreadLane(spec.name)
    if spec.kind is LaneKind.STREAM and device.type != "cpu":
        return StreamLane(device)
    return InlineLane()


def _block(mark: Mark) -> None:
    """Return once the work is done, and raise what it raised."""
    if isinstance(mark, Future):
        mark.result()
    elif mark is not None:
        mark.synchronize()
