"""What a run starts from: its newest whole checkpoint, or else `run.init_from`, or else nothing."""

from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.train.triggers import Triggers
from trainer.checkpoint import compatibility
from trainer.checkpoint.catalog import Catalog, find_catalog
from trainer.checkpoint.manifest import MISSING, CorruptCheckpointError, Manifest, folder_name
from trainer.checkpoint.restore_point import RestorePoint
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.fingerprint import Fingerprints
from trainer.io.folder import Folder, failure


class ResumePolicy:
    """Picks the checkpoint to start from, and refuses a config that does not go with it."""

    def __init__(self, config: Config, folder: RunFolder, terminal: Terminal) -> None:
        self._config = config
        self._folder = folder
        self._terminal = terminal
        self._other: Catalog | None = None
        try:
            self.catalog = Catalog(folder.checkpoints, terminal.warn, write=folder.write_manifest)
            if config.run.init_from and not (self.catalog.whole or self.catalog.damage):
                self._other = find_catalog(
                    Folder(config.run.init_from), terminal.warn, "run.init_from"
                )
        except OSError as error:
            raise failure("Cannot read the checkpoints", error) from None

    def start(self, data: Fingerprints | None = None) -> RestorePoint | None:
        """Return it, having checked that the config fits. Metrics of other `data` do not count."""
        catalog = self._source()
        if not catalog.whole:
            if catalog.damage:
                raise UserError(
                    f"{self._key(catalog)}: no checkpoint is whole, as {catalog.damage[-1]}. Put "
                    "that file back, or choose another folder. A checkpoint may need files in the "
                    "folders of earlier steps."
                )
            return None
        newest = catalog.whole[-1] if catalog is self.catalog else catalog.result()
        if data and (data.get("valid") != newest.data.get("valid") or self._is_regrouped(newest)):
            newest = newest.model_copy(update={"valid": None})
        start = RestorePoint(catalog.folder, newest, resumes=catalog is self.catalog)
        compatibility.check_config(self._config, start)
        return start

    def discard(self, damaged: CorruptCheckpointError) -> None:
        """Pass over what a worker could not restore, and raise if nothing is left."""
        catalog, (name, fault) = self._source(), damaged.args
        if fault == MISSING and catalog.folder.has(name):
            raise UserError(
                f"{self._key(catalog)}: a worker cannot see {catalog.folder.path(name)}. "
                "Choose a folder that all nodes share."
            )
        catalog.discard(damaged)
        self.start()

    @property
    def saved_step(self) -> int:
        whole = self.catalog.whole
        return whole[-1].step if whole else 0

    def way_back(self) -> str:
        if not (step := self.saved_step):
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
        compatibility.check_nothing_ignored(
            self._config, start, self._keys_of_the_ending(start.manifest)
        )
        summary = self._folder.summary()
        if not summary or start.manifest.data != data or self._is_regrouped(start.manifest):
            return None
        reported = summary["steps"], summary.get("best_step")
        return start.step if reported == (start.step, best and best.step) else None

    def best(self, data: Fingerprints) -> Manifest | None:
        """Return the checkpoint that early stopping goes back to, if the config asks for that."""
        stops = self._config.train.early_stopping
        return self.catalog.best(self._config.checkpoint.best, data) if stops else None

    def announce(self, start: RestorePoint | None) -> None:
        if not start:
            return
        name = start.folder.path(folder_name(start.manifest.step))
        self._terminal.say(
            f"Resumed from step {start.step}." if start.resumes else f"Warm start from {name}."
        )
        for note in compatibility.notes(self._config, start):
            self._terminal.say(f"Note: {note}.")

    def _keys_of_the_ending(self, newest: Manifest) -> tuple[str, ...]:
        """Return the keys beside those of the learning that would change a finished run's result.

        A run that was interrupted has none: lowering its length is the way to finish it early.
        """
        saved = Config.model_validate(newest.config)
        best = self.catalog.best(saved.checkpoint.best, newest.data)
        if not Triggers(saved, newest.epoch_steps).ends(self.catalog.whole[-1], best):
            return ()
        train = self._config.train
        keys = ["run.init_from"]
        if train.last_step(newest.epoch_steps) < newest.step:
            keys += ["train.epochs", "train.max_steps"]
        if any(optimizer.schedule.follows_epochs for _, optimizer in self._config.optimizer):
            keys += ["train.epochs"]
        if train.pipeline == "semi_sync":  # each pause drains it
            keys += ["checkpoint.every_steps", "train.eval_every_steps"]
        if stopping := train.early_stopping:
            keys += ["checkpoint.best", "train.eval_every_steps"]
            before = saved.train.early_stopping
            if not before or stopping.patience < before.patience:
                keys += ["train.early_stopping", "train.early_stopping.patience"]
        return tuple(keys)

    def _is_regrouped(self, manifest: Manifest) -> bool:
        return manifest.config["data"].get("group") != self._config.data.group

    def _source(self) -> Catalog:
        return self._other if self._other and not self.catalog.whole else self.catalog

    def _key(self, catalog: Catalog) -> str:
        return "run.dir" if catalog is self.catalog else "run.init_from"
