"""The driver's half of saving a checkpoint.

`begin` chooses between a full save and a delta, and returns the order for the workers. They write
their files in the background while training goes on. Once all have finished, `commit` writes the
manifest, which makes the checkpoint exist. Validation metrics that arrive later are added to the
manifest by `validated` and `amend`.
"""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint.catalog import Catalog, best_of, chain_start, score
from trainer.checkpoint.chain import choose, kept_layers
from trainer.checkpoint.manifest import (
    Chunk,
    File,
    Manifest,
    Progress,
    SavedTable,
    checksum,
    folder_name,
)
from trainer.checkpoint.pruner import Pruner
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.writer import Written, cannot_save
from trainer.config import Config
from trainer.data.fingerprint import Fingerprints
from trainer.data.splits import Splits
from trainer.embeddings.tables.dirty import DirtyLevel, Since
from trainer.io.folder import Folder
from trainer.models.config import HstuConfig


@dataclass(frozen=True)
class SaveOrder:
    """The driver's order to the workers: where to write, and which rows."""

    folder: Folder
    prefix: str  # unique to this save, as a worker that was given up for lost may still be writing
    since: Since  # the kind of save, or of published version


@dataclass(frozen=True)
class Pending:
    """A save whose files are being written."""

    progress: Progress
    since: DirtyLevel
    chain: int  # the step of the full save that it builds on
    prefix: str  # as in `SaveOrder`


def format_of(config: Config) -> int:
    """Return the oldest format whose readers understand this model."""
    needs_2 = (
        config.input_schema.keyed
        or config.tasks
        or config.data.follow
        or config.data_spec.computes_columns
        or any(feature.times or feature.actions for feature in config.features.values())
        or isinstance(config.model, HstuConfig)
    )
    return 2 if needs_2 else 1


