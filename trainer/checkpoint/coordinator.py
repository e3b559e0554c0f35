"""The driver's part of saving: it orders each snapshot, and commits it once all is written."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint.catalog import Catalog, best_of, first_step, score
from trainer.checkpoint.chain import choose, kept_layers
from trainer.checkpoint.manifest import Manifest, Progress, SavedTable, folder_name
from trainer.checkpoint.pruner import Pruner
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.writer import Written, cannot_save
from trainer.config import Config
from trainer.data.fingerprint import Fingerprints
from trainer.data.splits import Splits
from trainer.embeddings.tables.dirty import Stamp
from trainer.io.folder import Folder


@dataclass(frozen=True)
class Save:
    """The order to the workers: where to write, and from which stamp on to take rows."""

    folder: Folder
    prefix: str  # is new each time, as a worker that was given up for lost may still be writing
    since: Stamp


@dataclass(frozen=True)
class Pending:
    """A save whose files are being written."""

    progress: Progress
    since: Stamp
    chain: int  # the step of the full save beneath it


class SaveCoordinator:
    """Those of one group of workers, from its start on.

    Only `commit` and `amend` call storage. They may run on another thread than the rest, and what
    the rest returns does not wait for them.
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
        """`data` gives the files' fingerprints, which gain their checksums as the run goes on."""
        self._catalog = catalog
        self._pruner = pruner
        self._config = config.checkpoint
        self._data = data
        self._layers = start.manifest.layers if start and start.resumes else []
        self._sizes = [sum(chunk.bytes for chunk in layer) for layer in self._layers]
        # The step of the full save beneath the newest save, be that committed or not.
        self._chain = first_step(start.manifest) if start and start.resumes else 0
        self._earlier_updates = start.updates(config) - start.step if start else 0
        self.pending: deque[Pending] = deque()
        self._unamended: deque[Progress] = deque()  # what `amend` has yet to record
        self._mutex = threading.Lock()  # for those two and the sizes
        self._constant = {
            "epoch_steps": splits.epoch_steps(config.data_spec),
            "seed": start.manifest.seed if start else config.run.seed,
            "tables": {name: SavedTable(**dict(table)) for name, table in config.tables.items()},
            "scaling": splits.scaling,
            "lists": splits.lists,
            "signs_in_ids": splits.signs_in_ids,
            "table_versions": splits.table_versions,
            "config": config.model_dump(mode="json"),
        }

    def begin(self, progress: Progress, sizes: Sequence[Mapping[Stamp, int]]) -> Save:
        """`sizes` has each worker's bytes for each kind of save."""
        total = {stamp: sum(size[stamp] for size in sizes) for stamp in Stamp}
        with self._mutex:
            since = self._choose(progress.step, total)
            if since == Stamp.IN_FULL:
                self._chain = progress.step
            self._sizes = [*self._sizes[kept_layers(since)], total[since]]
            self.pending.append(Pending(progress.model_copy(), since, self._chain))
        prefix = f"{folder_name(progress.step)}/{uuid.uuid4().hex[:8]}"
        return Save(self._catalog.folder, prefix, since)

    def commit(self, parts: Sequence[Written]) -> Manifest | None:
        """Commit the oldest pending save, given each worker's part.

        None: it is a delta over files that have since gone, and the next save will be a full one.
        """
        oldest = self.pending[0]
        progress = oldest.progress
        layer = [chunk for part in parts for chunk in part.chunks]
        beneath = self._layers[kept_layers(oldest.since)]
        self._layers = [*beneath, layer]
        with self._explained(progress):
            if not self._catalog.has_all([chunk for earlier in beneath for chunk in earlier]):
                with self._mutex:
                    self._sizes = []
                    self.pending.popleft()
                return None
        manifest = Manifest.model_validate(
            dict(progress)
            | self._constant
            | {
                "updates": self._earlier_updates + progress.step,
                "layers": self._layers,
                "data": self._data(),
                "dense": parts[0].others["dense"],
                "random": [part.others["random"] for part in parts],
            }
        )
        self._commit(manifest, self.pending)
        return manifest

    def best(self) -> Progress | None:
        """Return the save with the best validation, be it committed or not."""
        metric = self._config.best
        with self._mutex:
            rivals = [self._catalog.best(metric, self._data()), *self._unamended]
            rivals += (save.progress for save in self.pending)
        return best_of(sorted(filter(None, rivals), key=lambda rival: rival.step), metric)

    def would_be_best(self, metrics: dict[str, Any]) -> bool:
        metric = self._config.best
        best = self.best()
        return score(metrics, metric) > score(best.valid if best else None, metric)

    def validated(self, progress: Progress) -> None:
        """Give the newest save the metrics of its own step. A call of `amend` must follow."""
        with self._mutex:
            if self.pending:
                self.pending[-1].progress.valid = progress.valid
            self._unamended.append(progress.model_copy())

    def amend(self) -> None:
        """Write the newest manifest again, if it lacks its metrics or how they were measured."""
        progress = self._unamended[0]
        changes = {
            "valid": progress.valid,
            "data": self._data(),
            "config": self._constant["config"],
        }
        # A save that is still being written takes them along when it is committed.
        newest = next((m for m in self._catalog.whole[-1:] if m.step == progress.step), None)
        if newest and (amended := newest.model_copy(update=changes)) != newest:
            self._commit(amended, self._unamended)
        else:
            with self._mutex:
                self._unamended.popleft()

    def _choose(self, step: int, sizes: Mapping[Stamp, int]) -> Stamp:
        """Start a new chain where a fallback needs one, and otherwise go by the sizes."""
        since = choose(self._sizes, sizes, self._config.max_deltas)
        if self._config.keep == 1:
            return since
        chains = {*map(first_step, self._catalog.whole), *(save.chain for save in self.pending)}
        lacks_fallback = chains <= {self._chain}
        # Merging could keep one chain going for ever, while the fallback stays where it is.
        is_fallback_old = since == Stamp.IN_DELTA and step >= 2 * self._chain
        return Stamp.IN_FULL if lacks_fallback or is_fallback_old else since

    def _commit(self, manifest: Manifest, queue: deque[Any]) -> None:
        """It leaves its queue only once it is in the catalog, so `best` never misses it."""
        with self._explained(manifest):
            self._catalog.commit(manifest)
        with self._mutex:
            queue.popleft()
        self._pruner.prune()

    @contextmanager
    def _explained(self, progress: Progress) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_save(self._catalog.folder.path(progress.name), error) from None
