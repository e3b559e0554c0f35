"""Where the workers' time went: as metrics, and as a trace."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple


class TraceEvent(NamedTuple):
    name: str
    lane: str
    step: int
    start: float  # by the node's wall clock
    seconds: float


@dataclass
class Times:
    """One worker's seconds. Waits are of all its steps, and the rest of the timed ones."""

    steps: int = 0
    timed_steps: int = 0
    waits: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    stages: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    own: float = 0  # in the stages on its device that wait for no other worker
    inline_reads: bool = False
    spans: list[TraceEvent] = field(default_factory=list)

    def wait(self, kind: str) -> float:
        """Return it for one step."""
        inline = self.stage("read") if kind == "data" and self.inline_reads else 0
        return self.waits[kind] / self.steps + inline

    def stage(self, name: str) -> float:
        return self.stages[name] / self.timed_steps


def time_metrics(workers: Sequence[Times], seconds: float) -> dict[str, float]:
    """All workers wait for the one that has no data or rows, and for the slowest host."""
    waits = {kind: [times.wait(kind) for times in workers] for kind in ("data", "disk", "device")}
    metrics = {
        "time/step_ms": 1000 * seconds / workers[0].steps,
        "time/data_wait_ms": 1000 * max(waits["data"]),
        "time/disk_wait_ms": 1000 * max(waits["disk"]),
        "time/device_wait_ms": 1000 * min(waits["device"]),
    }
    if not workers[0].timed_steps:
        return metrics
    own = [times.own for times in workers]
    names = dict.fromkeys(name for times in workers for name in times.stages)
    stages = {f"stages/{n}_ms": 1000 * fmean(times.stage(n) for times in workers) for n in names}
    return metrics | {"time/imbalance": max(own) / fmean(own) - 1} | stages


def trace(workers: Sequence[Sequence[TraceEvent]]) -> dict[str, Any]:
    """Return the spans in the Trace Event format: a process for each worker, a thread each lane."""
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
