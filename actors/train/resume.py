"""Decides what a run starts from, and whether it has already finished.

A run starts from its own newest complete checkpoint, or else from `run.init_from`, or else from
scratch.
"""

from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.train.triggers import Triggers
from trainer.checkpoint import compatibility
from trainer.checkpoint.catalog import Catalog, find_catalog
from trainer.checkpoint.manifest import MISSING, CorruptCheckpointError, Manifest, folder_name
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.warm_start.report import describe_warm_start
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.fingerprint import Fingerprints
from trainer.io.folder import Folder, failure


class ResumePolicy:
    """Picks the checkpoint to start from, and refuses a config that is not compatible with it."""

    def __init__(self, config: Config, folder: RunFolder, terminal: Terminal) -> None:
        self._config = config
        self._folder = folder
        self._terminal = terminal
        self._warm_start: Catalog | None = None  # the checkpoints of `run.init_from`
        self._warm_reports: dict[int, list[str]] = {}  # what each of those loads, by its step
        try:
            self.catalog = Catalog(folder.checkpoints, terminal.warn, write=folder.write_manifest)
            if config.run.init_from and not (self.catalog.intact or self.catalog.damage):
                self._warm_start = find_catalog(
                    Folder(config.run.init_from), terminal.warn, "run.init_from"
                )
        except OSError as error:
            raise failure("Cannot read the checkpoints", error) from None

    def start(self, data: Fingerprints | None = None) -> RestorePoint | None:
        """Return the point to restore, or None for a new run. Raise if the config is incompatible.

        If the checkpoint was validated on files other than those in `data`, or with other settings
        of the metrics, its validation metrics are dropped.
        """
        catalog = self._source_catalog()
        if not catalog.intact:
            if catalog.damage:
                raise UserError(
                    f"{self._config_key(catalog)}: no checkpoint is whole, as "
                    f"{catalog.damage[-1]}. Put that file back, or choose another folder. A "
                    "checkpoint may need files in the folders of earlier steps."
                )
            return None
        newest = catalog.intact[-1] if catalog is self.catalog else catalog.result()
        if data:
            has_other_files = data.get("valid") != newest.data.get("valid")
            if has_other_files or self._has_other_metrics(newest):
                newest = newest.model_copy(update={"valid": None})
        start = RestorePoint(catalog.folder, newest, resumes=catalog is self.catalog)
        if start.resumes:
            compatibility.check_config(self._config, start)
        elif newest.step not in self._warm_reports:
            try:
                self._warm_reports[newest.step] = describe_warm_start(self._config, start)
            except CorruptCheckpointError as corrupt:
                catalog.discard(corrupt)
                return self.start(data)
        return start

    def discard(self, corrupt: CorruptCheckpointError) -> None:
        """Drop a checkpoint that a worker could not restore, and raise if no other is left."""
        catalog = self._source_catalog()
        name, fault = corrupt.args
        if fault == MISSING and catalog.folder.has(name):
            raise UserError(
                f"{self._config_key(catalog)}: a worker cannot see {catalog.folder.path(name)}. "
                "Choose a folder that all nodes share."
            )
        catalog.discard(corrupt)
        self.start()

    @property
    def saved_step(self) -> int:
        """The step of the run's newest complete checkpoint, or 0."""
        intact = self.catalog.intact
        return intact[-1].step if intact else 0

    def resume_hint(self) -> str:
        """Return a line that tells the user how to resume, or '' if nothing has been saved."""
        step = self.saved_step
        if not step:
            return ""
        return f"\nWith run.dir={self._folder.root}, the same command resumes from step {step}."

    def finished_at(self, data: Fingerprints) -> int | None:
        """Return the run's last step, if nothing is left to train or to evaluate.

        If nothing is left to train, a config that would have given another result is refused.
        """
        start = self.start(data)
        if not (start and start.resumes):
            return None
        best = self.best(data)
        if not Triggers(self._config, start.manifest.epoch_steps).ends(start.manifest, best):
            return None
        keys = self._keys_that_shape_the_result(start.manifest)
        compatibility.check_nothing_ignored(self._config, start, keys)
        summary = self._folder.summary()
        if not summary or start.manifest.data != data or self._has_other_metrics(start.manifest):
            return None
        best_step = best and best.step
        is_current = summary["steps"] == start.step and summary.get("best_step") == best_step
        return start.step if is_current else None

    def best(self, data: Fingerprints) -> Manifest | None:
        """Return the checkpoint that early stopping goes back to, if the config asks for that."""
        stops = self._config.train.early_stopping
        return self.catalog.best(self._config.checkpoint.best, data) if stops else None

    def announce(self, start: RestorePoint | None, order: str) -> None:
        """Say what the run starts from. `order` is that of its samples, as in `Splits`."""
        if not start:
            return
        if not start.resumes:
            step = start.manifest.step
            self._terminal.say(f"Warm start from {start.folder.path(folder_name(step))}.")
            self._terminal.say("\n".join(self._warm_reports[step]))
            return
        self._terminal.say(f"Resumed from step {start.step}.")
        notes = compatibility.notes(self._config, start) + compatibility.order_notes(order, start)
        for note in notes:
            self._terminal.say(f"Note: {note}.")

    def _keys_that_shape_the_result(self, newest: Manifest) -> tuple[str, ...]:
        """Return the config keys that would change a finished run's result.

        These are in addition to the keys that always affect learning. An interrupted run has none,
        as lowering its length is the way to finish it early.
        """
        saved = Config.model_validate(newest.config)
        best = self.catalog.best(saved.checkpoint.best, newest.data)
        if not Triggers(saved, newest.epoch_steps).ends(self.catalog.intact[-1], best):
            return ()
        train = self._config.train
        keys = ["run.init_from", "tables.*.init_from"]
        if train.last_step(newest.epoch_steps) < newest.step:
            keys += ["train.epochs", "train.max_steps"]
        if any(optimizer.schedule.follows_epochs for _, optimizer in self._config.optimizer):
            keys += ["train.epochs"]
        if train.pipeline == "semi_sync":  # each pause drains the pipeline
            keys += ["checkpoint.every_steps", "train.eval_every_steps", "train.eval_every_epochs"]
        if stopping := train.early_stopping:
            keys += ["checkpoint.best", "train.eval_every_steps", "train.eval_every_epochs"]
            before = saved.train.early_stopping
            if not before or stopping.patience < before.patience:
                keys += ["train.early_stopping", "train.early_stopping.patience"]
        return tuple(keys)

    def _has_other_metrics(self, manifest: Manifest) -> bool:
        """Return whether the groups, cutoffs or seen items have changed, and so the metrics."""

        def settings(config: Config) -> object:
            if retrieval := config.retrieval:
                return config.data.group, retrieval.task.top, retrieval.seen
            cutoffs = [task.ndcg_at for task in config.label_tasks.values()]
            return config.data.group and (config.data.group, cutoffs)

        return settings(Config.model_validate(manifest.config)) != settings(self._config)

    def _source_catalog(self) -> Catalog:
        return self._warm_start if self._warm_start and not self.catalog.intact else self.catalog

    def _config_key(self, catalog: Catalog) -> str:
        return "run.dir" if catalog is self.catalog else "run.init_from"
