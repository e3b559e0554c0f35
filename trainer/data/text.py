"""CSV and Criteo text as samples."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import BLOCK_BYTES, Parser
from trainer.data.decimals import with_decimal_point, with_whole_ids
from trainer.data.encoder import Encoder, Piece
from trainer.data.files import locate, reading
from trainer.data.misshapen import OPEN_QUOTE, Misshapen
from trainer.data.partitions import with_folder_columns
from trainer.data.values import blaming, fold, may_hold, refuse
from trainer.errors import UserError

CRITEO_COLUMNS = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
DELIMITERS = ",;\t|"
TELLING_LINES = 20


@dataclass(frozen=True)
class TextFile:
    path: str
    header: list[str]
    delimiter: str
    skip_lines: int  # up to and with the header; none in Criteo's format
    bytes: int  # as stored

    def read(self, encoder: Encoder) -> Iterator[pa.RecordBatch]:
        """Yield the file's samples from its first row on."""
        return (encode() for encode in self.pieces(encoder))

    def schema(self) -> pa.Schema:
        own = pa.schema([(name, pa.string()) for name in self.header])
        return with_folder_columns(own, self.path)

    def pieces(
        self, encoder: Encoder, threaded: bool = False, misshapen: Misshapen | None = None
    ) -> Iterator[Piece]:
        names = encoder.locate(self.schema().names, self.path)
        misshapen = misshapen or Misshapen(encoder.skips_bad_rows)
        parser = Parser(self.header, self.delimiter, self.skip_lines, [*names.values()])
        has_header, row = self.skip_lines > 0, 0
        with reading(self.path), _open(self.path) as stream:
            try:
                raws = (parser.threaded_rows if threaded else parser.rows)(stream, misshapen)
                for raw in _to_the_last_value(raws) if has_header and not encoder.labels else raws:
                    yield partial(self._encode, raw, encoder, names, row)
                    row += len(raw)
            except pa.ArrowInvalid as error:
                if not misshapen.refused:
                    raise UserError(self._explain(error, row)) from None
        if not misshapen.refused:
            misshapen.check(row)
        if misshapen.refused:
            raise UserError(misshapen.explain(self.path, _lines(self.path), has_header))

    def _check_quotes(self, raw: pa.RecordBatch, first_row: int, labelled: bool) -> None:
        for name, cells in zip(self.header, raw.columns, strict=True):
            with blaming(self.path, first_row, name):
                if may_hold(cells, b"\n"):
                    rows = self._holds_rows(cells, labelled)
                    refuse(rows, cells, f"seems to hold whole rows. {OPEN_QUOTE}")
                if cells.type == pa.string() and may_hold(cells, b'"'):
                    spaced = pc.match_substring_regex(cells, '^ +".*"$')
                    refuse(spaced, cells, "has a space before its quote. Remove the space.")

    def _holds_rows(self, cells: pa.Array, labelled: bool) -> pa.Array:
        """A stray quote swallows the rows after it. Real text of several lines holds no labels.

        Nor does it have a row's fields to each line, which is all there is to go by without them.
        """
        fields, per_row = pc.count_substring(cells, self.delimiter), len(self.header) - 1
        if labelled:
            edge = f"[{re.escape(self.delimiter)}\r\n]"
            label = f"(?i){edge} *([01](\\.0+)?|true|false) *({edge}|$)"
            telling = pc.match_substring_regex(cells, label)
        else:
            lines = pc.count_substring_regex(cells, "\n[^\r\n]")
            telling = pc.equal(fields, pc.multiply(lines, per_row))
        wide = pc.greater_equal(fields, per_row)
        return reduce(pc.and_, (pc.match_substring(cells, "\n"), wide, telling))

    def _encode(
        self, raw: pa.RecordBatch, encoder: Encoder, names: dict[str, str], first_row: int
    ) -> pa.RecordBatch:
        if self.skip_lines:
            self._check_quotes(raw, first_row, labelled=bool(encoder.labels))
        # Empty rows go last, to keep rows' numbers. Without labels they stay, to be scored.
        empty = _is_empty(raw)
        for name in {names[required] for required in encoder.required} & {*self.header}:
            raw = raw.set_column(self.header.index(name), name, pc.if_else(empty, "0", raw[name]))
        readers = {names[name]: with_whole_ids for name in encoder.single_ids}
        readers |= {names[name]: with_decimal_point for name in encoder.numbers}
        for name in filter(readers.__contains__, self.header):
            with blaming(self.path, first_row, name):
                cells = readers[name](raw[name], self.delimiter, encoder.decimal)
            raw = raw.set_column(self.header.index(name), name, cells)
        samples = encoder.encode(raw, names, self.path, first_row)
        return samples.filter(pc.invert(empty)) if encoder.labels and empty.true_count else samples

    def _explain(self, error: Exception, rows: int) -> str:
        if "UTF8" in str(error):
            return f"{self.path} is not UTF-8. Save it as UTF-8."
        if "straddl" in str(error):
            return f"{self.path}, after row {rows}: a row is over 4 MiB, the limit. {OPEN_QUOTE}"
        return f"{self.path} cannot be read: {error}"


