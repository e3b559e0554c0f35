"""Cuts a scoring job's input into shares, its units of work, which scorers take in turns."""

from collections.abc import Sequence

from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile

SHARE_ROWS = 2**20
# A share of large row groups has more rows, so that its scorer's cores have work.
SHARE_BLOCKS = 16
MAX_SHARE_ROWS = 2**24  # its results may have to wait for their turn
TEXT_BYTES_PER_ROW = 128  # a guess, as a text file does not tell its length

# Files, or parts of files, that one scorer takes at a time. Threads can read them side by side.
Share = list[UserFile]


def shares(files: Sequence[UserFile], scorers: int = 1, cuts_text: bool = True) -> list[Share]:
    """Group small files and cut large ones, and keep their order.

    With `cuts_text`, reading a share may raise `SplitError`.
    """
    even_size = -(-sum(map(_rows, files)) // scorers)
    found: list[Share] = []
    rows = 0  # in the last share
    for part in (part for file in files for part in _parts(file, even_size, cuts_text)):
        rows += _rows(part)
        is_full = not found or (rows > SHARE_ROWS and len(found[-1]) >= SHARE_BLOCKS)
        if is_full or rows > min(even_size, MAX_SHARE_ROWS):
            found.append([])
            rows = _rows(part)
        found[-1].append(part)
    return found


def whole_input(files: Sequence[UserFile], cuts_text: bool = True) -> Share:
    """Return all shares as one, for a lone scorer."""
    return [part for share in shares(files, 1, cuts_text) for part in share]


def worthwhile_scorers(files: Sequence[UserFile]) -> int:
    """Return how many scorers would each have enough rows to make up for their start."""
    return -(-sum(map(_rows, files)) // SHARE_ROWS)


def _parts(file: UserFile, most_rows: int, cuts_text: bool) -> Sequence[UserFile]:
    if not isinstance(file, ParquetSource):
        return file.parts() if cuts_text else [file]
    # A part of a row group is reached by decoding the rows before it, so that is the last resort.
    return [
        block.part(start, start + most_rows)
        for block in file.blocks()
        for start in range(0, block.rows, most_rows)
    ]


def _rows(file: UserFile) -> int:
    if isinstance(file, ParquetSource):
        return file.rows
    return (len(file.span) if file.span else file.bytes) // TEXT_BYTES_PER_ROW + 1
