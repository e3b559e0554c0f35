"""The reader of JSON Lines: pyarrow's parser, corrected where its inferred types lose data."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from trainer.core.errors import NotDataError, UserError
from trainer.data.sources.options import compression_of
from trainer.data.sources.streamed import StreamedFile
from trainer.data.sources.text.csv_parser import whole_lines
from trainer.data.sources.text.decoding import (
    MAX_LINE_BYTES,
    UTF8,
    numbered_lines,
    text_stream,
    wrong_encoding,
)
from trainer.data.sources.text.parts import SplitError, lines_between
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.data.transforms.parsing.values import fold
from trainer.data.transforms.structs import column_names, field_of, holders

MAX_ROW_BYTES = 10**6  # pyarrow's parser takes no longer
_TOO_LONG = "over 1 MB, the limit in JSON Lines"
_TEXT_OR_NAN = re.compile(rb"""("(?:[^"\\]++|\\.)*+")|NaN""")


@dataclass(frozen=True)
class JsonLinesFile(StreamedFile):
    """A file with an object on each line.

    Types are inferred for each chunk of lines on its own, as the encoder takes any type.
    """

    encoding: str
    omitted: tuple[str, ...] = ()  # columns that its first chunk lacks, and later lines may have

    def read_schema(self) -> pa.Schema:
        """Return the columns of the first chunk, in which one that is all null counts as text."""
        self._check_first_line()
        first = next(self._tables(), pa.table({}))
        return pa.schema((x.name, _as_text(x.type, pa.types.is_null)) for x in first.schema)

    def expecting(self, names: Iterable[str]) -> Self:
        """Return the file with these columns too, which are null on the lines that omit them."""
        taken = set(map(fold, column_names(self.schema())))
        omitted = tuple(name for name in names if fold(name) not in taken)
        stored = pa.schema([*self.stored, *(pa.field(name, pa.string()) for name in omitted)])
        return replace(self, stored=stored, omitted=omitted)

    def lacks(self, name: str) -> bool:
        return name in self.omitted or super().lacks(name)

    def has_plain_lines(self) -> bool:
        return self.encoding == UTF8 and not compression_of(self.path)

    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]:
        return self.unchanged(self._pieces_of_part(encoder) if self.span else self._pieces(encoder))

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        for table in self._tables():
            for name in set(columns) - set(table.column_names):  # a writer may omit nulls
                table = table.append_column(name, self._omitted_column(table, name))
            yield from table.select(columns).combine_chunks().to_batches()

    def _omitted_column(self, table: pa.Table, name: str) -> pa.Array:
        """Return nulls, unless the name is that of a field which these lines have after all."""
        for column in holders(name, table.column_names):
            if pa.types.is_struct(table[column].type):
                return field_of(table[column].combine_chunks(), name, column)
        return pa.nulls(len(table))

    def _pieces_of_part(self, encoder: Encoder) -> Iterator[Piece]:
        """A fault's message would have the wrong row, so it is left to a pass over the file."""
        try:
            encoded = [encode() for encode in self._pieces(encoder)]
        except UserError:
            raise SplitError(self.path) from None
        if not encoded:
            raise SplitError(self.path)
        yield from (samples.slice for samples in encoded)

    def _check_first_line(self) -> None:
        number, line = next(numbered_lines(self.path, self.encoding), (0, "{}"))
        if len(line) >= MAX_LINE_BYTES and line.startswith("{"):
            raise NotDataError(f"{self.path}, line {number}: it is {_TOO_LONG}.")
        if not _is_object(line):
            raise NotDataError(
                f"{self.path} is not JSON Lines, as line {number} is no whole object. Save one "
                "object on each line, as pandas does under `orient='records', lines=True`."
            )

    def _tables(self) -> Iterator[pa.Table]:
        rows = 0
        if self.span:
            text = pa.BufferReader(lines_between(self.path, self.version, self.span)[0])
        else:
            text = text_stream(self.path, self.encoding, self.version)
        with text as stream:
            for chunk in whole_lines(stream, MAX_LINE_BYTES):
                if chunk.size == MAX_LINE_BYTES and chunk[-1] not in b"\r\n":
                    raise UserError(f"{self.path}, after row {rows}: a row is {_TOO_LONG}.")
                try:
                    table = _parsed(chunk)
                    table.validate(full=True)
                except pa.ArrowInvalid as error:
                    raise self._explained(error, chunk, rows) from None
                rows += len(table)
                yield table

    def _explained(self, error: Exception, chunk: pa.Buffer, rows: int) -> UserError:
        """Find the faulty line of a chunk, as pyarrow does not say where the syntax is wrong."""
        if "UTF8" in str(error):
            return wrong_encoding(self.path, self.encoding)
        lines = filter(bytes.strip, chunk.to_pybytes().splitlines())
        for row, line in enumerate(lines, rows + 1):
            if len(line) >= MAX_ROW_BYTES:
                return UserError(f"{self.path}, row {row}: it is {_TOO_LONG}.")
            if not _is_object(line, on_constant=_only_nan):
                shown = line.decode(errors="replace")
                return UserError(f"{self.path}, row {row}: {shown!r:.80} is not a JSON object.")
        return UserError(
            f"{self.path}, where row 0 is its row {rows + 1}: {str(error).strip():.200}"
        )


