"""Times an executor: the stages of some steps, and every wait of the host.

It adds no wait for the device, as it reads a batch's events only once the batch is delivered.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from trainer.pipeline.clock import Moment, now, seconds_between
from trainer.pipeline.schedule import HOST, LaneKind, LaneSpec
from trainer.pipeline.stage import Stage
from trainer.pipeline.trace import Times, TraceEvent, WaitKind


class _Timed(NamedTuple):
    stage: Stage
    lane: LaneSpec
    # When the function began and ended, by its thread's clock. None if a graph stood in for it.
    on_thread: tuple[float, float] | None
    on_stream: tuple[Moment, Moment] | None  # when the stream began and ended its kernels


# The stages that a graph times, each with its batch.
Recorded = list[tuple[int, _Timed]]


class Stopwatch:
    """Collects one worker's `Times`, from the calls that its executor makes."""

    def __init__(self, device: torch.device, every: int, profiled: range) -> None:
        """Time one step in `every`. The `profiled` steps are timed too, and keep trace events."""
        self._device = device
        self._every = every
        self._profiled = profiled
        self.first_step = 1  # the step that the running pipeline's batch 0 makes
        self.phase = 0  # the timed steps are those that lie a multiple of `every` from this one
        self._times = Times()
        self._timed = defaultdict[int, list[_Timed]](list)
        self._to_wall_clock = time.time() - time.perf_counter()
        self._origin: tuple[Moment, float] | None = None  # one moment, by device and by host
        self._wait_kinds: dict[str, WaitKind] = {}  # what a wait for each stage counts as
        self._recorded: Recorded | None = None  # while a graph is captured

    def timing(
        self, function: Callable[..., Any], stage: Stage, batch: int, lane: LaneSpec
    ) -> Callable[..., Any]:
        """Return the function, or one that also notes when it runs."""
        self._wait_kinds[stage.name] = "thread" if lane.is_thread else "device"
        if stage.loads_data:
            function = partial(self._loading, function)
        step = self.first_step + batch
        recorded = self._recorded
        may_be_profiled = recorded is not None and step < self._profiled.stop
        if not (self._is_timed(step) or may_be_profiled):
            return function
        on_device = lane.kind is LaneKind.STREAM and not stage.loads_data
        has_stream = on_device and self._device.type != "cpu"

        def run(*arguments: Any) -> Any:
            start = now(self._device) if has_stream else None
            began = time.perf_counter()
            results = function(*arguments)
            on_stream = None if start is None else (start, now(self._device))
            if recorded is None:
                on_thread = began, time.perf_counter()
                self._timed[step].append(_Timed(stage, lane, on_thread, on_stream))
            else:
                recorded.append((batch, _Timed(stage, lane, None, on_stream)))
            return results

        return run

    @contextmanager
    def recording(self) -> Iterator[Recorded]:
        """Have the stages of a graph, which is captured meanwhile, time each of its replays.

        The graph must be replayed at intervals that are multiples of `every`.
        """
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def replayed(self, recorded: Recorded, later: int) -> None:
        """Note a graph's replay, for batches that are so much `later` than those of its capture."""
        for batch, timed in recorded:
            step = self.first_step + batch + later
            if self._is_timed(step):
                self._timed[step].append(timed)

    @contextmanager
    def waiting(self, stage: str, batch: int) -> Iterator[None]:
        """Time the host's wait for a stage."""
        began = time.perf_counter()
        yield
        ended = time.perf_counter()
        self._times.waits[self._wait_kinds[stage]] += ended - began
        self._keep(f"wait for {stage}", HOST, self.first_step + batch, began, ended)

    def deliver(self, batch: int) -> None:
        """Add up a finished batch. All its stages are done, so their events can be read."""
        times = self._times
        step = self.first_step + batch
        times.steps += 1
        times.timed_steps += step in self._timed
        if step in self._profiled and self._device.type != "cpu" and not self._origin:
            self._origin = self._moment()
        for stage, lane, on_thread, on_stream in self._timed.pop(step, ()):
            began, ended = on_thread or (0, 0)
            seconds = seconds_between(*on_stream) if on_stream else ended - began
            times.stages[stage.name] += seconds
            if not (stage.collective or lane.is_thread or stage.loads_data):
                times.own += seconds
            if on_thread:
                self._keep(stage.name, HOST if on_stream else lane, step, began, ended)
            if on_stream and self._origin:
                device_origin, host_origin = self._origin
                start = host_origin + seconds_between(device_origin, on_stream[0])
                self._keep(stage.name, lane, step, start, start + seconds)

    def take(self) -> Times:
        """Return the times since the last call."""
        times = self._times
        self._times = Times()
        return times

    def _loading(self, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        results = function(*arguments)
        self._times.waits["data"] += time.perf_counter() - began
        return results

    def _is_timed(self, step: int) -> bool:
        return (step - self.phase) % self._every == 0 or step in self._profiled

    def _moment(self) -> tuple[Moment, float]:
        """Return now by both clocks. The default stream is idle, so its event comes at once."""
        event = now(self._device)
        assert isinstance(event, torch.cuda.Event)
        event.synchronize()
        return event, time.perf_counter()

    def _keep(self, name: str, lane: LaneSpec, step: int, began: float, ended: float) -> None:
        if step in self._profiled:
            self._times.spans.append(
                TraceEvent(name, lane.name, step, began + self._to_wall_clock, ended - began)
            )
