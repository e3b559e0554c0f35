"""A schedule: in each tick, which stage runs for which batch, and on which lane.

A tick is one pass through the rows. In tick t, a row runs for batch t + lead. One thread issues
the rows in their order, so all workers call their collectives in the same order.
"""

from enum import StrEnum
from typing import NamedTuple


class LaneKind(StrEnum):
    """What runs a lane's work."""

    HOST = "host"  # the thread that issues all work
    THREAD = "thread"  # a thread of its own
    STREAM = "stream"  # a stream on a GPU; the host on a CPU, which has no streams


class LaneSpec(NamedTuple):
    """A lane as schedules refer to it. Define each once, as a constant. `make_lane` builds it."""

    name: str
    kind: LaneKind
    device: int = 0  # which of the process's devices has the stream

    @property
    def is_thread(self) -> bool:
        return self.kind is LaneKind.THREAD

    def __str__(self) -> str:
        return self.name


# Every pipeline has this lane, and no other of its kind.
HOST = LaneSpec("host", LaneKind.HOST)
# The stream on which a graphed program launches its graphs. No schedule names it.
GRAPHS = LaneSpec("graphs", LaneKind.STREAM)


class Row(NamedTuple):
    """When and where one stage runs."""

    stage: str
    lead: int  # how many batches it works ahead of the rows whose lead is 0
    lane: LaneSpec


Schedule = tuple[Row, ...]
