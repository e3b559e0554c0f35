"""Runs the driver's writes to the run folder on a thread, so slow storage cannot stall its loop."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

from trainer.core.errors import RunError
from trainer.core.threads import DaemonThreads
from trainer.io.folder import Folder

POLL_SECONDS = 0.1
CLOSE_SECONDS = 5

T = TypeVar("T")


class Background:
    """Runs calls to storage in order, on one thread. After one has failed, it runs no later one.

    The driver calls `poll` regularly. That is where results, errors and timeouts reach it.
    """

    def __init__(self, folder: Folder, timeout_seconds: float) -> None:
        self._folder = folder
        self._timeout_seconds = timeout_seconds
        self._thread = DaemonThreads(1, "run folder")
        self._calls: deque[tuple[Future[Any], Callable[[Any], None] | None]] = deque()
        self._failure: Exception | None = None
        self._polled_at = time.monotonic()
        self._waited_seconds = 0.0  # for the oldest call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Wait only briefly for outstanding calls, as dead storage may be why the run is ending."""
        futures = [future for future, _ in self._calls]
        wait(futures, 0 if self._failure else CLOSE_SECONDS)
        for future in futures:
            future.cancel()
        self._thread.close()

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def submit(self, call: Callable[[], T], then: Callable[[T], None] | None = None) -> None:
        """Queue a call. `then` gets its result on the driver's own thread, during a later poll."""

        def unless_failed() -> T:
            if self._failure:
                raise self._failure
            try:
                return call()
            except Exception as error:
                self._failure = error
                raise

        self._calls.append((self._thread.submit(unless_failed), then))

    def poll(self) -> None:
        """Deliver the results of finished calls. Raise if one has failed, or has timed out."""
        now = time.monotonic()
        if self._calls:
            # The cap leaves out time for which the driver itself was suspended, as by Ctrl-Z.
            self._waited_seconds += min(now - self._polled_at, 10 * POLL_SECONDS)
        self._polled_at = now
        while self._calls and self._calls[0][0].done():
            future, then = self._calls.popleft()
            self._waited_seconds = 0
            result = future.result()
            if then:
                then(result)
        if self._waited_seconds > self._timeout_seconds:
            self._failure = RunError(
                f"run.dir: {self._folder} has not answered for {self._timeout_seconds:g} s. "
                "Saved checkpoints are unharmed."
            )
            raise self._failure

    def finish(self) -> None:
        """Wait for all calls. Use this only when there are no workers to watch meanwhile."""
        while self._calls:
            wait([self._calls[0][0]], POLL_SECONDS)
            self.poll()
