"""Reads delimited text in parts, so that many cores and workers can share one large file.

A part has the lines that begin within its bytes. That is right unless a line ends inside a quoted
field. The first part begins outside one, so all do if each is seen to end outside one.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from trainer.core.errors import UserError
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources.csv_checks import BadRowHandler
from trainer.data.sources.csv_parser import CsvParser
from trainer.data.sources.decoding import MAX_LINE_BYTES
from trainer.io.object_file import opened
from trainer.io.version import Version

PART_BYTES = 2**25
PIECE_ROWS = 2**16  # at most; each piece takes some calls in Python for every column

_LAST_CELL = "\0end of part"


class SplitError(UserError):
    """A part could not be read by itself. Its file must be read from the start.

    That either succeeds, or finds the fault with its row. The message is the file's path.
    """


def byte_ranges(size: int) -> list[range]:
    """Cut a file into equal parts of at most `PART_BYTES`."""
    parts = -(-size // PART_BYTES)
    return [range(*ends) for ends in pairwise(size * n // parts for n in range(parts + 1))]


def rows_between(
    path: str, version: Version | None, span: range, parser: CsvParser, bad_rows: BadRowHandler
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a part, as `CsvParser.rows` does for a whole file."""
    with opened(path, version) as file:
        start, stop = (_next_line(file, offset, path) for offset in (span.start, span.stop))
        is_last = stop == file.size()
        file.seek(start)
        text = file.read(stop - start)
    dialect = parser.dialect
    parser = replace(parser, is_ascii=bool(np.frombuffer(text, np.uint8).max(initial=0) < 128))
    if start:
        parser = replace(parser, dialect=replace(dialect, skip_lines=0))
    # A row that is added to the text comes out as a row of its own only if no quote is open.
    is_checked = dialect.quoted and not is_last and b'"' in text
    if is_checked:
        text += (dialect.delimiter.join([_LAST_CELL] * len(dialect.columns)) + "\n").encode()
    try:
        blocks = list(filter(len, parser.rows(pa.BufferReader(text), bad_rows)))
    except pa.ArrowInvalid:
        raise SplitError(path) from None
    if is_checked:
        if not blocks or blocks[-1].column(0)[-1].as_buffer() != _LAST_CELL.encode():
            raise SplitError(path)
        blocks[-1] = blocks[-1][:-1]
    del text
    yield from rebatch(blocks, PIECE_ROWS)


def _next_line(file: pa.NativeFile, offset: int, path: str) -> int:
    """Return where the first line begins that does so at `offset` or later."""
    if offset in (0, file.size()):
        return offset
    for size in (2**12, MAX_LINE_BYTES):
        file.seek(offset - 1)
        ahead = file.read(size)
        if (newline := ahead.find(b"\n")) >= 0:
            return offset + newline
        if len(ahead) < size:
            return int(file.size())
    raise SplitError(path)
