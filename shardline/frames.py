"""A table in the caller's memory, as a scorer's input."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from trainer.core.errors import UserError
from trainer.data.discovery.survey import Head
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.loader.prefetch import samples_of
from trainer.data.sources.parquet import PIECE_ROWS
from trainer.data.transforms.encoder import ColumnReader, Encoder, Piece
from trainer.data.transforms.labels import signed_labels
from trainer.data.transforms.structs import holders


def is_pandas(data: Any) -> bool:
    """Tell a pandas DataFrame without importing pandas, which need not be installed."""
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


@dataclass(frozen=True)
class Frame:
    """The caller's data as an Arrow table, which is read as a file would be.

    It has only the columns that are needed, as the others may hold what Arrow cannot.
    """

    table: pa.Table
    path = "The data"  # in messages

    @classmethod
    def of(cls, data: Any, encoder: Encoder, optional: Iterable[str]) -> Self:
        """Convert the encoder's columns of `data`. A single value is repeated for every row.

        The `optional` columns that it lacks are null.
        """
        data = _tabular(data)
        if isinstance(data, pa.Table):
            named = list(zip(data.column_names, data.columns, strict=True))
        else:
            named = [(str(name), column) for name, column in data.items()]
        optional = list(optional)
        given = [name for name, _ in named]
        named += [(name, None) for name in optional if not holders(name, given)]
        header = [name for name, _ in named]
        indices = map(header.index, encoder.locate(header, cls.path).values())
        columns = dict(named[index] for index in indices)
        lists = {name: _as_arrow(name, x) for name, x in columns.items() if not _is_scalar(x)}
        lengths = {name: len(column) for name, column in lists.items()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
            raise UserError(
                f"{cls.path} has columns of different lengths: {listed}. Give each a value for "
                "every row, or one that is no list for all of them."
            )
        rows = max(lengths.values(), default=1)
        arrays = {
            name: lists[name] if name in lists else _repeated(name, value, rows)
            for name, value in columns.items()
        }
        table = pa.table(arrays)
        encoder.check_columns(table.schema, cls.path, optional)
        return cls(table)

    def schema(self) -> pa.Schema:
        return self.table.schema

    def head(self, reader: ColumnReader) -> Head:
        """Return the first rows of the reader's columns, for the checks of their separators."""
        first = next(filter(len, self.read(reader)), None) if reader.shown else None
        if first is None:
            return Head(self.path, {name: pa.array([], pa.string()) for name, _ in reader.shown})
        return Head.of(self.path, first)

    def samples(self, encoder: Encoder) -> Iterator[pa.RecordBatch]:
        """Return the rows as records, which threads encode ahead if there are many."""
        return samples_of(self._pieces(encoder.packing()), threaded=len(self.table) > PIECE_ROWS)

    def read(self, reader: ColumnReader) -> Iterator[pa.RecordBatch]:
        return (read() for read in self._pieces(reader))

    def _pieces(self, encoder: Encoder) -> Iterator[Piece]:
        names = encoder.locate(self.table.column_names, self.path)
        if binary := encoder.labels_of("binary"):
            encoder = encoder.signed(signed_labels(self.read(encoder.reading(binary)), binary))
        for n, raw in enumerate(rebatch(self.table.to_batches(), PIECE_ROWS)):
            yield partial(encoder.encode, raw, names, self.path, n * PIECE_ROWS)


class ItemFrame(Frame):
    """The caller's table of the items to recommend from."""

    path = "The table of items"


def whole_table(data: Any, encoder: Encoder, optional: Iterable[str]) -> pa.Table:
    """Convert all columns but those that Arrow cannot hold, of which the encoder must need none.

    Training also looks at others than the encoder's, to tell whether rows are in order of time.
    """
    data = _tabular(data)
    if isinstance(data, pa.Table):
        return data
    needed = Frame.of(data, encoder, optional).table
    for name, column in data.items():
        if str(name) not in needed.column_names and not _is_scalar(column):
            with suppress(UserError, pa.ArrowException):
                needed = needed.append_column(str(name), _as_arrow(str(name), column))
    return needed


def _tabular(data: Any) -> Any:
    """Return a pandas DataFrame or a dict as it is, and anything else as an Arrow table."""
    try:
        return data if is_pandas(data) or isinstance(data, dict) else pa.table(data)
    except (TypeError, ValueError):
        raise TypeError(
            f"Give an Arrow table, a DataFrame or a dict of columns, not {type(data).__name__}."
        ) from None


def _is_scalar(value: Any) -> bool:
    """Return whether this is one value. Text and an array with no dimensions count as one."""
    is_single = isinstance(value, str | bytes | pa.Scalar) or getattr(value, "ndim", None) == 0
    return is_single or not isinstance(value, Iterable)


def _repeated(name: str, value: Any, rows: int) -> pa.Array:
    if isinstance(value, pa.Scalar):
        return pa.repeat(value, rows)
    # Going through numpy keeps the value's dtype, on which the digits of a float id depend.
    single = np.asarray(value)[None] if hasattr(value, "ndim") else [value]
    return pa.repeat(_as_arrow(name, single)[0], rows)


def _as_arrow(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, Mapping | set | frozenset):
        raise UserError(
            f"{Frame.path}, column {name!r}: a {type(column).__name__} is no column. Give a list "
            "with a value for each row."
        )
    if isinstance(column, np.ndarray) and column.ndim == 2:  # a vector or a bag for each row
        return pa.FixedSizeListArray.from_arrays(_as_arrow(name, column.ravel()), column.shape[1])
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise UserError(
            f"{Frame.path}, column {name!r}: its values are not of one type that Arrow has. "
            f"Convert them, to text if they are ids. {error!s:.200}"
        ) from None
