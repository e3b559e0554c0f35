"""Detects a text file's header, delimiter and quoting from its first lines.

Lines above the header, such as a spreadsheet's title, are skipped. A file with no header needs
`data.columns`, unless it has Criteo's format.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from trainer.core.errors import NotDataError, UserError
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.text.decoding import (
    HEAD_BYTES,
    MAX_LINE_BYTES,
    encoding_of,
    numbered_lines,
    wrong_encoding,
)
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold

CRITEO_COLUMNS = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20
NAME_THE_COLUMNS = "Name its columns, in order, with data.columns or --columns A,B,..."

_Lines = list[tuple[int, str]]  # each with its number


@dataclass(frozen=True)
class Dialect:
    """All that the parser must be told about a text file."""

    columns: list[str]
    delimiter: str
    skip_lines: int  # those before the first row: titles and the header
    named_by: str  # what the columns come from, as a message puts it
    encoding: str
    quoted: bool = True  # False: quotes are characters like any other
    open_quote_at: int | None = None  # the line whose stray quote has turned quoting off

    @property
    def is_criteo(self) -> bool:
        return self.named_by == _CRITEO

    @property
    def has_header(self) -> bool:
        return self.named_by == _HEADER


_HEADER = "the header"
_CRITEO = "Criteo's format"
_GIVEN = "data.columns or --columns"


def find_dialect(path: str, options: ReadOptions, encoder: Encoder) -> Dialect | None:
    """Return a file's dialect, or None if it has no text.

    The header is told from a title by having the columns that `encoder` needs.
    """
    encoding = encoding_of(path, options.encoding)
    lines = list(islice(numbered_lines(path, encoding), HEADER_SEARCH_LINES))
    if not lines:
        return None
    _check_is_text(path, *lines[0])
    delimiters = DELIMITERS
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0][1], re.IGNORECASE):  # Excel's
        delimiters = declared[1]
        lines = lines[1:]
        if not lines:
            return None

    dialect = _from_header(lines, delimiters, encoder, encoding, all_needed=bool(options.columns))
    dialect = dialect or _without_header(path, lines, delimiters, options, encoding)
    accented = [name for name in encoder.names if not name.isascii()]
    if "\ufffd" in "".join(dialect.columns) and not _holds_all(dialect.columns, accented):
        raise wrong_encoding(path, encoding)
    if options.quoting:
        return replace(dialect, quoted=options.quoting == "standard")
    return _with_plain_quotes(path, dialect) if dialect.delimiter == "\t" else dialect


def _check_is_text(path: str, number: int, line: str) -> None:
    if len(line) >= MAX_LINE_BYTES:
        raise NotDataError(f"{path}, line {number}: it is over 4 MiB, the limit. Is it a table?")
    if "\0" in line:
        raise NotDataError(
            f"{path} is not UTF-8 text. If it is compressed, end its name in .gz, .zst or .bz2. "
            "If not, name its encoding, such as utf-16-le, with data.encoding or --encoding."
        )


def _from_header(
    lines: _Lines, delimiters: str, encoder: Encoder, encoding: str, all_needed: bool
) -> Dialect | None:
    """Find the line and the delimiter that give the most of the wanted columns.

    Of equals, the one whose next line has as many fields wins, as a title may name a column too.
    """
    wanted = set(map(fold, encoder.names))
    ranked = []
    for delimiter in delimiters:
        rows = [_fields(line, delimiter) for _, line in lines]
        for index, fields in enumerate(rows):
            found = len(wanted & set(map(fold, fields)))
            may_lack_some = not all_needed or (index == 0 and not _has_number(fields))
            needed = 1 if may_lack_some else len(wanted)
            if found < needed or _is_row(fields, rows[:index]):
                continue
            next_width = len(rows[index + 1]) if index + 1 < len(rows) else 0
            fits_next = len(fields) > 1 and len(fields) == next_width
            rank = found, fits_next, _count_filled(fields), -index
            number, _ = lines[index]
            ranked.append((rank, Dialect(fields, delimiter, number, _HEADER, encoding)))
    return max(ranked, key=lambda candidate: candidate[0])[1] if ranked else None


def _is_row(fields: list[str], above: list[list[str]]) -> bool:
    """Tell a row that has a column's name as a value from the header.

    A row has numbers, and no more filled fields than some line above it.
    """
    return _has_number(fields) and any(
        _count_filled(other) >= _count_filled(fields) for other in above
    )


def _without_header(
    path: str, lines: _Lines, delimiters: str, options: ReadOptions, encoding: str
) -> Dialect:
    """Return the dialect of a file in which no line names the wanted columns.

    Unless they are given or are Criteo's, the file is refused, here or by the caller's `locate`.
    """
    number, first = lines[0]
    for index, (start, line) in enumerate(lines if options.columns else []):
        if delimiter := _fitting_delimiter(path, lines[index:], delimiters, options):
            return Dialect(list(options.columns), delimiter, start - 1, _GIVEN, encoding)
        if any(_has_number(_fields(line, sign)) for sign in delimiters):
            break  # it is no title, but a row that does not fit
    declared = options.format or options.default_format
    if options.format == "criteo" or (options.format is None and _is_criteo(first)):
        return _criteo(lines, encoding)

    # The widest line is the likeliest header, and the refusal will list its names.
    candidates = [
        (header_line, _fields(line, sign), sign)
        for header_line, line in lines
        for sign in delimiters
    ]
    header_line, fields, delimiter = max(
        candidates, key=lambda candidate: (len(candidate[1]), _count_filled(candidate[1]))
    )
    is_first_row = len(fields) > 1 and _has_number(fields)
    if is_first_row and _has_number(_fields(first, delimiter)):
        if options.columns:
            raise NotDataError(
                f"{path}, line {number}: it has {len(_fields(first, delimiter))} fields, but "
                f"{_GIVEN} names {len(options.columns)}. {NAME_THE_COLUMNS}"
            )
        if declared == "criteo":
            return _criteo(lines, encoding)
        raise NotDataError(
            f"{path} seems to have no header, as line {number} is {first.strip()!r:.60}. "
            f"{NAME_THE_COLUMNS}"
        )
    if is_first_row:
        header_line = number
        fields = _fields(first, delimiter)
    return Dialect(fields, delimiter, header_line, _HEADER, encoding)


def _fitting_delimiter(
    path: str, lines: _Lines, delimiters: str, options: ReadOptions
) -> str | None:
    """Return the delimiter that splits the first line, and the most lines, into `data.columns`."""
    fits = {
        delimiter: [len(_fields(line, delimiter)) == len(options.columns) for _, line in lines]
        for delimiter in delimiters
    }
    counts = {delimiter: sum(found) for delimiter, found in fits.items() if found[0]}
    best = [delimiter for delimiter, count in counts.items() if count == max(counts.values())]
    if len(best) > 1 and options.decimal == "comma" and "," in best:
        best.remove(",")
    if len(best) > 1 and "\t" not in best and len(options.columns) > 1:
        raise UserError(
            f"{path}: both {best[0]!r} and {best[1]!r} may separate its fields. Start it with a "
            f"header, or with a line such as sep={best[1]}"
        )
    return "\t" if "\t" in best else next(iter(best), None)


def _is_criteo(line: str) -> bool:
    return line.count("\t") >= len(CRITEO_COLUMNS) - 2 and not line[0].isalpha()


def _criteo(lines: _Lines, encoding: str) -> Dialect:
    unlabelled = _is_unlabelled([line.split("\t") for _, line in lines])
    columns = CRITEO_COLUMNS[1:] if unlabelled else CRITEO_COLUMNS[:]
    return Dialect(columns, "\t", 0, _CRITEO, encoding, quoted=False)


def _is_unlabelled(rows: list[list[str]]) -> bool:
    """Return whether Criteo rows lack the label, and not some other column.

    Taking one case for the other would shift every column.
    """
    if len(rows[0]) != len(CRITEO_COLUMNS) - 1:
        return False
    has_first_id = any(re.fullmatch(r"[0-9a-f]{8}", "".join(row[13:14])) for row in rows)
    return has_first_id or not all(row[0] in ("0", "1") for row in rows)


def _with_plain_quotes(path: str, dialect: Dialect) -> Dialect:
    """Turn quoting off if the first lines are all whole rows, and one has a stray quote.

    Many programs write tab-separated text with no quoting.
    """
    if not dialect.quoted:
        return dialect
    head = list(_head(numbered_lines(path, dialect.encoding), dialect))
    if not all(_is_whole_row(line, dialect) for _, line in head):
        return dialect
    # A field that starts with a quote, and is not one quoted text.
    stray = re.compile(r'(?:^|\t)(?!"(?:[^"\t]|"")*+"(?:\t|$))"')
    stray_line = next((number for number, line in head if stray.search(line)), None)
    return replace(dialect, quoted=False, open_quote_at=stray_line) if stray_line else dialect


def _head(lines: Iterable[tuple[int, str]], dialect: Dialect) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines below the header, within the file's first `HEAD_BYTES`."""
    size = 0
    for number, line in lines:
        size += len(line)
        if size > HEAD_BYTES:
            return
        if number > dialect.skip_lines:
            yield number, line


def open_quote(lines: Iterable[tuple[int, str]], dialect: Dialect) -> int | None:
    """Return the first line that leaves a quote open, though it and the next are whole rows."""
    for (number, line), (_, following) in pairwise(lines):
        if '"' in line and _is_whole_row(line, dialect) and _is_whole_row(following, dialect):
            fields = _fields(line, dialect.delimiter)
            if len(fields) != len(dialect.columns) or fields[-1].endswith("\n"):
                return number
    return None


def _is_whole_row(line: str, dialect: Dialect) -> bool:
    return line.count(dialect.delimiter) == len(dialect.columns) - 1


def _fields(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "))
    except csv.Error:  # a field of over 128 KiB, which a row may have and a header has not
        return line.split(delimiter)


def _count_filled(fields: list[str]) -> int:
    return sum(bool(field.strip()) for field in fields)


def _has_number(fields: list[str]) -> bool:
    return any(re.fullmatch(r"-?\d+(\.\d+)?", field.strip()) for field in fields)


def _holds_all(columns: list[str], names: list[str]) -> bool:
    return set(map(fold, names)) <= set(map(fold, columns))
