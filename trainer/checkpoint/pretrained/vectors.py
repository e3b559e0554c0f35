"""Reads a table's rows from files of ids and their embeddings, such as an export's Parquet.

They go through the readers of training data, so an id lands on the row that training looks up.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.core.errors import MissingColumnError, UserError
from trainer.core.schema import NONE, FeatureConfig, TableConfig
from trainer.data.discovery import survey
from trainer.data.discovery.listing import Note
from trainer.data.discovery.opening import found_files
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.ids import id_texts
from trainer.data.transforms.parsing.values import fold

EMBEDDING = "embedding"
TRAINED = "trained"  # false where an export lists an id's initial value
NOTED_COLLISIONS = 0.01  # as a share of the ids


class VectorFiles:
    """The `Pretrained` rows in a file, folder or glob with the columns `id` and `embedding`."""

    def __init__(self, location: str, name: str, table: TableConfig, note: Note) -> None:
        self._location = location
        self._name = name
        self._table = table
        self._key = f"tables.{name}.init_from"
        self._encoder, self._files = self._find(note)
        first_rows = survey.heads(self._files, self._encoder.reading([EMBEDDING]))
        widths = survey.vector_widths(first_rows, [EMBEDDING])
        if EMBEDDING not in widths:
            raise UserError(f"{self._key}: the first rows of {location} have no vectors.")
        if widths[EMBEDDING] != table.dim:
            raise UserError(
                f"{self._key}: the vectors in {location} have {widths[EMBEDDING]} numbers. Set "
                f"tables.{name}.dim to that."
            )

    def count(self) -> int | None:
        """Return the number of vectors, unless the files would have to be read for that."""
        counts = [file.rows for file in self._files if isinstance(file, ParquetSource)]
        return sum(counts) if len(counts) == len(self._files) else None

    def summary(self) -> str:
        count = self.count()
        if count is None:
            return f"the vectors in {self._location}"
        text = f"the {count:,} vectors in {self._location}"
        if not self._table.rows:
            return text
        load = count / self._table.rows
        overwritten = 1 + math.expm1(-load) / load  # if the ids fall on the rows at random
        if self._table.ids == "hash" and overwritten >= NOTED_COLLISIONS:
            text += (
                f". About {overwritten:.0%} of the ids share a row with a later one, and get its "
                f"vector; raise tables.{self._name}.rows for fewer"
            )
        return text

    def blocks(self, rows: range) -> Iterator[tuple[Tensor, Tensor]]:
        for ids, vectors, _ in self._blocks(with_ids=False):
            yield ids, vectors

    def keyed_blocks(self) -> Iterator[tuple[Tensor, Tensor, pa.LargeStringArray]]:
        """Yield distinct keys [n], their vectors [n, dim], and their texts, or "" for integers."""
        for keys, vectors, ids in self._blocks(with_ids=True):
            yield keys, vectors, id_texts(ids, keys.numpy()).fill_null("")

    def _blocks(self, with_ids: bool) -> Iterator[tuple[Tensor, Tensor, pa.Array | None]]:
        """Under `with_ids`, also yield each row's id as text."""
        found = 0
        for file in self._files:
            kept = {"id": pa.large_string()} if with_ids else {}
            has_flags = TRAINED in map(fold, file.schema().names)
            encoder = self._encoder.keeping(kept | ({TRAINED: pa.bool_()} if has_flags else {}))
            for samples in filter(len, file.read(encoder, threaded=True)):
                bags = samples["bags0"]
                vectors = samples["dense0"].flatten().to_numpy().reshape(len(samples), -1)
                lengths = np.diff(bags.offsets)
                if lengths.max() > 1:
                    raise UserError(f"{self._key}: {file.path} has several ids in one row.")
                is_wanted = (lengths == 1) & ~np.isnan(vectors).all(axis=1)
                if has_flags:
                    is_wanted &= np.asarray(samples.columns[-1].fill_null(True))
                backwards = np.flatnonzero(is_wanted)[::-1]  # `unique` finds a row's first sample
                ids, lasts = np.unique(bags.take(backwards).flatten(), return_index=True)
                chosen = backwards[lasts]
                texts = samples["kept0"].take(chosen) if with_ids else None
                found += len(ids)
                yield torch.from_numpy(ids).long(), torch.from_numpy(vectors[chosen]), texts
        if not found:
            raise UserError(
                f"{self._key}: no row of {self._location} has an id and a trained vector."
            )

    def _find(self, note: Note) -> tuple[Encoder, list[UserFile]]:
        """List the files. An export without ids has `row`, which is the id in a direct table."""
        feature = FeatureConfig(table=self._name, separator=NONE)
        for column in ["id", "row"] if self._table.ids == "direct" else ["id"]:
            encoder = Encoder(
                labels=(),
                dense=(EMBEDDING,),
                features=((column, feature, self._table),),
                vectors=((EMBEDDING, self._table.dim),),
            )
            with suppress(MissingColumnError):
                files = found_files([self._location], ReadOptions(), encoder, self._key, note)
                return encoder, files
        raise UserError(
            f"{self._key}: the files at {self._location} need the columns 'id' and 'embedding'. A "
            "hashed table's export has ids only under --ids."
        )
