"""CSV and Criteo text as samples."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError
from trainer.data.discovery.listing import Listed
from trainer.data.sources.csv_checks import OPEN_QUOTE, Misshapen
from trainer.data.sources.csv_dialect import CRITEO_COLUMNS, Dialect, find_dialect, open_quote
from trainer.data.sources.csv_parser import Parser
from trainer.data.sources.decoding import numbered_lines, text_stream, wrong_encoding
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.source import UserFile
from trainer.data.transforms.decimals import (
    vectors_with_decimal_point,
    with_decimal_point,
    with_whole_ids,
)
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.data.transforms.values import LABEL_WORDS, blaming, may_hold, refuse

_LABEL = "|".join([r"-?[01](\.0+)?", *LABEL_WORDS])


@dataclass(frozen=True)
class TextFile(UserFile):
    """Delimited text, which can only be read from its start."""

    dialect: Dialect
    decimal: str | None = None
    skips_bad_rows: bool = False

    def stored_schema(self) -> pa.Schema:
        return pa.schema([(name, pa.string()) for name in self.dialect.columns])

    def pieces(
        self, encoder: Encoder, threaded: bool = False, misshapen: Misshapen | None = None
    ) -> Iterator[Piece]:
        """`misshapen` counts the rows that are skipped."""
        misshapen = misshapen or Misshapen(self.skips_bad_rows)
        return self.unchanged(self._pieces(encoder, threaded, misshapen))

    def _pieces(self, encoder: Encoder, threaded: bool, misshapen: Misshapen) -> Iterator[Piece]:
        dialect = self.dialect
        row = 0
        names = encoder.locate(self.schema().names, self.path)
        parser = Parser(dialect, list(names.values()))
        with text_stream(self.path, dialect.encoding, self.version) as stream:
            try:
                raws = (parser.threaded_rows if threaded else parser.rows)(stream, misshapen)
                if not (dialect.is_criteo or encoder.labels):
                    raws = _to_the_last_value(raws)
                for raw in raws:
                    yield partial(self.encode, raw, encoder, names, row)
                    row += len(raw)
            except pa.ArrowInvalid as error:
                if not misshapen.refused:
                    raise self._explained(error, row) from None
        if not misshapen.refused:
            misshapen.check(row)
        if misshapen.refused:
            message = misshapen.explain(self.path, self._lines(), dialect)
            raise self._quote_fault(message, misshapen.last_line)

    def encode(
        self, raw: pa.RecordBatch, encoder: Encoder, names: dict[str, str], first_row: int
    ) -> pa.RecordBatch:
        header = self.dialect.columns
        if self.dialect.quoted:
            try:
                self._check_quotes(raw, first_row, labelled=bool(encoder.labels))
            except UserError as error:
                raise self._quote_fault(str(error)) from None
        # Empty rows go last, to keep rows' numbers. Without labels they stay, to be scored.
        empty = _is_empty(raw)
        for name in {names[required] for required in encoder.required} & {*header}:
            raw = raw.set_column(header.index(name), name, pc.if_else(empty, "1", raw[name]))
        readers = {names[name]: with_whole_ids for name in encoder.single_ids}
        readers |= {names[name]: with_decimal_point for name in encoder.numbers}
        readers |= {names[name]: vectors_with_decimal_point for name, _ in encoder.vectors}
        for name in filter(readers.__contains__, header):
            with blaming(self.path, first_row, name):
                cells = readers[name](raw[name], self.dialect.delimiter, self.decimal)
            raw = raw.set_column(header.index(name), name, cells)
        samples = super().encode(raw, encoder, names, first_row)
        return samples.filter(pc.invert(empty)) if encoder.labels and empty.true_count else samples

    def _check_quotes(self, raw: pa.RecordBatch, first_row: int, labelled: bool) -> None:
        for name, cells in zip(self.dialect.columns, raw.columns, strict=True):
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
        delimiter = self.dialect.delimiter
        per_row = len(self.dialect.columns) - 1
        fields = pc.count_substring(cells, delimiter)
        lines = pc.count_substring_regex(cells, "\n[^\r\n]")
        telling = pc.equal(fields, pc.multiply(lines, per_row))
        if labelled:
            # Prose has words such as "no" too, so these count only among whole rows.
            edge = f"[{re.escape(delimiter)}\r\n]"
            digit, word = (
                pc.match_substring_regex(cells, f"(?i){edge} *({label}) *({edge}|$)")
                for label in (r"-?[01](\.0+)?|true|false", _LABEL)
            )
            telling = pc.or_(digit, pc.and_(word, telling))
        wide = pc.greater_equal(fields, per_row)
        return reduce(pc.and_, (pc.match_substring(cells, "\n"), wide, telling))

    def _explained(self, error: Exception, rows: int) -> UserError:
        if "UTF8" in str(error):
            return wrong_encoding(self.path, self.dialect.encoding)
        if "straddl" in str(error):
            problem = f"a row is over 4 MiB, the limit. {OPEN_QUOTE}"
            return self._quote_fault(f"{self.path}, after row {rows}: {problem}")
        return UserError(f"{self.path} cannot be read: {error}")

    def _quote_fault(self, message: str, last_line: int | None = None) -> UserError:
        """The parser fails where a stray quote's reach ends, which may be far from the quote."""
        if self.dialect.quoted and (
            at := open_quote(islice(self._lines(), last_line), self.dialect)
        ):
            message += (
                f" Line {at} is the first to leave a quote open. If the file has no quoting, set "
                "data.quoting, or --quoting, to none."
            )
        return UserError(message)

    def _lines(self) -> Iterator[tuple[int, str]]:
        return numbered_lines(self.path, self.dialect.encoding)


def inspect(listed: Listed, options: ReadOptions, encoder: Encoder) -> TextFile | None:
    """Read a file's header and check its columns. Return None if it has no rows."""
    path = listed.path
    if not (dialect := find_dialect(path, options, encoder)):
        return None
    constants = listed.constants(dialect.columns)
    file = TextFile(path, dialect, options.decimal, options.skips_bad_rows, constants=constants)
    subject = f"{path}, under {dialect.named_by},"
    if dialect.has_header:
        subject = f"The header of {path} (line {dialect.skip_lines})"
    elif dialect.is_criteo:
        subject = path if dialect.columns == CRITEO_COLUMNS else f"{path}, with 39 columns,"
    encoder.locate(file.schema().names, subject)
    has_rows = any(at > dialect.skip_lines for at, _ in numbered_lines(path, dialect.encoding))
    return file if has_rows else None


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
            held = []
            raw = raw.slice(end)
        held += [raw] * bool(raw)
