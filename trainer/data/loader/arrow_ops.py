"""Re-slicing and reordering of Arrow record batches, for the loader and the file readers."""

from collections.abc import Iterable, Iterator

import numpy as np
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


def take(samples: pa.RecordBatch, order: np.ndarray) -> pa.RecordBatch:
    """Return `samples.take(order)`, faster.

    Arrow copies a list value by value but a string in one go, so each list column is viewed as
    binary strings for the copy.
    """
    columns = [_as_bytes(x) if pa.types.is_large_list(x.type) else x for x in samples.columns]
    taken = pa.record_batch(columns, samples.column_names).take(order)
    columns = [
        column if column.type == dtype else _as_lists(column, dtype)
        for column, dtype in zip(taken.columns, samples.schema.types, strict=True)
    ]
    return pa.record_batch(columns, schema=samples.schema)


def _as_bytes(lists: pa.LargeListArray) -> pa.Array:
    """View each list as one binary string. The values are not copied."""
    values = lists.values
    offsets = (lists.offsets.to_numpy() + values.offset) * values.type.byte_width
    buffers = [None, pa.py_buffer(offsets), values.buffers()[1] or pa.py_buffer(b"")]
    return pa.Array.from_buffers(pa.large_binary(), len(lists), buffers)


def _as_lists(taken: pa.Array, list_type: pa.LargeListType) -> pa.LargeListArray:
    """The inverse of `_as_bytes`."""
    _, byte_offsets, data = taken.buffers()
    offsets = (
        np.frombuffer(byte_offsets, np.int64, len(taken) + 1) // list_type.value_type.byte_width
    )
    values = pa.Array.from_buffers(list_type.value_type, offsets[-1], [None, data])
    return pa.LargeListArray.from_arrays(offsets, values)
