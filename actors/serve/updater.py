"""The thread that keeps a server's model up to date, and says in the log how that goes."""

import gc
import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext

from actors.serve.giving_way import giving_way
from trainer.publishing.subscriber import ModelSource

POLL_SECONDS = 0.1
STOP_SECONDS = 10  # to wait for a version that is being loaded

log = logging.getLogger("shardline.serve")


class Updater:
    """Refreshes a `ModelSource` several times a second.

    If that raises before there is any version, the thread leaves the error in `failure`, calls
    `on_failure` and ends. Later on, the last good version keeps serving, and it tries again.
    """

    def __init__(
        self, source: ModelSource, prepare_thread: Callable[[], None], idle: threading.Event | None
    ) -> None:
        """With `idle`, an update pauses while that is not set."""
        self._idle = idle
        self.source = source
        self.failure: Exception | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.problem: str | None = None  # why a newer version is not being served
        self._prepare_thread = prepare_thread
        self._number: int | None = None  # of the version that the log last named
        self._settled = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="update", daemon=True)

    @property
    def versions_behind(self) -> int:
        current = self.source.current
        return max((self.source.newest or 0) - (current.number if current else 0), 0)

    def start(self) -> None:
        self._thread.start()

    def wait_for_first_version(self) -> None:
        self._settled.wait()
        if self.failure:
            raise self.failure

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(STOP_SECONDS)
        if not self._thread.is_alive():
            self.source.close()

    def _run(self) -> None:
        self._prepare_thread()
        self._refresh()
        if self._number is None and not self.failure:
            log.info("Waiting for the first version.")
        while not self.failure and not self._stopping.wait(POLL_SECONDS):
            self._refresh()

    def _refresh(self) -> None:
        unexpected = None
        try:
            with giving_way(self._idle) if self._idle and self._number else nullcontext():
                self.source.refresh()
            problem = self.source.problem
        except Exception as error:  # such as a lack of memory
            if self.source.current is None:
                self.failure = error
                self._settled.set()
                self.on_failure()
                return
            unexpected = error
            problem = f"{type(error).__name__}: {error}"
        self._note_version()
        if problem and problem != self.problem:
            serving = f"Still serving version {self._number}" if self._number else "No version yet"
            log.warning("%s: %s", serving, problem, exc_info=unexpected)
        elif self.problem and not problem:
            log.info("Caught up.")
        self.problem = problem

    def _note_version(self) -> None:
        current = self.source.current
        if current is None or current.number == self._number:
            return
        if self._number is None:
            # A full collection over torch's objects would stop all requests for about 0.1 s.
            gc.freeze()
        self._number = current.number
        log.info("Serving version %d, of step %s.", current.number, f"{current.export.step:,}")
        self._settled.set()
