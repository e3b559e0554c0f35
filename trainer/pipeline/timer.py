"""Times the stages of some steps, and every wait of the host. It never waits for the device."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from trainer.pipeline.clock import Moment, now, seconds_between
from trainer.pipeline.schedule import HOST, THREAD_LANES
from trainer.pipeline.stage import Stage
from trainer.pipeline.trace import Times, TraceEvent


class _Timed(NamedTuple):
    stage: Stage
    lane: str
    began: float
    ended: float
    on_stream: tuple[Moment, Moment] | None


class Stopwatch:
    def __init__(self, device: torch.device, every: int, profiled: range) -> None:
        """It times one step in `every`. Those that are `profiled` also keep their spans."""
        self._device = device
        self._every = every
        self._profiled = profiled
        self.first = 1  # the step that the running pipeline's batch 0 makes
        self._times = Times()
        self._timed = defaultdict[int, list[_Timed]](list)
        self._to_wall_clock = time.time() - time.perf_counter()
        self._origin: tuple[Moment, float] | None = None  # one moment, by both clocks
        self._lanes: dict[str, str] = {}  # of each stage

    def timing(self, function: Callable[..., Any], stage: Stage, batch: int, lane: str) -> Any:
        """Return the function, or one that also notes when it runs."""
        self._lanes[stage.name] = lane
        if (step := self.first + batch) % self._every and step not in self._profiled:
            return function
        has_stream = self._device.type != "cpu" and lane != HOST and lane not in THREAD_LANES
        if has_stream and not self._origin and step in self._profiled:
            self._origin = self._moment()
        timed = self._timed[step]

        def run(*arguments: Any) -> Any:
            start = now(self._device) if has_stream else None
            began = time.perf_counter()
            results = function(*arguments)
            on_stream = None if start is None else (start, now(self._device))
            timed.append(_Timed(stage, lane, began, time.perf_counter(), on_stream))
            return results

        return run

    @contextmanager
    def waiting(self, stage: str, batch: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        ended = time.perf_counter()
        lane = self._lanes[stage]
        kind = "data" if stage == "read" else "disk" if lane in THREAD_LANES else "device"
        self._times.waits[kind] += ended - began
        self._keep(f"wait for {stage}", HOST, self.first + batch, began, ended)

    def deliver(self, batch: int) -> None:
        """All its stages are over, so their events can be read."""
        times = self._times
        step = self.first + batch
        times.steps += 1
        times.timed_steps += step in self._timed
        for stage, lane, began, ended, on_stream in self._timed.pop(step, ()):
            seconds = seconds_between(*on_stream) if on_stream else ended - began
            if stage.name == "read" and lane not in THREAD_LANES:  # the host itself reads
                seconds = ended - began
                times.inline_reads = True
            times.stages[stage.name] += seconds
            if not (stage.collective or lane in THREAD_LANES or stage.name == "read"):
                times.own += seconds
            self._keep(stage.name, HOST if on_stream else lane, step, began, ended)
            if on_stream and self._origin:
                start = self._origin[1] + seconds_between(self._origin[0], on_stream[0])
                self._keep(stage.name, lane, step, start, start + seconds)

    def take(self) -> Times:
        """Return all since the last call."""
        times = self._times
        self._times = Times()
        return times

    def _moment(self) -> tuple[Moment, float]:
        """This is on the default stream, which is idle, so it is reached at once."""
        event = now(self._device)
        assert isinstance(event, torch.Event)
        event.synchronize()
        return event, time.perf_counter()

    def _keep(self, name: str, lane: str, step: int, began: float, ended: float) -> None:
        if step in self._profiled:
            self._times.spans.append(
                TraceEvent(name, lane, step, began + self._to_wall_clock, ended - began)
            )
