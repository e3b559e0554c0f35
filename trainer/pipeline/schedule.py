"""A schedule: in each tick, which stage runs for which batch, and on which lane.

The rows are in the order that one thread issues them, so all workers call their collectives in one
order. In tick t, a row runs for batch t + lead.
"""

from typing import NamedTuple


class Row(NamedTuple):
    """One stage's place in a schedule."""

    stage: str
    lead: int
    lane: str


Schedule = tuple[Row, ...]


# The thread that issues all work.
HOST = "host"


# These lanes are threads of their own, the last two a scorer's. The others are streams on a GPU.
THREAD_LANES = frozenset({"reader", "disk", "disk reads", "host tables", "disk tables"})
