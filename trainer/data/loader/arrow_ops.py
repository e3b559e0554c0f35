"""Record batches of any sizes to record batches of one size."""

from collections.abc import Iterable, Iterator

import pyarrow as pa


def recut(pieces: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in batches of `rows`; the last may be short."""
    held: list[pa.RecordBatch] = []
    wanted = rows
    for piece in pieces:
        while len(piece) >= wanted:
            last, piece = piece.slice(0, wanted), piece.slice(wanted)
            whole = pa.concat_batches([*held, last]) if held else last
            held, wanted = [], rows
            yield whole
        if len(piece):
            held.append(piece)
            wanted -= len(piece)
    if held:
        yield pa.concat_batches(held)
