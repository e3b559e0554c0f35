"""Re-slicing of Arrow record batches, for the loader and the file readers."""

from collections.abc import Iterable, Iterator

import pyarrow as pa


def rebatch(pieces: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in batches of `rows`; the last may be short."""
    pending: list[pa.RecordBatch] = []
    missing = rows
    for piece in pieces:
        while len(piece) >= missing:
            last = piece.slice(0, missing)
            piece = piece.slice(missing)
            batch = pa.concat_batches([*pending, last]) if pending else last
            pending = []
            missing = rows
            yield batch
        if len(piece):
            pending.append(piece)
            missing -= len(piece)
    if pending:
        yield pa.concat_batches(pending)