def inspect(path: str, declared: str | None, encoder: Encoder) -> TextFile | None:
    """Read a file's header and check its columns. Return None if it has no rows."""
    lines = list(islice(_lines(path), TELLING_LINES))
    if not lines:
        return None
    number, first = lines[0]
    if len(first) >= BLOCK_BYTES:
        raise UserError(f"{path}, line {number}: it is over 4 MiB, the limit. Is it a table?")
    if "\0" in first:
        raise UserError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or end its name in .gz if it is gzipped."
        )

    with reading(path):
        system, inner = locate(path)
        size = system.get_file_info(inner).size

    # The delimiter is the one that makes the label a column or, with no label, an input.
    headers = {delimiter: _fields(first, delimiter) for delimiter in DELIMITERS}
    wanted = set(map(fold, encoder.labels[:1] or encoder.names))
    fitting = [d for d, header in headers.items() if wanted & set(map(fold, header))]
    if not fitting and (declared == "criteo" or (not declared and _is_criteo(first))):
        unlabelled = _is_unlabelled([line.split("\t") for _, line in lines])
        file = TextFile(path, CRITEO_COLUMNS[unlabelled:], "\t", 0, size)
        encoder.locate(file.schema().names, f"{path}, with 39 columns," if unlabelled else path)
        return file
    delimiter = max(fitting or DELIMITERS, key=first.count)
    file = TextFile(path, headers[delimiter], delimiter, number, size)
    encoder.locate(file.schema().names, f"The header of {path} (line {number})")
    return file if len(lines) > 1 else None


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield those that are not blank, each with its number."""
    with reading(path), _open(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace")
        numbered = enumerate(iter(partial(text.readline, BLOCK_BYTES), ""), 1)
        yield from ((number, line) for number, line in numbered if line.strip())


def _is_criteo(line: str) -> bool:
    return line.count("\t") >= len(CRITEO_COLUMNS) - 2 and not line[0].isalpha()


def _is_unlabelled(rows: list[list[str]]) -> bool:
    """With its label but without another column, a file would have every column shifted."""
    if len(rows[0]) != len(CRITEO_COLUMNS) - 1:
        return False
    has_first_id = any(re.fullmatch(r"[0-9a-f]{8}", "".join(row[13:14])) for row in rows)
    return has_first_id or not all(row[0] in ("0", "1") for row in rows)


def _is_empty(raw: pa.RecordBatch) -> pa.Array:
    """Spreadsheets save empty rows as bare delimiters."""
    empty = pa.repeat(True, len(raw))
    for column in raw.columns:
        if not (empty := pc.and_(empty, pc.equal(pc.binary_length(column), 0))).true_count:
            break
    return empty


def _to_the_last_value(raws: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Leave out the empty rows at the end."""
    held: list[pa.RecordBatch] = []
    for raw in raws:
        if filled := pc.indices_nonzero(pc.invert(_is_empty(raw))):
            yield from (*held, raw.slice(0, end := filled[-1].as_py() + 1))
            held, raw = [], raw.slice(end)
        held += [raw] * bool(raw)


def _fields(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a field of over 128 KiB, so not a header under this delimiter
        return [line]


def _open(path: str) -> pa.NativeFile:
    system, inner = locate(path)
    return system.open_input_stream(inner, "gzip" if path.lower().endswith(".gz") else None)
