"""The driver's side of publishing: when a version is taken, and its commit in the background.

Training pauses only while the workers take a snapshot. `PublishCoordinator` decides what each
version contains, and writes the folder.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Self

from actors.tracking.background import Background
from actors.tracking.reporter import Reporter
from actors.tracking.terminal import Terminal
from actors.train.worker_group import Workers
from trainer.checkpoint.coordinator import SaveCoordinator
from trainer.checkpoint.manifest import Progress
from trainer.checkpoint.reader import CheckpointReader
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.writer import Written
from trainer.config import Config
from trainer.core.errors import RunError, UserError
from trainer.data.splits import Splits
from trainer.io.folder import failure
from trainer.io.lock import LockLostError
from trainer.monitoring.divergence import DivergenceWatch
from trainer.publishing.coordinator import PublishCoordinator, PublishError, publishing
from trainer.publishing.index import Entry, Kind

RETRY_SECONDS = 10  # at least, from a version that has failed to the next attempt


class Publisher(ExitStack):
    """Publishes a run's model, and never a diverged one. Without `publish.dir`, it does nothing.

    One publisher serves every group of workers that a run goes through. Use it as a context
    manager, which holds the folder's lock.
    """

    def __init__(self, config: Config, terminal: Terminal) -> None:
        super().__init__()
        self._config = config
        self._terminal = terminal
        self._versions: PublishCoordinator | None = None
        self._unwritten: list[tuple[Entry, Kind]] = []  # the snapshots that the workers still have
        self._published_step: int | None = None  # of the newest version, unless that has failed
        self._skipped_step: int | None = None  # the last step that must not be published
        self._due_at = math.inf
        self._retry_at = 0.0
        self._failure: PublishError | None = None  # of the newest version
        self.lost_folder: LockLostError | None = None  # the run must then save, and end

    def __enter__(self) -> Self:
        if location := self._config.publish.dir:
            try:
                self._versions = self.enter_context(publishing(self._config))
            except OSError as error:
                raise failure(
                    f"publish.dir: cannot write to {location}", error, UserError
                ) from None
            # Each has a thread, so that no delta waits for an export.
            self._threads = {
                kind: self.enter_context(Background(self._versions.folder, math.inf))
                for kind in ("delta", "full")
            }
        return self

    def attach(
        self,
        workers: Workers,
        saves: SaveCoordinator,
        splits: Splits,
        watch: DivergenceWatch,
        reporter: Reporter,
        start: RestorePoint | None,
        interrupted: Callable[[], bool],
    ) -> None:
        """Publish from these workers from now on. Their first version is a full export.

        No wait for a version lasts once the run is `interrupted`, as it then has to save.
        """
        self._workers = workers
        self._interrupted = interrupted
        self._saves = saves
        self._catalogue = splits.catalogue
        self._watch = watch
        self._reporter = reporter
        self._first_step = reporter.progress.step
        self._published_step = None
        self._skipped_step = None if start else 0  # a model that has learnt nothing
        if not self._versions:
            return
        while self._unwritten:
            self._versions.abandon(*self._unwritten.pop())
        self._versions.start_over()
        self._due_at = time.monotonic() + self._config.publish_seconds
        for thread in self._threads.values():
            workers.on_every_poll(thread.poll)

    @property
    def age_seconds(self) -> float | None:
        """How long ago the weights of the folder's newest version were taken, if it has one."""
        newest = self._versions and self._versions.index.newest
        return max(time.time() - newest.time, 0) if newest else None

    def next_pause(self, planned: int) -> int:
        """Return the step to train up to: the `planned` one, or an earlier one to publish."""
        every = self._config.publish.every_steps
        return min(planned, (self._step // every + 1) * every) if every else planned

    def is_planned(self) -> bool:
        """Return whether `publish.every_steps` asks for the step that the workers are paused at."""
        every = self._config.publish.every_steps
        return bool(every and self._step > self._first_step and self._step % every == 0)

    def is_due(self, is_training: bool = False) -> bool:
        """Return whether it is time for a version, and one could begin without a wait.

        While the run `is_training` it has new steps, even if the workers have yet to report them.
        """
        is_time = time.monotonic() >= self._due_at
        is_new = is_training or self._is_wanted()
        return is_time and is_new and not self._watch.is_spiking and self._is_ready()

    def publish_if_ready(self) -> None:
        """Publish while the run idles, but never wait, as new data may come at any time."""
        if self._versions and time.monotonic() >= self._retry_at and self._is_ready():
            self.publish()

    def publish(self, is_last: bool = False) -> None:
        """Publish the step that the workers are paused at, unless that is done or it is unsound."""
        if self.lost_folder or not (self._versions and self._is_wanted()):
            return
        began = time.monotonic()
        if not self._is_sound(is_last):
            self._skipped_step = self._step
            self._terminal.warn(f"Step {self._step} is not published, as the loss has blown up.")
            return
        if not self._is_ready():
            self._wait_until(self._is_ready)
            if self._interrupted():
                return
        progress = self._reporter.progress.model_copy()
        version = self._versions.begin(progress.step)
        self._published_step = progress.step
        self._failure = None
        self._due_at = began + self._config.publish_seconds
        orders: dict[Kind, object] = {"delta": version.delta, "full": version.full}
        self._unwritten += [(version.entry, kind) for kind, order in orders.items() if order]
        for order in filter(None, (version.delta, version.full)):
            self._workers.snapshot(order)
            ended = time.monotonic()
            self._workers.when_written(partial(self._commit, progress, ended - began))
            began = ended

    def finish(self) -> None:
        """Publish the run's last step, and wait for it. Raise if that fails twice."""
        if not self._versions:
            return
        for _ in range(2):
            self.publish(is_last=True)
            self._wait_until(self._is_idle)
            if self._interrupted() or not (self._failure or self.lost_folder):
                return
        raise RunError(f"{self.lost_folder or self._failure} The run is saved.")

    def publish_result(self) -> None:
        """Publish a finished run's model from its checkpoint.

        A version of the same folder and step proves nothing, as the run may have been made anew.
        """
        if not self._versions:
            return
        for thread in self._threads.values():
            thread.finish()
        saved = CheckpointReader.open(str(self._config.run.dir))
        step = saved.manifest.step
        self._versions.start_over()
        entry = self._versions.begin(step).entry
        try:
            size = self._versions.commit_full(entry, saved)
        except PublishError as error:
            raise RunError(f"{error} The run is saved.") from None
        figures = {"version": entry.number, "step": step, "kind": "full", "gb": size / 1e9}
        self._terminal.publication(figures)

    @property
    def _step(self) -> int:
        return self._reporter.progress.step

    def _is_wanted(self) -> bool:
        return self._step not in (self._published_step, self._skipped_step)

    def _is_sound(self, is_last: bool) -> bool:
        """Judge as for a checkpoint: only at the run's end may rescoring overrule a short spike."""
        if self._step == self._first_step:  # it was restored, and has no batches to rescore
            return True
        if self._watch.is_spiking and not is_last:
            return False
        return self._watch.accepts(self._workers.rescore())

    def _is_ready(self) -> bool:
        """Return whether the last delta is committed, and any export that the next must follow."""
        assert self._versions
        if self._versions.needs_full:
            return self._is_idle()
        return not self._unwritten and self._threads["delta"].is_idle

    def _is_idle(self) -> bool:
        return not self._unwritten and all(thread.is_idle for thread in self._threads.values())

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._workers.finish_writing()
        self._workers.wait_until(lambda: self._interrupted() or condition())

    def _make_up_for(self, failure: PublishError) -> None:
        """Have a full export follow soon, even if the run trains no further."""
        self._terminal.warn(f"{failure} The next version will be a full export.")
        self._failure = failure
        self._published_step = None
        self._due_at = self._retry_at = time.monotonic() + RETRY_SECONDS

    def _commit(self, progress: Progress, pause: float, parts: list[Written]) -> None:
        """Commit the oldest snapshot in the background, and then report it."""
        entry, kind = self._unwritten.pop(0)
        versions = self._versions
        assert versions
        commit = partial(versions.commit_delta, entry, parts)
        if kind == "full":
            rows = [chunk for part in parts for chunk in part.chunks]
            manifest = self._saves.manifest(progress, parts, [rows])
            saved = CheckpointReader(versions.folder, manifest, self._config)
            commit = partial(versions.commit_full, entry, saved, parts, self._catalogue)

        def attempt() -> int | PublishError | LockLostError:
            try:
                return commit()
            except (PublishError, LockLostError) as error:
                return error

        def report(size: int | PublishError | LockLostError) -> None:
            if isinstance(size, LockLostError):
                self.lost_folder = size
                return
            if isinstance(size, PublishError):
                self._make_up_for(size)
                return
            self._reporter.publication(
                version=entry.number,
                step=entry.step,
                kind=kind,
                gb=size / 1e9,
                pause_seconds=pause,
                seconds=time.time() - entry.time,
            )
            if versions.loss:
                self._make_up_for(versions.loss)

        self._threads[kind].submit(attempt, report)
