"""A table in the caller's memory, as a scorer's input."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from trainer.core.errors import UserError
from trainer.core.section import listed
from trainer.data.discovery.survey import FileHead
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.loader.prefetch import samples_of
from trainer.data.sources.parquet import PIECE_ROWS
from trainer.data.transforms.encoder import ColumnReader, Encoder, Piece
from trainer.data.transforms.parsing.labels import signed_labels
from trainer.data.transforms.structs import field_of, holders, is_field
from trainer.inference.inputs.separators import Separators

_TEXT_LISTS = pa.list_(pa.string())
_ARROW = (pa.Array, pa.ChunkedArray)
_SEQUENCES = (list, np.ndarray)
_SINGLE = (int, float, str, bytes, pa.Scalar)


def is_pandas(data: Any) -> bool:
    """Tell a pandas DataFrame without importing pandas, which need not be installed."""
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


class GivenColumns(NamedTuple):
    """The caller's columns as Arrow arrays. Those that are `shared` have one value for all rows.

    Only the needed ones are converted, as the others may hold what Arrow cannot.
    """

    arrays: dict[str, pa.Array | pa.ChunkedArray]
    shared: tuple[str, ...]
    rows: int

    @classmethod
    def of(cls, data: Any, encoder: Encoder, optional: Collection[str], path: str) -> Self:
        """Convert the encoder's columns of `data`. The `optional` ones that it lacks are null.

        A single value stands for every row, and so does a list whose only entry is a list.
        """
        data = _tabular(data)
        if isinstance(data, pa.Table):
            named = list(zip(data.column_names, data.columns, strict=True))
        else:
            named = [(str(name), column) for name, column in data.items()]
        given = [name for name, _ in named]
        named += [(name, None) for name in optional if not holders(name, given)]
        located = encoder.locate([name for name, _ in named], path)
        by_name = dict(named)
        arrays = {}
        shared = []
        lengths = {}
        for name in dict.fromkeys(located.values()):
            column = by_name[name]
            is_scalar = _is_scalar(column)
            array = arrays[name] = _single(name, column) if is_scalar else _as_arrow(name, column)
            if is_scalar or (len(array) == 1 and hasattr(array.type, "value_field")):
                shared.append(name)
            else:
                lengths[name] = len(array)
        if len(set(lengths.values())) > 1:
            each = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
            raise UserError(
                f"{path} has columns of different lengths: {each}. Give each a value for "
                "every row, or one that is no list for all of them. A list for all of them, such "
                "as a user's history, goes into another list: [[5, 9]]."
            )
        if "." in "".join(located):  # a header does not show a struct's fields
            schema = pa.schema([(name, array.type) for name, array in arrays.items()])
            encoder.check_columns(schema, path, optional)
        return cls(arrays, tuple(shared), max(lengths.values(), default=1))

    def repeated(self, name: str) -> pa.Array | pa.ChunkedArray:
        """Return a column with a value for each row."""
        array = self.arrays[name]
        return array if len(array) == self.rows else array.take(np.zeros(self.rows, np.int64))

    def table(self, names: Iterable[str]) -> pa.Table:
        """Return some of the columns, with a value for each row."""
        return pa.table({name: self.repeated(name) for name in names})


@dataclass(frozen=True)
class Frame:
    """The caller's data as an Arrow table, which is read as a file would be."""

    table: pa.Table
    path = "The data"  # in messages

    @classmethod
    def of(cls, data: Any, encoder: Encoder, optional: Iterable[str]) -> Self:
        """Return the `GivenColumns` of `data`, with the shared ones repeated for every row."""
        given = GivenColumns.of(data, encoder, list(optional), cls.path)
        return cls(given.table(given.arrays))

    def schema(self) -> pa.Schema:
        return self.table.schema

    def head(self, reader: ColumnReader) -> FileHead:
        """Return the first rows of the reader's columns, for the checks of their separators."""
        first = next(filter(len, self.read(reader)), None) if reader.shown else None
        if first is None:
            return FileHead(
                self.path, {name: pa.array([], pa.string()) for name, _ in reader.shown}
            )
        return FileHead.of(self.path, first)

    def splitting(self, encoder: Encoder, separators: Separators) -> Encoder:
        """Return the encoder that splits this frame's lists, or refuse a wrong separator."""
        head = self.head(separators.reader(encoder))
        encoder = separators.applied(encoder, [head])
        separators.check(encoder, head, "Give lists or, in Python, `separator` as {}.")
        return encoder

    def samples(self, encoder: Encoder) -> Iterator[pa.RecordBatch]:
        """Return the rows as records, which threads encode ahead if there are many."""
        return samples_of(self._pieces(encoder.packing()), threaded=len(self.table) > PIECE_ROWS)

    def read(self, reader: Encoder) -> Iterator[pa.RecordBatch]:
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


