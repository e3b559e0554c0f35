"""Ends a run of batches early, after the same batch on every worker, with no collective."""

import math
import threading

from trainer.core import stalls


class StopBarrier:
    """All workers ask `allows` for the same rising counts.

    To stop them, `hold` each one's barrier, and `release` all with the largest count returned.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held = False
        self._allowed = 0
        self._limit = math.inf

    def allows(self, count: int) -> bool:
        """The first count is always allowed, so that frequent stops still make progress."""
        with self._changed:
            self._changed.wait_for(lambda: not self._held)
            if self._allowed and count > self._limit:
                return False
            self._allowed = count
            stalls.next_batch()
            return True

    def hold(self) -> int:
        """Return the count that this worker is already bound to reach."""
        with self._changed:
            self._held = True
            return self._allowed

    def release(self, limit: int) -> None:
        with self._changed:
            self._held = False
            self._limit = limit
            self._changed.notify_all()
