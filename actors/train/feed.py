"""The thread that takes a followed run's files, so that the driver never waits for storage."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.manifest import Manifest
from trainer.config import Config
from trainer.core.errors import RunError
from trainer.data.following.intake import Intake, IntakeStatus
from trainer.data.loader.groups import Group
from trainer.io.access import NoAccess
from trainer.io.folder import reason

IDLE_CPU_SHARE = 0.05  # of one core, at most, for looks that find nothing
RETRY_SECONDS = 2
CLOSE_SECONDS = 2


class Feed:
    """Runs an `Intake` for one group of workers. Use it as a context manager.

    The thread keeps the next group ready while the workers train. Storage may fail for any length
    of time, and is tried again. Any other error is raised by the driver's next call.
    """

    def __init__(
        self,
        intake: Callable[[], Intake],
        catalog: Catalog,
        config: Config,
        warn: Callable[[str], None],
    ) -> None:
        """`intake` is called on the thread. The `catalog` has the run's checkpoints."""
        assert config.data.follow
        self._make_intake = intake
        self._catalog = catalog
        self._checkpoint = config.checkpoint
        self._released_for: list[Manifest] | None = None
        self._poll_seconds = config.data.follow.poll_seconds
        self._warn = warn
        self._thread = threading.Thread(target=self._work, name="feed", daemon=True)
        self._changed = threading.Condition()  # guards all that follows
        self._is_closed = False
        self._is_wanted = False
        self._group: Group | None = None
        self._error: Exception | None = None
        self.has_run_out = False  # a look since the workers' last group has found nothing to take
        self.status: IntakeStatus | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(CLOSE_SECONDS)

    def wait(self, seconds: float) -> bool:
        """Ask for the next group, as the last is trained on. Return whether it comes in time."""
        with self._changed:
            if not (self._is_wanted or self._group or self._error):
                self._is_wanted = True
                self._changed.notify_all()
            if not (self._group or self._error):
                self._changed.wait(seconds)
            if self._error:
                raise self._error
            return bool(self._group)

    def take(self) -> Group | None:
        """Return the group that `wait` has found, if any."""
        with self._changed:
            group, self._group = self._group, None
        return group

    def _work(self) -> None:
        intake = None
        while not self._is_closed:
            was_wanted = self._is_wanted
            try:
                intake = intake or self._make_intake()
                pause = self._turn(intake, was_wanted)
            except Exception as error:
                if isinstance(error, NoAccess) or not isinstance(error, OSError):
                    with self._changed:
                        self._error = error
                        self._changed.notify_all()
                    return
                self._warn(f"No files can be taken for now: {reason(error)}. Trying again.")
                self.has_run_out = self._is_wanted
                pause = RETRY_SECONDS
            with self._changed:
                if not self._is_closed and (was_wanted or not self._is_wanted):
                    self._changed.wait(pause)
        if intake:  # a run that stops has just saved. If this fails, its resume catches up.
            with suppress(OSError, RunError):
                self._release(intake)

    def _turn(self, intake: Intake, is_wanted: bool) -> float:
        """Look for files, and take a group if one is wanted. Return for how long to pause."""
        began = time.thread_time()
        has_worked = intake.prepare()
        group = intake.take() if is_wanted or self._is_wanted else None
        status = intake.status()
        with self._changed:
            self.status = status
            self.has_run_out = is_wanted and not group and intake.has_run_out
            if group:
                self._group = group
                self._is_wanted = False
            if group or self.has_run_out:
                self._changed.notify_all()
        spent = time.thread_time() - began
        self._release(intake)
        return 0 if has_worked or group else max(self._poll_seconds, spent / IDLE_CPU_SHARE)

    def _release(self, intake: Intake) -> None:
        if (intact := self._catalog.intact) is not self._released_for:
            intake.release(self._catalog.resumable_from(self._checkpoint))
            self._released_for = intact