def column_list(columns: str | Iterable[str] | None) -> list[str]:
    """Return an argument that names one column, several or none as a list."""
    return [] if columns is None else list(map(str, listed(columns)))


def results_for(data: Any, kept: list[str], results: Callable[[list[str]], pa.Table]) -> Any:
    """Return the `results` with some `kept` columns: as pandas with its index, if the data is."""
    if not is_pandas(data):
        return results(kept)
    # The kept columns come straight from the data, whose types Arrow may not have.
    header = list(map(str, data.columns))
    located = Encoder.of_kept(kept).locate(header, Frame.path)
    result = results([]).to_pandas().set_axis(data.index)
    for index, (name, name_in_data) in enumerate(located.items()):
        column = data.iloc[:, header.index(name_in_data)]
        if is_field(name, name_in_data):
            structs = Frame.of(data, Encoder.of_kept([name]), ()).table[0].combine_chunks()
            column = field_of(structs, name, name_in_data).to_pandas().array
        result.insert(index, name, column)
    return result


def _tabular(data: Any) -> Any:
    """Return a pandas DataFrame or a dict as it is, and anything else as an Arrow table."""
    try:
        return data if isinstance(data, dict | pa.Table) or is_pandas(data) else pa.table(data)
    except (TypeError, ValueError):
        raise TypeError(
            f"Give an Arrow table, a DataFrame or a dict of columns, not {type(data).__name__}."
        ) from None


def _is_scalar(value: Any) -> bool:
    """Return whether this is one value. Text and an array with no dimensions count as one."""
    if type(value) is list:
        return False
    if (dimensions := getattr(value, "ndim", None)) is not None:
        return bool(dimensions == 0)
    return isinstance(value, _SINGLE) or not isinstance(value, Iterable)


def _single(name: str, value: Any) -> pa.Array:
    """Return one value as an array of one."""
    if isinstance(value, pa.Scalar):
        return pa.repeat(value, 1)
    # Going through numpy keeps the value's dtype, on which the digits of a float id depend.
    return _as_arrow(name, np.asarray(value)[None] if hasattr(value, "ndim") else [value])


def _as_arrow(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, _ARROW):
        return column.chunk(0) if getattr(column, "num_chunks", 0) == 1 else column
    if not isinstance(column, _SEQUENCES) and isinstance(column, Mapping | set | frozenset):
        raise UserError(
            f"{Frame.path}, column {name!r}: a {type(column).__name__} is no column. Give a list "
            "with a value for each row."
        )
    if isinstance(column, np.ndarray) and column.ndim == 2:  # a vector or a bag for each row
        if not column.shape[1]:  # Arrow has no lists of the fixed size 0
            return pa.array([[]] * len(column), pa.list_(pa.null()))
        return pa.FixedSizeListArray.from_arrays(_as_arrow(name, column.ravel()), column.shape[1])
    if type(column) is list and _are_lists_of_texts(column):
        with suppress(pa.ArrowException, ValueError):  # Arrow takes longer to infer than to convert
            return pa.array(column, _TEXT_LISTS, from_pandas=True)
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise UserError(
            f"{Frame.path}, column {name!r}: its values are not of one type that Arrow has. "
            f"Convert them, to text if they are ids. {error!s:.200}"
        ) from None


def _are_lists_of_texts(column: list[Any]) -> bool:
    """Return whether all rows are lists, of which the first begins with a text."""
    first = column[0] if column else None
    is_texts = type(first) is list and bool(first) and type(first[0]) is str
    return is_texts and set(map(type, column)) == {list}
