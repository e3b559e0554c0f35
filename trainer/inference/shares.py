"""Cuts the input into shares, which scorers take in turns."""

from collections.abc import Iterable, Iterator, Sequence

from trainer.data.loader.prefetch import end_to_end
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder, Piece

SHARE_ROWS = 2**20
TEXT_BYTES_PER_ROW = 128  # a guess, as a text file does not tell its length
PIECES_AHEAD = 2  # of each stretch that a thread has begun


Share = list[UserFile]


def shares(files: Sequence[UserFile], scorers: int = 1) -> list[Share]:
    """Small files go together, and a large one is cut if it can be read from any row."""
    size = min(SHARE_ROWS, -(-sum(map(_rows, files)) // scorers))
    found: list[Share] = []
    held = size
    for part in (part for file in files for part in _parts(file, size)):
        if held + _rows(part) > size:
            found.append([])
            held = 0
        found[-1].append(part)
        held += _rows(part)
    return found


def pieces(share: Share, encoder: Encoder) -> Iterator[Piece]:
    stretches = (stretch for file in share for stretch in _stretches(file, encoder))
    return end_to_end(stretches, PIECES_AHEAD, "read")


def _stretches(file: UserFile, encoder: Encoder) -> Iterable[Iterator[Piece]]:
    if isinstance(file, ParquetSource):
        return file.stretches(encoder)
    return [file.pieces(encoder, threaded=True)]


def _parts(file: UserFile, size: int) -> list[UserFile]:
    if isinstance(file, ParquetSource) and file.seekable:
        return [file.part(start, start + size) for start in range(0, file.rows, size)]
    return [file]


def _rows(file: UserFile) -> int:
    return file.rows if isinstance(file, ParquetSource) else file.bytes // TEXT_BYTES_PER_ROW + 1
