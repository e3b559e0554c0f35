"""Cuts a large text file into parts, so that many cores and workers can share it.

A part has the lines that begin within its bytes.
"""

from itertools import pairwise

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.data.sources.text.decoding import MAX_LINE_BYTES
from trainer.io.object_file import opened
from trainer.io.version import Version

PART_BYTES = 2**25


class SplitError(UserError):
    """A part could not be read by itself. Its file must be read from the start.

    That either succeeds, or finds the fault with its row. The message is the file's path.
    """


def byte_ranges(size: int) -> list[range]:
    """Cut a file into equal parts of at most `PART_BYTES`."""
    parts = -(-size // PART_BYTES)
    return [range(*ends) for ends in pairwise(size * n // parts for n in range(parts + 1))]


def lines_between(path: str, version: Version | None, span: range) -> tuple[bytes, bool]:
    """Return the text of a part, and whether it ends the file."""
    with opened(path, version) as file:
        start, stop = (_next_line(file, offset, path) for offset in (span.start, span.stop))
        file.seek(start)
        return file.read(stop - start), stop == file.size()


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
