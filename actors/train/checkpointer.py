"""Has the workers take snapshots, and commits each while they train on."""

import math
import time
from functools import partial

from actors.tracking.reporter import Reporter
from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.train.worker_group import Workers
from trainer.checkpoint.chain import KINDS
from trainer.checkpoint.coordinator import Save, SaveCoordinator
from trainer.checkpoint.manifest import Manifest, Progress
from trainer.checkpoint.writer import Written
from trainer.config import CheckpointConfig
from trainer.monitoring.divergence import DivergenceWatch

MAX_PENDING = 2  # which bounds how far the checkpoints lag behind, when storage is slow


class Checkpointer:
    """Every save goes through here, whatever has asked for it. It saves no diverged model."""

    def __init__(
        self,
        config: CheckpointConfig,
        saves: SaveCoordinator,
        workers: Workers,
        reporter: Reporter,
        folder: RunFolder,
        watch: DivergenceWatch,
        terminal: Terminal,
    ) -> None:
        self._config = config
        self._saves = saves
        self._workers = workers
        self._reporter = reporter
        self._folder = folder
        self._background = folder.background
        self._watch = watch
        self._terminal = terminal
        self._step: int | None = reporter.progress.step  # of the newest save
        self._left_out: int | None = None  # the step of the newest save that was left out
        self._saved_at = time.monotonic()

    def may_save(self) -> bool:
        """Return False while a pause for a save would be in vain, as the loss has blown up."""
        return not (self._watch.is_spiking or self._left_out == self._reporter.progress.step)

    def is_overdue(self) -> bool:
        elapsed = time.monotonic() - self._saved_at
        return elapsed >= self._config.every_seconds and self.may_save() and not self._saves.pending

    def best(self) -> Progress | None:
        return self._saves.best()

    def save(self) -> None:
        """Save the step that the workers are paused at, unless that is done or the loss spikes."""
        step = self._reporter.progress.step
        if step in (self._step, self._left_out):
            return
        if self._watch.is_spiking or not self._save_if_sound():
            self._left_out = step
            self._terminal.warn(f"Step {step} is not saved for now, as the loss has blown up.")

    def finish(self, interrupted: bool) -> bool:
        """Commit the step that the workers are paused at. False: it is not fit to be saved.

        At the run's end, no later step can show whether a spike would pass, so rescoring decides.
        An interrupted run can still find that out, from its last checkpoint.
        """
        if interrupted and self._watch.is_spiking:
            self.commit_pending()
            return False
        while True:
            is_saved = self._step == self._reporter.progress.step or self._save_if_sound()
            self.commit_pending()
            if not is_saved or self._step is not None:
                return is_saved

    def commit_pending(self) -> None:
        self._workers.finish_writing()
        self._workers.wait_until(lambda: self._background.is_idle)

    def validated(self) -> None:
        """The best model so far is saved, whether or not a checkpoint is due."""
        progress = self._reporter.progress
        if progress.step == self._step:
            self.amend()
        elif progress.valid and self._saves.would_be_best(progress.valid):
            self.save()

    def amend(self) -> None:
        """Have the checkpoint of this step tell which files it was evaluated on, and how it did."""
        self._saves.validated(self._reporter.progress)
        self._background.submit(self._folder.flush_metrics)
        self._background.submit(self._saves.amend)

    def _save_if_sound(self) -> bool:
        progress = self._reporter.progress
        began = time.monotonic()
        # A snapshot marks its rows as saved, so it must not be taken and then dropped.
        if not self._watch.accepts(self._workers.rescore()):
            return False
        self._workers.finish_writing(leave=MAX_PENDING - 1)
        self._workers.wait_until(lambda: len(self._saves.pending) < MAX_PENDING)
        save = self._saves.begin(progress, self._workers.save_sizes())
        self._workers.snapshot(save)
        self._step = progress.step
        self._saved_at = time.monotonic()
        self._workers.when_written(
            partial(self._commit, progress.step, save, self._saved_at - began)
        )
        return True

    def _commit(self, step: int, save: Save, pause: float, parts: list[Written]) -> None:
        def report(manifest: Manifest | None) -> None:
            if not manifest:
                if self._step == step:  # or a later save has begun, which answers for itself
                    self._step = None
                    self._saved_at = -math.inf
                return
            files = [manifest.dense, *manifest.random, *manifest.layers[-1]]
            self._reporter.checkpoint(
                step=manifest.step,
                kind=KINDS[save.since],
                gb=sum(file.bytes for file in files) / 1e9,
                pause_seconds=pause,
                write_seconds=max(part.seconds for part in parts),
            )

        self._background.submit(self._folder.flush_metrics)
        self._background.submit(partial(self._saves.commit, parts), report)
