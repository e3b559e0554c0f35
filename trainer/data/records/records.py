"""`Records`: a selection of records in any order, which is made without copying any."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from trainer.data.records.layout import byte_offsets
from trainer.runtime.pointers import SIGNED_GOLDEN, copy_bytes, high_product, kernel, mix


@dataclass(frozen=True)
class Records:
    """Pointers to records, with the buffers that they point into.

    Pickling copies the records out, so they can be sent to another process.
    """

    spans: np.ndarray  # [records, 2] int64: each one's address and bytes
    buffers: tuple[pa.Buffer, ...]

    @classmethod
    def of(cls, array: pa.LargeBinaryArray) -> Self:
        _, _, data = array.buffers()
        return cls(_spans(data.address, byte_offsets(array)), (data,))

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        if len(parts) == 1:
            return parts[0]
        spans = np.concatenate([part.spans for part in parts] or [np.empty((0, 2), np.int64)])
        return cls(spans, tuple(buffer for part in parts for buffer in part.buffers))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.spans[rows], self.buffers)

    def bytes(self) -> int:
        return int(_total_bytes(np.ascontiguousarray(self.spans)))

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(self.spans.take(indices, axis=0), self.buffers)

    def shuffle(self, key: Sequence[int]) -> None:
        """Shuffle in place, in a way that depends only on `key` and the number of records."""
        _shuffle(self.spans, np.array(key, np.uint64).view(np.int64))

    def copied(self) -> pa.LargeBinaryArray:
        """Return the records in a new array of their own."""
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.spans[:, 1], out=offsets[1:])
        data = pa.allocate_buffer(offsets[-1])
        _gather(np.ascontiguousarray(self.spans), data.address)
        buffers = [None, pa.py_buffer(offsets), data]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        # As numpy arrays, which Ray puts into shared memory and the receiver reads in place.
        array = self.copied()
        _, _, data = array.buffers()
        return _unpickled, (np.frombuffer(data, np.uint8), byte_offsets(array))


def _unpickled(data: np.ndarray, offsets: np.ndarray) -> Records:
    """Not a method, as cloudpickle would send its code too, and the kernel that it calls."""
    buffer = pa.py_buffer(data)
    return Records(_spans(buffer.address, offsets), (buffer,))


class RecordReader:
    """Hands out the records of some record batches in order, in any numbers."""

    def __init__(self, pieces: Iterable[pa.RecordBatch]) -> None:
        self._pieces = (Records.of(piece.column(0)) for piece in pieces if len(piece))
        self._rest: Records | None = None

    def read(self, count: int) -> Records:
        """Return the next `count` records, or fewer if the pieces end."""
        taken = []
        while count and (rest := self._rest or next(self._pieces, None)):
            taken.append(rest[:count])
            self._rest = rest[count:]
            count -= len(taken[-1])
        return Records.joined(taken)


# These two are compiled since numpy would take several calls, and give up the GIL in each.
@kernel
def _spans(address: int, offsets: np.ndarray) -> np.ndarray:
    spans = np.empty((len(offsets) - 1, 2), np.int64)
    for n in range(len(spans)):
        spans[n, 0] = address + offsets[n]
        spans[n, 1] = offsets[n + 1] - offsets[n]
    return spans


@kernel
def _total_bytes(spans: np.ndarray) -> Any:
    return spans[:, 1].sum()


@kernel
def _shuffle(spans: np.ndarray, key: np.ndarray) -> None:
    """Fisher and Yates's shuffle, on SplitMix64."""
    state: Any = 0
    for part in key:
        state = mix(state + part + SIGNED_GOLDEN)
    for last in range(len(spans) - 1, 0, -1):
        state += SIGNED_GOLDEN
        other = high_product(mix(state), last + 1)
        for column in range(2):
            spans[last, column], spans[other, column] = spans[other, column], spans[last, column]


@kernel
def _gather(spans: np.ndarray, target: int) -> None:
    for n in range(len(spans)):
        copy_bytes(target, spans[n, 0], spans[n, 1])
        target += spans[n, 1]
