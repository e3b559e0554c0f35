"""The reader of delimited text: CSV, TSV and Criteo's format.

`csv_dialect` finds a file's layout, `csv_parser` splits it into cells, and `csv_checks` handles
rows with the wrong number of fields. This module checks the cells and hands them to the encoder.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError
from trainer.data.discovery.listing import Listed
from trainer.data.sources.options import ReadOptions, compression_of
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.csv_checks import OPEN_QUOTE, BadRowHandler
from trainer.data.sources.text.csv_decimals import cell_readers
from trainer.data.sources.text.csv_dialect import CRITEO_COLUMNS, Dialect, find_dialect, open_quote
from trainer.data.sources.text.csv_parser import CsvParser
from trainer.data.sources.text.csv_parts import rows_between
from trainer.data.sources.text.decoding import UTF8, numbered_lines, text_stream, wrong_encoding
from trainer.data.sources.text.parts import SplitError
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.data.transforms.parsing.labels import BINARY, LABEL_PATTERN, PLAIN_LABEL_PATTERN
from trainer.data.transforms.parsing.values import locating_errors, may_hold, refuse


@dataclass(frozen=True)
class TextFile(UserFile):
    """Delimited text, or one of its `parts`, which can only be read from its start."""

    dialect: Dialect
    decimal: str | None = None
    skips_bad_rows: bool = False

    def has_plain_lines(self) -> bool:
        return self.dialect.encoding == UTF8 and not compression_of(self.path)

    def stored_schema(self) -> pa.Schema:
        return pa.schema([(name, pa.string()) for name in self.dialect.columns])

    def pieces(
        self, encoder: Encoder, threaded: bool = False, bad_rows: BadRowHandler | None = None
    ) -> Iterator[Piece]:
        """Yield the rows in pieces. Pass `bad_rows` to learn how many rows were skipped."""
        bad_rows = bad_rows or BadRowHandler(self.skips_bad_rows)
        if self.span:
            return self.unchanged(self._pieces_of_part(self.span, encoder, bad_rows))
        return self.unchanged(self._pieces(encoder, threaded, bad_rows))

    def _pieces_of_part(
        self, span: range, encoder: Encoder, bad_rows: BadRowHandler
    ) -> Iterator[Piece]:
        names = encoder.locate(self.schema().names, self.path)
        parser = CsvParser(self.dialect, list(names.values()))
        raw_batches = rows_between(self.path, self.version, span, parser, bad_rows)
        if span.stop == self.bytes and not (self.dialect.is_criteo or encoder.labels):
            raw_batches = _without_trailing_empty_rows(raw_batches)

        def encode(raw: pa.RecordBatch) -> pa.RecordBatch:
            try:
                return self.encode(raw, encoder, names, 0)
            except UserError:  # its message has the wrong row
                raise SplitError(self.path) from None

        rows = 0
        for raw in raw_batches:
            rows += len(raw)
            yield partial(encode, raw)
        bad_rows.check(rows)
        # With no row here, the empty ones at the file's end may begin in an earlier part.
        if bad_rows.refused or not rows:
            raise SplitError(self.path)

    def _pieces(self, encoder: Encoder, threaded: bool, bad_rows: BadRowHandler) -> Iterator[Piece]:
        dialect = self.dialect
        row = 0
        names = encoder.locate(self.schema().names, self.path)
        parser = CsvParser(dialect, list(names.values()))
        with text_stream(self.path, dialect.encoding, self.version) as stream:
            try:
                parse = parser.threaded_rows if threaded else parser.rows
                raw_batches = parse(stream, bad_rows)
                if not (dialect.is_criteo or encoder.labels):
                    raw_batches = _without_trailing_empty_rows(raw_batches)
                for raw in raw_batches:
                    yield partial(self.encode, raw, encoder, names, row)
                    row += len(raw)
            except pa.ArrowInvalid as error:
                if not bad_rows.refused:
                    raise self._explained(error, row) from None
        if not bad_rows.refused:
            bad_rows.check(row)
        if bad_rows.refused:
            message = bad_rows.explain(self.path, self._lines(), dialect)
            raise self._with_quote_hint(message, bad_rows.last_line)

    def encode(
        self,
        raw: pa.RecordBatch,
        encoder: Encoder,
        names: dict[str, str],
        first_row: int,
        wanted: pa.BooleanArray | None = None,
    ) -> pa.RecordBatch:
        header = self.dialect.columns
        if self.dialect.quoted:
            # Only a label that every row writes as yes or no can be recognized in another cell.
            stored = (x for x in encoder.labels if not encoder.derivation.derived(x))
            labelled = BINARY in map(encoder.format_of, stored)
            try:
                self._check_quotes(raw, first_row, labelled)
            except UserError as error:
                raise self._with_quote_hint(str(error)) from None
        if encoder.labels:  # without labels, empty rows stay, to be scored
            wanted = pc.invert(_is_empty(raw))
        readers = {names[name]: reader for name, reader in cell_readers(encoder)}
        for name in filter(readers.__contains__, header):
            with locating_errors(self.path, first_row, name):
                cells = raw[name]
                read = readers[name](cells, self.dialect.delimiter, self.decimal)
            if read is not cells:
                raw = raw.set_column(header.index(name), name, read)
        return super().encode(raw, encoder, names, first_row, wanted)

    def _check_quotes(self, raw: pa.RecordBatch, first_row: int, labelled: bool) -> None:
        for name, cells in zip(self.dialect.columns, raw.columns, strict=True):
            with locating_errors(self.path, first_row, name):
                if may_hold(cells, b"\n"):
                    rows = self._holds_rows(cells, labelled)
                    refuse(rows, cells, f"seems to hold whole rows. {OPEN_QUOTE}")
                if cells.type == pa.string() and may_hold(cells, b'"'):
                    spaced = pc.match_substring_regex(cells, '^ +".*"$')
                    refuse(spaced, cells, "has a space before its quote. Remove the space.")

    def _holds_rows(self, cells: pa.Array, labelled: bool) -> pa.Array:
        """Return a mask of the cells in which a stray quote seems to have swallowed whole rows.

        Unlike real text of several lines, such a cell contains labels. If it is not `labelled`, the
        only evidence is that each of its lines has as many fields as a row.
        """
        delimiter = self.dialect.delimiter
        per_row = len(self.dialect.columns) - 1
        delimiters = pc.count_substring(cells, delimiter)
        lines = pc.count_substring_regex(cells, "\n[^\r\n]")
        looks_like_rows = pc.equal(delimiters, pc.multiply(lines, per_row))
        if labelled:
            # Prose has words such as "no" too, so these count only among whole rows.
            edge = f"[{re.escape(delimiter)}\r\n]"

            def has_field(pattern: str) -> pa.Array:
                return pc.match_substring_regex(cells, f"(?i){edge} *({pattern}) *({edge}|$)")

            has_plain_label = has_field(PLAIN_LABEL_PATTERN)
            has_any_label = has_field(LABEL_PATTERN)
            looks_like_rows = pc.or_(has_plain_label, pc.and_(has_any_label, looks_like_rows))
        wide = pc.greater_equal(delimiters, per_row)
        return reduce(pc.and_, (pc.match_substring(cells, "\n"), wide, looks_like_rows))

    def _explained(self, error: Exception, rows: int) -> UserError:
        if "UTF8" in str(error):
            return wrong_encoding(self.path, self.dialect.encoding)
        if "straddl" in str(error):
            problem = f"a row is over 4 MiB, the limit. {OPEN_QUOTE}"
            return self._with_quote_hint(f"{self.path}, after row {rows}: {problem}")
        return UserError(f"{self.path} cannot be read: {error}")

    def _with_quote_hint(self, message: str, last_line: int | None = None) -> UserError:
        """Return an error with `message` and, if a line leaves a quote open, that line's number.

        The parser fails where the quoted text ends, which may be far from the stray quote.
        """
        if not self.dialect.quoted:
            return UserError(message)
        line = open_quote(islice(self._lines(), last_line), self.dialect)
        if line:
            message += (
                f" Line {line} is the first to leave a quote open. If the file has no quoting, set "
                "data.quoting, or --quoting, to none."
            )
        return UserError(message)

    def _lines(self) -> Iterator[tuple[int, str]]:
        return numbered_lines(self.path, self.dialect.encoding)


def inspect(listed: Listed, options: ReadOptions, encoder: Encoder) -> TextFile | None:
    """Read a file's header and check its columns. Return None if it has no rows."""
    path = listed.path
    dialect = find_dialect(path, options, encoder)
    if not dialect:
        return None
    constants = listed.constants(dialect.columns)
    file = TextFile(path, dialect, options.decimal, options.skips_bad_rows, constants=constants)
    subject = f"{path}, under {dialect.named_by},"
    if dialect.has_header:
        subject = f"The header of {path} (line {dialect.skip_lines})"
    elif dialect.is_criteo:
        subject = path if dialect.columns == CRITEO_COLUMNS else f"{path}, with 39 columns,"
    encoder.check_columns(file.schema(), subject)
    has_rows = any(at > dialect.skip_lines for at, _ in numbered_lines(path, dialect.encoding))
    return file if has_rows else None


def _is_empty(raw: pa.RecordBatch) -> pa.Array:
    """Return a mask of the rows whose cells are all empty, as spreadsheets save blank rows."""
    empty = pa.repeat(True, len(raw))
    for column in raw.columns:
        empty = pc.and_(empty, pc.equal(pc.binary_length(column), 0))
        if not empty.true_count:
            break
    return empty


def _without_trailing_empty_rows(raw_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Hold back empty rows until a row with a value follows them."""
    pending: list[pa.RecordBatch] = []
    for raw in raw_batches:
        filled = pc.indices_nonzero(pc.invert(_is_empty(raw)))
        if len(filled):
            end = filled[-1].as_py() + 1
            yield from pending
            yield raw.slice(0, end)
            pending = []
            raw = raw.slice(end)
        if len(raw):
            pending.append(raw)
