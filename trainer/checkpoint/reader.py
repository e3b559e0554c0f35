"""Reads a trained model from a checkpoint, for scoring and export. Training uses `restore`."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from trainer.checkpoint.catalog import Catalog, find_catalog
from trainer.checkpoint.manifest import MISSING, CorruptCheckpointError, Manifest, folder_name
from trainer.checkpoint.tensor_file import read_ahead, read_file
from trainer.config import Config
from trainer.core.errors import UserError, suggest
from trainer.io.folder import Folder, failure
from trainer.models.build import build_model, check_weights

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
        return cls(catalog.folder, manifest, Config.model_validate(manifest.config))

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
            tensors = read_file(self.folder, self.manifest.dense)
        check_weights(model, tensors, f"{self}: {self.config.model.name}")
        for name, weights in model.state_dict().items():
            weights.copy_(tensors[f"model/{name}"])
        return model.eval().requires_grad_(False)

    def stored_rows(self, table: str) -> int:
        """Return an upper bound on the table's trained rows, as deltas may repeat some."""
        chunks = (chunk for layer in self.manifest.layers for chunk in layer)
        # Column shards repeat a row, so only the first one counts.
        rows = sum(c.rows for c in chunks if c.table == table and c.columns[0] == 0)
        return min(rows, self.manifest.tables[table].rows)

    def rows(self, tables: Container[str]) -> Iterator[tuple[str, Tensor, range, Tensor]]:
        """Yield (table, ids, columns, weights) for each chunk of these tables.

        `weights` is [len(ids), len(columns)]. If a row comes more than once, its last value counts.
        """
        chunks = [c for layer in self.manifest.layers for c in layer if c.table in tables]
        files = read_ahead(self.folder, chunks, READ_AHEAD_BYTES)
        with self._explained():
            for chunk, tensors in zip(chunks, files, strict=True):
                yield chunk.table, tensors["ids"], range(*chunk.columns), tensors["weights"]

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
    if not catalog.whole:
        return "No checkpoint is whole. Put that file back, or train again in another run.dir."
    whole = ", ".join(checkpoints.path(folder_name(m.step)) for m in catalog.whole)
    remedy = f"Put that file back, or name a checkpoint that is whole: {whole}."
    if catalog.is_newest_damaged():
        # On a finished run, `train` checks only that each file is there and has its size.
        removal = "remove that file and " if altered else ""
        remedy += (
            f" To repair the run, {removal}run its `train` command again, which resumes from "
            f"step {catalog.whole[-1].step}."
        )
    return remedy
