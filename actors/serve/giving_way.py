"""Lets background work pause for requests, as Python's threads have no priorities.

A request gives up the GIL at each of its many calls to torch, Arrow and NumPy. Any other busy
thread then takes it, so a request that meets an update would take several times as long.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A longer wait means that the server is never idle, or that a request needs what the work holds.
LONGEST_PAUSE_SECONDS = 0.02


@contextmanager
def giving_way(idle: threading.Event) -> Iterator[None]:
    """Pause this thread at its next function call or return whenever `idle` is not set.

    After one pause of `LONGEST_PAUSE_SECONDS`, the rest of the block runs without any.
    """
    previous = sys.getprofile()

    def pause(*_: object) -> None:
        if not idle.is_set() and not idle.wait(LONGEST_PAUSE_SECONDS):
            sys.setprofile(previous)

    sys.setprofile(pause)
    try:
        yield
    finally:
        sys.setprofile(previous)
