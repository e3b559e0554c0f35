"""The driver's handling of a run's data, from the paths in the config to the workers' splits."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.train.following import Following
from actors.train.worker_group import Workers
from trainer.checkpoint import compatibility
from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.manifest import CorruptCheckpointError, Manifest
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.warm_start.changes import ConfigChanges
from trainer.checkpoint.warm_start.tasks import resumed_tasks, warm_start_config, warm_started_tasks
from trainer.config import Config
from trainer.core.formatting import format_metric
from trainer.data.discovery.completion import inheriting
from trainer.data.discovery.finding import find_data
from trainer.data.discovery.items import listed_items
from trainer.data.discovery.listing import some_of
from trainer.data.fingerprint import Checksums, Fingerprints
from trainer.data.preparation.prepare import prepare
from trainer.data.sources.parquet import open_parquet
from trainer.data.splits import Splits
from trainer.data.synthetic import TRUE_LOGIT, generate
from trainer.io.access import Denied, suppress_damage
from trainer.io.folder import failure, reason
from trainer.io.outage import Outage
from trainer.tasks.metrics import EVALUATION_SCORES, AucState


class Datasets:
    """Finds, checks and converts a run's files, and detects whether they have changed.

    The constructor checks the user's files before the run folder is locked, so that a mistake
    leaves no folder behind.
    """

    def __init__(self, config: Config, folder: RunFolder, terminal: Terminal) -> None:
        self._folder = folder
        self._terminal = terminal
        newest = _newest_checkpoint(folder)
        versions = newest.table_versions if newest else None
        saved = Config.model_validate(newest.config) if newest else None
        if newest:
            compatibility.check_following(config, RestorePoint(folder.checkpoints, newest))
        self.following = Following(config, folder, terminal, newest) if config.data.follow else None
        if self.following and (saved := saved or self.following.started_with):
            vectors = saved.data.vector_widths | config.data.vectors
            data = config.data.model_copy(update={"vectors": vectors})
            config = config.model_copy(update={"data": data})
        if saved:
            config = config.model_copy(update={"tasks": resumed_tasks(config, saved)})
        spec = config.data_spec
        if spec.computes_columns and (earlier := saved or warm_start_config(config)):
            spec = inheriting(spec, earlier.data_spec)
        continued = partial(warm_started_tasks, config)
        find = partial(find_data, spec, terminal.say, versions, not saved, continued)
        self._found = self.following.found(find) if self.following else find()
        # The config, completed with what was inferred from the data.
        self.config = config.with_data_spec(self._found.spec)

    def prepare(self, start: RestorePoint | None) -> None:
        """Generate any synthetic data. Refuse a resume whose training files have changed."""
        recorded = start.manifest.data if start and start.resumes else {}
        if self.config.data.generate:
            self._generate(recorded)
        else:
            self._checksums = Checksums(self._found.files, recorded, self._terminal.say)
        if start and self._checksums.change:
            compatibility.refuse_changed_data(self._checksums.change, start)

    def check_finished(self, start: RestorePoint) -> None:
        """Refuse to pass a finished run off as one over other items. `splits` checks any other."""
        if files := self._found.item_files:
            with suppress(CorruptCheckpointError):  # no checksum of a finished run is checked
                catalogue = listed_items(self._found.spec, files)
                compatibility.check_catalogue(self.config, catalogue, start)

    def fingerprints(self) -> Fingerprints:
        return self._checksums.fingerprints()

    def taking_checksums(self) -> AbstractContextManager[None]:
        """Compute the training files' checksums in the background during the block."""
        return self._checksums.reading()

    def feeding(
        self, workers: Workers, start: RestorePoint | None, catalog: Catalog
    ) -> AbstractContextManager[None]:
        """Under `data.follow`, take files for these workers during the block."""
        if not self.following:
            return nullcontext()
        return self.following.feeding(workers, start.step if start else 0, catalog)

    def splits(self, workers: Workers, start: RestorePoint | None) -> Splits:
        """Have the workers convert and shuffle what needs it, and return the splits to read."""
        scaling = start.manifest.scaling if start and start.resumes else None
        if self.following:
            splits = self.following.splits()
            splits = replace(splits, scaling=scaling or splits.scaling)
        else:
            splits = prepare(
                self._found,
                self._folder.cache,
                self._terminal.say,
                workers.run_jobs,
                scaling=scaling,
                valid_from=start.valid_from if start else None,
            )
        if start and start.resumes and splits.catalogue:
            compatibility.check_catalogue(self.config, splits.catalogue, start)
        if start and not start.resumes:
            scaling = ConfigChanges(start.config, self.config).scaling(
                start.manifest.scaling, splits.scaling
            )
            splits = replace(splits, scaling=scaling)
        for split, count in splits.skipped.items():
            text = f"data.{split}: skipping rows with the wrong number of fields, {count:,} in all."
            self._terminal.warn_once(split, text)
        return splits

    def finish(self, catalog: Catalog) -> None:
        """Clean up after a finished run, and give its last checkpoint the missing checksums."""
        data = self._found.spec.data
        if self.config.data.generate and data.test and not data.has_expressions:
            best = format_metric(best_auc(data.test[0], data.label[0]))
            self._terminal.say(
                f"The best possible test AUC, that of the planted signal itself, is {best}."
            )
        if self.following:
            self.following.remove_cache()
        self._folder.remove_own_cache()
        newest = catalog.intact[-1]
        # A short trial on large data must not wait for checksums of files that it has hardly read.
        if newest.step >= newest.epoch_steps:
            self._complete_checksums(catalog)

    def _complete_checksums(self, catalog: Catalog) -> None:
        """Add late checksums to the last checkpoint, so it still knows the files if they move."""
        if self._checksums.is_reading:
            self._terminal.say("Taking the last checksums of the training files.")
        if unread := self._checksums.finish():
            self._terminal.warn(f"{some_of(unread)} has changed, or can no longer be read.")
        newest = catalog.intact[-1]
        train = self.fingerprints()["train"]
        if newest.data["train"] != train:
            try:
                catalog.commit(newest.model_copy(update={"data": newest.data | {"train": train}}))
            except OSError as error:
                self._terminal.warn(f"The checksums could not be saved: {reason(error)}.")

    def _generate(self, recorded: Fingerprints) -> None:
        """Generate the synthetic data, or reuse that of a resumed run if it is undamaged."""
        if recorded:
            with suppress_damage():
                self._find_generated(recorded, reuse=True)
                if self.fingerprints() == recorded and not self._checksums.change:
                    return
            self._terminal.warn(
                f"{self._folder.generated} differs from the run's data, and is generated again."
            )
        self._folder.move_foreign_generated_aside()
        self._find_generated(recorded, reuse=False)
        # Take the checksums now, or later damage to a file could not be detected.
        with self._checksums.reading():
            self._checksums.finish()

    def _find_generated(self, recorded: Fingerprints, reuse: bool) -> None:
        config = self.config
        folder = self._folder.generated
        try:
            data = generate(config.data, config.run.seed, folder, reuse)
        except OSError as error:
            raise failure(f"run.dir: cannot write to {folder}", error) from None
        generated = config.model_copy(update={"data": data})
        self._found = find_data(generated.data_spec, self._terminal.say, checks_lists=False)
        self._checksums = Checksums(self._found.files, recorded, self._terminal.say)


def _newest_checkpoint(folder: RunFolder) -> Manifest | None:
    """Return the newest manifest, if any. This runs before the folder is locked.

    Only an outage or refused credentials are raised here. Locking reports the folder's other
    faults.
    """
    try:
        intact = Catalog(folder.checkpoints, lambda _: None).intact
    except (Outage, Denied) as error:
        raise failure(f"run.dir: cannot read {folder.root}", error) from None
    except OSError:
        return None
    return intact[-1] if intact else None


def best_auc(path: str, label: str) -> float | None:
    """Return the AUC of the logits that a generated file's clicks were drawn from."""
    state = AucState(EVALUATION_SCORES)
    with open_parquet(path) as file:
        for batch in file.iter_batches(2**20, columns=[TRUE_LOGIT, label]):
            state += AucState.of(batch[TRUE_LOGIT].to_numpy(), batch[label].to_numpy(), state.limit)
    return state.metrics()["auc"]
