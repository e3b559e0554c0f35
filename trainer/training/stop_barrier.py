"""Ends a run of batches early, after the same batch on every worker, with no collective."""

import math
import threading

from trainer.core import stalls


class StopBarrier:
    """Lets another thread agree with all workers on the batch after which they stop.

    Each worker's pipeline asks its own barrier, with `allows`, for the same rising counts. To stop
    them, `hold` every barrier, and then `release` all with the largest count that `hold` returned.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held = False
        self._allowed = 0
        self._limit = math.inf

    def allows(self, count: int) -> bool:
        """Return whether the run may go on to `count` batches. Block while the barrier is held.

        The first count is always allowed, so that frequent stops still make progress.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._held)
            if self._allowed and count > self._limit:
                return False
            self._allowed = count
            stalls.next_batch()
            return True

    def hold(self) -> int:
        """Block `allows`, and return the count that this worker is already bound to reach."""
        with self._changed:
            self._held = True
            return self._allowed

    def release(self, limit: int) -> None:
        """Unblock `allows`, which from now on refuses counts above `limit`."""
        with self._changed:
            self._held = False
            self._limit = limit
            self._changed.notify_all()
