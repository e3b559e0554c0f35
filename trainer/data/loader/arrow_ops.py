"""Record batches, cut to one size or put in another order."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa


def recut(pieces: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in batches of `rows`; the last may be short."""
    held: list[pa.RecordBatch] = []
    wanted = rows
    for piece in pieces:
        while len(piece) >= wanted:
            last = piece.slice(0, wanted)
            piece = piece.slice(wanted)
            whole = pa.concat_batches([*held, last]) if held else last
            held = []
            wanted = rows
            yield whole
        if len(piece):
            held.append(piece)
            wanted -= len(piece)
    if held:
        yield pa.concat_batches(held)


def take(samples: pa.RecordBatch, order: np.ndarray) -> pa.RecordBatch:
    """Arrow copies a list value by value and a string in one go, so bags travel as their bytes."""
    columns = [_as_bytes(x) if pa.types.is_large_list(x.type) else x for x in samples.columns]
    taken = pa.record_batch(columns, samples.column_names).take(order)
    pairs = zip(taken.columns, samples.schema.types, strict=True)
    columns = [x if x.type == kind else _as_lists(x, kind) for x, kind in pairs]
    return pa.record_batch(columns, schema=samples.schema)


def _as_bytes(lists: pa.LargeListArray) -> pa.Array:
    values = lists.values
    offsets = (lists.offsets.to_numpy() + values.offset) * values.type.byte_width
    buffers = [None, pa.py_buffer(offsets), values.buffers()[1] or pa.py_buffer(b"")]
    return pa.Array.from_buffers(pa.large_binary(), len(lists), buffers)


def _as_lists(taken: pa.Array, kind: pa.LargeListType) -> pa.LargeListArray:
    _, ends, data = taken.buffers()
    offsets = np.frombuffer(ends, np.int64, len(taken) + 1) // kind.value_type.byte_width
    values = pa.Array.from_buffers(kind.value_type, offsets[-1], [None, data])
    return pa.LargeListArray.from_arrays(offsets, values)