def _is_object(line: str | bytes, on_constant: Callable[[str], object] | None = None) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line, parse_constant=on_constant), dict)
    return False


def _only_nan(constant: str) -> None:
    if constant != "NaN":
        raise ValueError(constant)


def _parsed(chunk: pa.Buffer) -> pa.Table:
    """Parse whole lines, and again where pyarrow's guess of a type would change the values."""
    text = chunk.to_pybytes()
    if b"NaN" in text:  # Python writes a missing value so, though JSON has no NaN
        chunk = pa.py_buffer(_TEXT_OR_NAN.sub(lambda found: found[1] or b"null", text))
    read = partial(arrow_json.read_json, read_options=arrow_json.ReadOptions(False, chunk.size))
    try:
        table = read(pa.BufferReader(chunk))
    except pa.ArrowInvalid as error:
        mixed = re.search(r"Column\(/([^/]*?)(/.*)?\) changed from", str(error))
        if not mixed:
            raise
        mended = _with_text(text, column=mixed[1])
        if mended == text:
            raise
        return _parsed(pa.py_buffer(mended))
    exact = pa.schema([(name, _exact_type(table[name])) for name in table.column_names])
    if exact == table.schema:
        return table
    return read(pa.BufferReader(chunk), parse_options=arrow_json.ParseOptions(exact))


def _with_text(lines: bytes, column: str) -> bytes:
    """Turn a column of several types into text, as it would be in CSV. A faulty line stays."""

    def mended(line: bytes) -> bytes:
        with suppress(ValueError, AttributeError):
            row = json.loads(line, parse_constant=_only_nan)
            if not isinstance(row.get(column), str | None):
                return json.dumps(row | {column: json.dumps(row[column])}).encode()
        return line

    return b"".join(mended(line.rstrip()) + b"\n" for line in lines.splitlines())


def _exact_type(values: pa.ChunkedArray) -> pa.DataType:
    """Text stays text though it looks like a time, and an unsigned 64-bit id keeps its digits."""
    if pa.types.is_list(values.type):
        return pa.list_(_exact_type(pc.list_flatten(values)))
    if pa.types.is_floating(values.type):
        low, high = pc.min_max(values).as_py().values()
        is_whole = pc.all(pc.equal(pc.floor(values), values)).as_py()
        if is_whole and low >= 0 and 2**63 <= high <= 2**64:
            return pa.uint64()
    return _as_text(values.type, pa.types.is_timestamp)


def _as_text(kind: pa.DataType, is_replaced: Callable[[pa.DataType], bool]) -> pa.DataType:
    """Return `kind` with string in place of the types that `is_replaced`, in lists too."""
    if pa.types.is_list(kind):
        return pa.list_(_as_text(kind.value_type, is_replaced))
    return pa.string() if is_replaced(kind) else kind
