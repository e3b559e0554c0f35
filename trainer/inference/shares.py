"""Cuts a scoring job's input into shares, its units of work, which scorers take in turns."""

from collections.abc import Iterable, Iterator, Sequence

from trainer.data.loader.prefetch import prefetch_chain
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder, Piece

SHARE_ROWS = 2**20
TEXT_BYTES_PER_ROW = 128  # a guess, as a text file does not tell its length
PIECES_AHEAD = 2  # that a thread prefetches from its segment of a file


# Files, or parts of files, that one scorer takes at a time.
Share = list[UserFile]


def shares(files: Sequence[UserFile], scorers: int = 1) -> list[Share]:
    """Group small files, and cut a large one if it can be read from any row. Keep their order."""
    size = min(SHARE_ROWS, -(-sum(map(_rows, files)) // scorers))
    found: list[Share] = []
    rows = size  # in the last share, so that the first part starts a new one
    for part in (part for file in files for part in _parts(file, size)):
        if rows + _rows(part) > size:
            found.append([])
            rows = 0
        found[-1].append(part)
        rows += _rows(part)
    return found


def pieces(share: Share, encoder: Encoder) -> Iterator[Piece]:
    """Yield a share's pieces in order, while threads read further on."""
    segments = (segment for file in share for segment in _segments(file, encoder))
    return prefetch_chain(segments, PIECES_AHEAD, "read")


def _segments(file: UserFile, encoder: Encoder) -> Iterable[Iterator[Piece]]:
    """Return the parts of a file that threads can read side by side."""
    if isinstance(file, ParquetSource):
        return file.segments(encoder)
    return [file.pieces(encoder, threaded=True)]


def _parts(file: UserFile, size: int) -> list[UserFile]:
    if isinstance(file, ParquetSource) and file.seekable:
        return [file.part(start, start + size) for start in range(0, file.rows, size)]
    return [file]


def _rows(file: UserFile) -> int:
    return file.rows if isinstance(file, ParquetSource) else file.bytes // TEXT_BYTES_PER_ROW + 1
