"""The driver's side of saving: when a checkpoint may be taken, and its commit.

Training pauses only while the workers take a snapshot. They write it while they train on, and the
driver then commits it in the background. `SaveCoordinator` decides what each save contains.
"""

import math
import time
from functools import partial

from actors.tracking.reporter import Reporter
from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.train.worker_group import Workers
from trainer.checkpoint.chain import KINDS
from trainer.checkpoint.coordinator import SaveCoordinator, SaveOrder
from trainer.checkpoint.manifest import Manifest, Progress
from trainer.checkpoint.writer import Written
from trainer.core.sections.run import CheckpointConfig
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.monitoring.divergence import DivergenceWatch

MAX_PENDING = 2  # uncommitted saves; this bounds how far checkpoints lag when storage is slow


class Checkpointer:
    """Takes every checkpoint of one group of workers, and never saves a diverged model."""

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
        # The step of the newest save, or None if that save could not be committed.
        self._saved_step: int | None = reporter.progress.step
        self._skipped_step: int | None = None  # the last step that divergence kept from a save
        self._saved_at = time.monotonic()

    def may_save(self) -> bool:
        """Return False while the loss has blown up, as a save would then be skipped anyway."""
        return not (self._watch.is_spiking or self._skipped_step == self._reporter.progress.step)

    def is_overdue(self, is_training: bool = False) -> bool:
        """Return whether `checkpoint.every_minutes` have passed, and a save could begin now.

        While the run `is_training` it has new steps, even if the workers have yet to report them.
        """
        elapsed = time.monotonic() - self._saved_at
        is_due = elapsed >= self._config.every_seconds and not self._saves.pending
        is_new = is_training or self._saved_step != self._reporter.progress.step
        return is_due and is_new and self.may_save()

    def best(self) -> Progress | None:
        """Return the progress of the save with the best validation, if there is one."""
        return self._saves.best()

    def save(self) -> None:
        """Save the step that the workers are paused at, unless that is done or the loss spikes."""
        step = self._reporter.progress.step
        if step in (self._saved_step, self._skipped_step):
            return
        if self._watch.is_spiking or not self._save_if_healthy():
            self._skipped_step = step
            self._terminal.warn(f"Step {step} is not saved for now, as the loss has blown up.")

    def finish(self, interrupted: bool) -> bool:
        """Save the current step and wait for its commit. Return False if the model has diverged.

        At the run's end, no later step can show whether a loss spike would pass, so rescoring the
        last batches decides. An interrupted run is not saved during a spike, as it can still find
        that out when it resumes from its last checkpoint.
        """
        if interrupted and self._watch.is_spiking:
            self.commit_pending()
            return False
        while True:  # until a save is committed, as a dropped one resets `_saved_step`
            is_saved = self._saved_step == self._reporter.progress.step or self._save_if_healthy()
            self.commit_pending()
            if not is_saved or self._saved_step is not None:
                return is_saved

    def commit_pending(self) -> None:
        """Wait until every save that has begun is written and committed."""
        self._workers.finish_writing()
        self._workers.wait_until(lambda: self._background.is_idle)

    def validated(self) -> None:
        """Record a validation. The best model so far is saved, even if no checkpoint is due."""
        progress = self._reporter.progress
        if progress.step == self._saved_step:
            self.amend()
        elif progress.valid and self._saves.would_be_best(progress.valid):
            self.save()

    def amend(self) -> None:
        """Add the validation metrics and the evaluated files to this step's checkpoint."""
        self._saves.validated(self._reporter.progress)
        self._background.submit(self._folder.flush_metrics)
        self._background.submit(self._saves.amend)

    def _save_if_healthy(self) -> bool:
        """Begin a save, unless rescoring shows that the model has diverged. Return which."""
        progress = self._reporter.progress
        began = time.monotonic()
        # A snapshot marks its rows as saved, so it must not be taken and then dropped.
        if not self._watch.accepts(self._workers.rescore()):
            return False
        self._workers.finish_writing(leave=MAX_PENDING - 1)
        self._workers.wait_until(lambda: len(self._saves.pending) < MAX_PENDING)
        save = self._saves.begin(progress, self._workers.save_sizes())
        self._workers.snapshot(save)
        self._saved_step = progress.step
        self._saved_at = time.monotonic()
        pause = self._saved_at - began
        self._workers.when_written(partial(self._commit, progress.step, save, pause))
        return True

    def _commit(self, step: int, save: SaveOrder, pause: float, parts: list[Written]) -> None:
        """Commit the workers' `parts` in the background, and then report the checkpoint."""

        def report(manifest: Manifest | None) -> None:
            if not manifest:  # it was a delta over files that have gone, so save again at once
                if self._saved_step == step:  # unless a later one has already begun
                    self._saved_step = None
                    self._saved_at = -math.inf
                return
            assert isinstance(save.since, DirtyLevel)
            files = [file for file in manifest.files if file.file.startswith(save.prefix)]
            self._reporter.checkpoint(
                manifest.tables,
                step=manifest.step,
                kind=KINDS[save.since],
                gb=sum(file.bytes for file in files) / 1e9,
                pause_seconds=pause,
                write_seconds=max(part.seconds for part in parts),
            )

        self._background.submit(self._folder.flush_metrics)
        self._background.submit(partial(self._saves.commit, parts), report)
