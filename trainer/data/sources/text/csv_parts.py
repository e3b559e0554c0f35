"""Reads one part of a file of delimited text.

Its lines are whole rows, unless one ends inside a quoted field. The first part begins outside one,
so all do if each is seen to end outside one.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources.text.csv_checks import BadRowHandler
from trainer.data.sources.text.csv_parser import CsvParser
from trainer.data.sources.text.parts import SplitError, lines_between
from trainer.io.version import Version

PIECE_ROWS = 2**16  # at most; each piece takes some calls in Python for every column

_LAST_CELL = "\0end of part"


def rows_between(
    path: str, version: Version | None, span: range, parser: CsvParser, bad_rows: BadRowHandler
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a part, as `CsvParser.rows` does for a whole file."""
    text, is_last = lines_between(path, version, span)
    dialect = parser.dialect
    parser = replace(parser, is_ascii=bool(np.frombuffer(text, np.uint8).max(initial=0) < 128))
    if span.start:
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
