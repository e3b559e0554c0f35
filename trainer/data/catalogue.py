"""`Catalogue`: all the items that a retrieval model may recommend.

Training draws its negatives from it, evaluation ranks all of it, and every checkpoint holds a copy.
An item is known by its id's key, so items stay apart even where a hashed table gives them one row.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.core.hashing import find_keys
from trainer.data.records.records import Records
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold

# The columns that come before the items' own. Their names are part of the checkpoint's format.
KEY = "shardline.key"
AS_LABEL = "shardline.as_label"
POPULARITY = "shardline.popularity"
_ID_COLUMN = 3


@dataclass(frozen=True)
class Catalogue:
    """A row for each item, in the order of the keys.

    After the three columns above comes the id, and then each column that the item's side reads.
    Those have their names in the config, and the values of the user's files or expressions.
    """

    table: pa.Table

    @classmethod
    def of(cls, keys: np.ndarray, items: pa.Table) -> Self:
        """Return a catalogue of items that were never trained on. `keys` must rise."""
        never = np.zeros(len(keys), np.int64)
        columns = [keys, never, never, *items.columns]
        names = [KEY, AS_LABEL, POPULARITY, *items.column_names]
        return cls(pa.table(columns, names=names).combine_chunks())

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Self:
        return cls(pq.ParquetFile(pa.BufferReader(data)).read().combine_chunks())

    def to_bytes(self) -> bytes:
        """Return it as a Parquet file."""
        file = pa.BufferOutputStream()
        pq.write_table(self.table, file)
        return bytes(file.getvalue())

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def keys(self) -> np.ndarray:
        """[items], int64"""
        return self.table.column(KEY).to_numpy()

    @cached_property
    def as_label(self) -> np.ndarray:
        """[items]: of how many training rows each is the label."""
        return self.table.column(AS_LABEL).to_numpy()

    @cached_property
    def popularity(self) -> np.ndarray:
        """[items]: how often training predicts each, as a label or within a history."""
        return self.table.column(POPULARITY).to_numpy()

    @cached_property
    def ids(self) -> pa.Array:
        """[items]: as the user knows them."""
        return self.table.column(_ID_COLUMN).combine_chunks()

    def with_counts(self, as_label: np.ndarray, popularity: np.ndarray) -> Self:
        table = self.table.set_column(1, AS_LABEL, pa.array(as_label))
        return type(self)(table.set_column(2, POPULARITY, pa.array(popularity)))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each key's item, or `NO_INDEX`."""
        return find_keys(self.keys, keys)

    def records(self, encoder: Encoder, indices: np.ndarray) -> Records:
        """Return samples that have these items and nothing else, by an `item_encoder`."""
        own = self.table.select(range(_ID_COLUMN, self.table.num_columns))
        rows = pa.record_batch([x.combine_chunks() for x in own.take(indices)], own.column_names)
        return Records.of(encoded(encoder, rows, "the catalogue", 0).column(0))


def encoded(encoder: Encoder, items: pa.RecordBatch, path: str, first_row: int) -> pa.RecordBatch:
    """Encode the columns of some items, which begin at a row of a file, as records."""
    stored = {fold(name): name for name in items.column_names}
    names = {name: stored[fold(name)] for name in encoder.names}
    return encoder.encode(items, names, path, first_row)
