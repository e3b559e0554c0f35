"""Reads a trained model from a checkpoint, for scoring and export."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from torch import Tensor, nn

from trainer.checkpoint.catalog import Catalog, find_catalog
from trainer.checkpoint.contents import read_catalogue, read_chunks, read_dense_file
from trainer.checkpoint.keyed import restore_keyed
from trainer.checkpoint.manifest import MISSING, CorruptCheckpointError, Manifest, folder_name
from trainer.checkpoint.restore import restore_rows
from trainer.config import Config
from trainer.core.errors import UserError, suggest
from trainer.data.catalogue import Catalogue
from trainer.data.transforms.parsing.values import fold
from trainer.embeddings.keyed.hash_ranges import HASHES
from trainer.embeddings.keyed.store import KeyedStore
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.sparse import SparseStore
from trainer.embeddings.storage.store import RowStore
from trainer.embeddings.tables.row_layout import DTYPES
from trainer.io.folder import Folder, failure
from trainer.models.build import build_model, check_weights
from trainer.ops.initializer import fill_initial, initial_rows

READ_AHEAD_BYTES = 2**30


@dataclass(frozen=True)
class CheckpointReader:
    """One checkpoint's config, dense model and table rows. Damage is raised as a `UserError`."""

    folder: Folder  # of all the run's checkpoints
    manifest: Manifest
    config: Config

    @classmethod
    def open(cls, location: str) -> Self:
        """Open a run's result, or the checkpoint that `location` names.

        Damage is refused, as falling back would give another model than the one asked for.
        """
        try:
            catalog = find_catalog(Folder(location), lambda _: None, "RUN")
        except OSError as error:
            raise failure(f"Cannot read {location}", error) from None
        if catalog.damage:
            raise UserError(f"{catalog.damage[-1]}. {_remedy(catalog.folder)}")
        manifest = catalog.result()
        return cls(catalog.folder, manifest, manifest.run_config)

    def __str__(self) -> str:
        return self.folder.path(folder_name(self.manifest.step))

    def check_tables(self, names: Iterable[str], key: str) -> None:
        """Refuse names that are not tables of the model. `key` is the option that gave them."""
        tables = self.config.tables
        for name in names:
            if name not in tables:
                raise UserError(f"{key}: the model has no table {name!r}. {suggest(name, tables)}")

    def model(self) -> nn.Module:
        """Return the dense model, on the CPU and ready to score."""
        with self._explained():
            model = build_model(self.config.model_spec)
            tensors = read_dense_file(self.folder, self.manifest.dense)
        check_weights(model, tensors, f"{self}: {self.config.model.name}")
        for name, weights in model.state_dict().items():
            weights.copy_(tensors[f"model/{name}"])
        return model.eval().requires_grad_(False)

    def catalogue(self) -> Catalogue:
        """Return the items of a retrieval model, as they were when it was trained."""
        if not self.manifest.catalogue:
            raise UserError(f"{self}: this model scores given rows, and has no catalogue of items.")
        with self._explained():
            catalogue = read_catalogue(self.folder, self.manifest.catalogue)
            stored = set(map(fold, catalogue.table.column_names))
            for name in self.config.data_spec.item_columns:
                if fold(name) not in stored:
                    fault = f"is malformed: it has no column {name!r}"
                    raise CorruptCheckpointError(self.manifest.catalogue.file, fault)
        return catalogue

    def stored_rows(self, table: str) -> int:
        """Return an upper bound on the table's trained rows, as deltas may repeat some."""
        if self.config.tables[table].is_keyed:
            return self.manifest.tables[table].scored_rows
        chunks = (chunk for layer in self.manifest.layers for chunk in layer)
        # Column shards repeat a row, so only the first one counts.
        rows = sum(c.rows for c in chunks if c.table == table and c.columns[0] == 0)
        return min(rows, self.manifest.tables[table].rows)

    def trained_rows(self, table: str) -> np.ndarray:
        """Return the rows of a hashed table that training has touched, sorted. Some may repeat."""
        chunks = (chunk for layer in self.manifest.layers for chunk in layer)
        own = [chunk for chunk in chunks if chunk.table == table and chunk.columns[0] == 0]
        with self._explained():
            files = read_chunks(self.folder, self.manifest, own, (), READ_AHEAD_BYTES)
            # A view would keep its whole file in memory.
            rows = [tensors["ids"].numpy().copy() for tensors in files]
        return np.sort(np.concatenate([np.zeros(0, np.int64), *rows]))

    def shard(self, table: str, columns: range | None = None) -> Shard:
        """Return the shard with all of a table's rows, and these columns or else all."""
        saved = self.manifest.tables[table]
        return Shard(table, 0, range(saved.scored_rows), columns or range(saved.dim))

    def initialize(self, shard: Shard, weights: Tensor) -> None:
        """Fill `weights` [rows, columns] with the values that a shard had before training."""
        scale = self.manifest.tables[shard.table].init_scale
        fill_initial(weights, self.manifest.seed, shard.table, scale, shard.rows, shard.columns)

    def sparse_store(self, table: str, folder: str | None = None) -> SparseStore:
        """Return an empty store for a table's trained rows: in RAM, or on disk in a `folder`."""
        saved = self.manifest.tables[table]
        shard = self.shard(table)
        seed = self.manifest.seed
        initial = partial(initial_rows, seed, table, saved.init_scale, columns=shard.columns)
        return SparseStore(shard, DTYPES[saved.precision], self.stored_rows(table), initial, folder)

    def restore(self, stores: Sequence[RowStore], with_texts: bool = False) -> list[KeyedStore]:
        """Put the trained rows' weights into the stores, reading each file only once.

        Return, for each shard of a keyed table, the store that knows which id has which row.
        """
        names = self.config.input_schema.keyed
        keyed = [
            self._keyed_store(store, shard)
            for store in stores
            for shard in store.shards
            if shard.table in names
        ]
        others = dict.fromkeys(self.config.tables.keys() - names, 1)
        kinds = ["rows", "unknown", *["texts"] * with_texts]
        with self._explained():
            restore_rows(self.folder, self.manifest, stores, (), READ_AHEAD_BYTES, others)
            restore_keyed(self.folder, self.manifest, keyed, names, (), READ_AHEAD_BYTES, kinds)
        return keyed

    def _keyed_store(self, store: RowStore, shard: Shard) -> KeyedStore:
        def check_room(rows: int) -> None:
            if rows > len(shard.rows):
                fault = f"counts fewer ids than the chunks of the table {shard.table!r} have"
                raise CorruptCheckpointError(self.manifest.name, fault)

        all_ids = replace(shard, rows=range(HASHES))
        return KeyedStore([all_ids], store, shard, {shard.table: 0}, check_room)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn a `CorruptCheckpointError` into a message with a remedy."""
        try:
            yield
        except CorruptCheckpointError as damaged:
            name, fault = damaged.args
            if fault == MISSING:  # it was there when the checkpoint was opened
                remedy = "Every node must see the folder, and a live run removes old checkpoints."
            else:
                remedy = _remedy(self.folder, damaged)
            raise UserError(f"{self.folder.path(name)} {fault}. {remedy}") from None


def _remedy(checkpoints: Folder, altered: CorruptCheckpointError | None = None) -> str:
    """Say what can be done about damage. `altered` is a file found to fail its checksum."""
    catalog = Catalog(checkpoints, lambda _: None)
    if altered:
        catalog.discard(altered)
    if not catalog.intact:
        return "No checkpoint is whole. Put that file back, or train again in another run.dir."
    whole = ", ".join(checkpoints.path(folder_name(m.step)) for m in catalog.intact)
    remedy = f"Put that file back, or name a checkpoint that is whole: {whole}."
    if catalog.is_newest_damaged():
        # On a finished run, `train` checks only that each file is there and has its size.
        removal = "remove that file and " if altered else ""
        remedy += (
            f" To repair the run, {removal}run its `train` command again, which resumes from "
            f"step {catalog.intact[-1].step}."
        )
    return remedy
