"""What the stopwatch measures on each worker, and the metrics and the trace made from it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, NamedTuple

# What the host waits for: the next batch, a thread, or a stream.
WaitKind = Literal["data", "thread", "device"]


class TraceEvent(NamedTuple):
    """A stage or a wait of one step, as a bar on its lane's timeline."""

    name: str
    lane: str
    step: int
    start: float  # by the node's wall clock
    seconds: float


@dataclass
class Times:
    """One worker's seconds. `waits` is summed over all steps, and the rest over the timed ones."""

    steps: int = 0
    timed_steps: int = 0
    waits: dict[WaitKind, float] = field(default_factory=lambda: defaultdict(float))
    stages: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    own: float = 0  # in the stages on its device that wait for no other worker
    spans: list[TraceEvent] = field(default_factory=list)

    def wait(self, kind: WaitKind) -> float:
        """Return the mean wait of a step."""
        return self.waits[kind] / self.steps

    def stage(self, name: str) -> float:
        """Return a stage's mean time in a step."""
        return self.stages[name] / self.timed_steps


def time_metrics(workers: Sequence[Times], seconds: float) -> dict[str, float]:
    """Return the `time/` and `stages/` metrics of steps that took `seconds` in all.

    One worker that lacks data or rows holds up all, so those waits are the longest of any worker.
    The wait for the device is the shortest, which is that of the slowest host.
    """
    metrics = {
        "time/step_ms": 1000 * seconds / workers[0].steps,
        "time/data_wait_ms": 1000 * max(times.wait("data") for times in workers),
        "time/disk_wait_ms": 1000 * max(times.wait("thread") for times in workers),
        "time/device_wait_ms": 1000 * min(times.wait("device") for times in workers),
    }
    if not workers[0].timed_steps:
        return metrics
    own = [times.own for times in workers]
    names = dict.fromkeys(name for times in workers for name in times.stages)
    stages = {f"stages/{n}_ms": 1000 * fmean(times.stage(n) for times in workers) for n in names}
    return metrics | {"time/imbalance": max(own) / fmean(own) - 1} | stages


def trace(workers: Sequence[Sequence[TraceEvent]]) -> dict[str, Any]:
    """Return a trace in Chrome's format, with each worker as a process and each lane a thread."""
    origin = min(span.start for spans in workers for span in spans)
    events = []
    lanes = list(dict.fromkeys(span.lane for spans in workers for span in spans))
    for rank, spans in enumerate(workers):
        # Perfetto takes thread ids to be distinct across processes, and 0 for the kernel's.
        pid = rank + 1
        tids = {lane: 10**6 + rank * len(lanes) + n for n, lane in enumerate(lanes)}
        events.append(
            {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"worker {rank}"}}
        )
        events += [
            {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": lane}}
            for lane, tid in tids.items()
        ]
        events += [
            {"ph": "X", "pid": pid, "tid": tids[lane], "name": name, "args": {"step": step}}
            | {"ts": round(1e6 * (start - origin), 3), "dur": round(1e6 * seconds, 3)}
            for name, lane, step, start, seconds in sorted(spans, key=lambda span: span.start)
        ]
    return {"displayTimeUnit": "ms", "traceEvents": events}