class SaveCoordinator:
    """Orders and commits the saves of one group of workers. A restart gets a new coordinator.

    Only `commit` and `amend` call storage. They may run on a background thread, and the other
    methods never wait for that storage.
    """

    def __init__(
        self,
        catalog: Catalog,
        pruner: Pruner,
        config: Config,
        splits: Splits,
        data: Callable[[], Fingerprints],
        start: RestorePoint | None,
    ) -> None:
        """Continue the chain of `start`, if the run resumes from it.

        `data` returns the data files' fingerprints, which gain their checksums as the run goes on.
        """
        self._catalog = catalog
        self._pruner = pruner
        self._config = config.checkpoint
        self._tables = config.tables
        self._follows = bool(config.data.follow)
        self._data = data
        self._layers = start.manifest.layers if start and start.resumes else []
        self._catalogue = splits.catalogue
        self._catalogue_file = start.manifest.catalogue if start and start.resumes else None
        # The bytes of each layer of the chain, including the layers of pending saves.
        self._layer_bytes = [sum(chunk.bytes for chunk in layer) for layer in self._layers]
        # The step of the full save that the newest save builds on, committed or not.
        self._chain = chain_start(start.manifest) if start and start.resumes else 0
        # The optimizer steps that the weights had before this run's step 0, after a warm start.
        self._earlier_updates = start.updates(config) - start.step if start else 0
        self.pending: deque[Pending] = deque()
        self._unamended: deque[Progress] = deque()  # what `amend` has yet to record
        self._mutex = threading.Lock()  # guards both queues and `_layer_bytes`
        # The part of the manifest that is the same in every save.
        self._fixed_fields = {
            "format": format_of(config),
            "epoch_steps": splits.epoch_steps,
            "seed": start.manifest.seed if start else config.run.seed,
            "earlier_steps": start.earlier_steps if start else 0,
            "scaling": splits.scaling,
            "lists": splits.lists,
            "signs_in_ids": splits.signs_in_ids,
            "table_versions": splits.table_versions,
            "order": splits.order,
            "valid_from": splits.valid_from,
            "config": config.model_dump(mode="json"),
        }

    def begin(self, progress: Progress, sizes: Sequence[Mapping[DirtyLevel, int]]) -> SaveOrder:
        """Choose the kind of the next save, queue it, and return the order for the workers.

        `sizes` has, for each worker, the bytes that each kind of save would write.
        """
        total = {level: sum(size[level] for size in sizes) for level in DirtyLevel}
        prefix = f"{folder_name(progress.step)}/{uuid.uuid4().hex[:8]}"
        with self._mutex:
            since = self._choose(progress.step, total)
            if since == DirtyLevel.IN_FULL:
                self._chain = progress.step
            self._layer_bytes = [*self._layer_bytes[kept_layers(since)], total[since]]
            self.pending.append(Pending(progress.model_copy(), since, self._chain, prefix))
        return SaveOrder(self._catalog.folder, prefix, since)

    def commit(self, parts: Sequence[Written]) -> Manifest | None:
        """Commit the oldest pending save, given each worker's part.

        Return None if it is a delta whose earlier layers have lost a file. It is then dropped, and
        the next save is a full one.
        """
        oldest = self.pending[0]
        progress = oldest.progress
        layer = [chunk for part in parts for chunk in part.chunks]
        base_layers = self._layers[kept_layers(oldest.since)]
        self._layers = [*base_layers, layer]
        inherited: list[File] = [chunk for earlier in base_layers for chunk in earlier]
        with self._explaining_failure(progress):
            if oldest.since == DirtyLevel.IN_FULL:
                self._catalogue_file = self._write_catalogue(oldest.prefix)
            elif self._catalogue_file:
                inherited.append(self._catalogue_file)
            if not self._catalog.has_all(inherited):
                with self._mutex:
                    self._layer_bytes = []
                    self.pending.popleft()
                return None
        manifest = self.manifest(progress, parts, self._layers)
        self._commit(manifest, self.pending)
        return manifest

    def manifest(
        self, progress: Progress, parts: Sequence[Written], layers: list[list[Chunk]]
    ) -> Manifest:
        """Describe the model in the workers' `parts`, whose rows are in these `layers`."""
        return Manifest.model_validate(
            dict(progress)
            | self._fixed_fields
            | {
                "updates": self._earlier_updates + progress.step,
                "tables": {name: self._saved_table(name, parts) for name in self._tables},
                "layers": layers,
                "data": self._data(),
                "dense": parts[0].others["dense"],
                "random": [part.others["random"] for part in parts if "random" in part.others],
                "catalogue": self._catalogue_file,
            }
        )

    def best(self) -> Progress | None:
        """Return the save with the best validation metric, whether it is committed or not."""
        metric = self._config.best
        with self._mutex:
            candidates = [self._catalog.best(metric, self._data()), *self._unamended]
            candidates += (save.progress for save in self.pending)
        oldest_first = sorted(filter(None, candidates), key=lambda candidate: candidate.step)
        return best_of(oldest_first, metric)

    def would_be_best(self, metrics: dict[str, Any]) -> bool:
        """Return whether a save with these validation metrics would beat all earlier ones."""
        metric = self._config.best
        best = self.best()
        return score(metrics, metric) > score(best.valid if best else None, metric)

    def validated(self, progress: Progress) -> None:
        """Record the validation metrics of the newest save's step. `amend` must follow."""
        with self._mutex:
            if self.pending:
                self.pending[-1].progress.valid = progress.valid
            self._unamended.append(progress.model_copy())

    def amend(self) -> None:
        """Rewrite the newest manifest with its metrics, and the data and config behind them."""
        progress = self._unamended[0]
        changes = {
            "valid": progress.valid,
            "data": self._data(),
            "config": self._fixed_fields["config"],
        }
        # A save that is still being written needs no rewrite: its commit will include them.
        committed = self._catalog.intact
        if committed and committed[-1].step == progress.step:
            amended = committed[-1].model_copy(update=changes)
            if amended != committed[-1]:
                self._commit(amended, self._unamended)
                return
        with self._mutex:
            self._unamended.popleft()

    def _write_catalogue(self, prefix: str) -> File | None:
        """Give a new chain its own copy, as the fallback must share no file with it."""
        if self._catalogue is None:
            return None
        data = self._catalogue.to_bytes()
        file = File(file=f"{prefix}-catalogue.parquet", bytes=len(data), checksum=checksum(data))
        self._catalog.folder.write(file.file, data)
        return file

    def _saved_table(self, name: str, parts: Sequence[Written]) -> SavedTable:
        table = self._tables[name]
        trained = sum(part.trained_rows[name] for part in parts)
        return SavedTable(
            rows=table.rows or trained,
            dim=table.dim,
            init_scale=table.init_scale,
            precision=table.precision,
            trained_rows=trained,
            horizon=parts[0].horizons.get(name),
        )

    def _choose(self, step: int, sizes: Mapping[DirtyLevel, int]) -> DirtyLevel:
        """Return the kind of the next save: by the sizes, unless the fallback needs a full one.

        The fallback is a checkpoint of another chain, so it survives damage to the newest's files.
        """
        since = choose(self._layer_bytes, sizes, self._config.max_deltas)
        if self._config.keep == 1:
            return since
        chains = {*map(chain_start, self._catalog.intact), *(save.chain for save in self.pending)}
        lacks_fallback = chains <= {self._chain}
        # Merging could keep one chain going for ever, while the fallback stays where it is.
        # A followed run would then need all its data files since that.
        is_long = self._follows or step >= 2 * self._chain
        is_fallback_old = since == DirtyLevel.IN_DELTA and is_long
        return DirtyLevel.IN_FULL if lacks_fallback or is_fallback_old else since

    def _commit(self, manifest: Manifest, queue: deque[Any]) -> None:
        """Write a manifest, take its save off the queue, and prune.

        The save leaves the queue only once it is in the catalog, so `best` never misses it.
        """
        with self._explaining_failure(manifest):
            self._catalog.commit(manifest)
        with self._mutex:
            queue.popleft()
        self._pruner.prune()

    @contextmanager
    def _explaining_failure(self, progress: Progress) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_save(self._catalog.folder.path(progress.name), error) from None
