"""The driver's calls to storage while the workers train. Its loop waits for none of them."""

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
    """Runs calls in their order on one thread. After one has failed, it runs no later one."""

    def __init__(self, folder: Folder, timeout_seconds: float) -> None:
        self._folder = folder
        self._timeout_seconds = timeout_seconds
        self._thread = DaemonThreads(1, "run folder")
        self._calls: deque[tuple[Future[Any], Callable[[Any], None] | None]] = deque()
        self._failure: Exception | None = None
        self._polled_at = time.monotonic()
        self._waited = 0.0  # for the oldest call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """What ends the command is being reported, and storage may be the very cause."""
        futures = [future for future, _ in self._calls]
        wait(futures, 0 if self._failure else CLOSE_SECONDS)
        for future in futures:
            future.cancel()
        self._thread.close()

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def submit(self, call: Callable[[], T], then: Callable[[T], None] | None = None) -> None:
        """`then` gets the result, on the driver's own thread, during some later poll."""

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
        """Follow up the calls that have ended, and raise if one has failed or is stuck."""
        now = time.monotonic()
        # The driver may itself have stood still, as after Ctrl-Z.
        self._waited += min(now - self._polled_at, 10 * POLL_SECONDS) if self._calls else 0
        self._polled_at = now
        while self._calls and self._calls[0][0].done():
            future, then = self._calls.popleft()
            self._waited = 0
            result = future.result()
            if then:
                then(result)
        if self._waited > self._timeout_seconds:
            self._failure = RunError(
                f"run.dir: {self._folder} has not answered for {self._timeout_seconds:g} s. "
                "Saved checkpoints are unharmed."
            )
            raise self._failure

    def finish(self) -> None:
        """Wait for all calls. That is for when there are no workers to watch."""
        while self._calls:
            wait([self._calls[0][0]], POLL_SECONDS)
            self.poll()
