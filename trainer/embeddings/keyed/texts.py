"""`RowTexts`: the text of each id that has a row, which its key's hash cannot give back."""

import numpy as np
import pyarrow as pa
import torch

from trainer.embeddings.tables.dirty import DirtyLevel, DirtyTracker, flags_of
from trainer.ops.hash_table import grown

CPU = torch.device("cpu")


def as_arrays(texts: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """Return each text's length [texts] as int32, and all their bytes one after another."""
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(texts) + 1, 8 * texts.offset)
    all_bytes = np.frombuffer(data or b"", np.uint8)
    return np.diff(offsets).astype(np.int32), all_bytes[offsets[0] : offsets[-1]]


def from_arrays(lengths: np.ndarray, data: np.ndarray) -> pa.LargeStringArray:
    """The inverse of `as_arrays`."""
    return _viewed(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), data)


def _viewed(offsets: np.ndarray, data: np.ndarray) -> pa.LargeStringArray:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


class RowTexts:
    """Texts by row, in a log that is packed once half of it is stale. An integer id has "".

    `dirty` says which kinds of save still lack a row's text. That is written only once in a chain.
    """

    def __init__(self) -> None:
        self._entry_of_row = np.zeros(1, np.int64)
        self.dirty = DirtyTracker(1, CPU)
        self._offsets = np.zeros(2, np.int64)  # entry 0 is the empty text
        self._data = np.zeros(0, np.uint8)
        self._entries = 1

    def get(self, rows: np.ndarray) -> pa.LargeStringArray:
        self._cover(rows)
        return _viewed(self._offsets[: self._entries + 1], self._data).take(
            self._entry_of_row[rows]
        )

    def put(self, rows: np.ndarray, texts: pa.LargeStringArray, level: DirtyLevel) -> None:
        lengths, data = as_arrays(texts)
        rows = rows[lengths > 0]
        self._cover(rows)
        self._append(rows, lengths[lengths > 0], data)
        self.dirty.flags.numpy()[rows] = flags_of(level)

    def remove(self, rows: np.ndarray) -> None:
        rows = rows[rows < len(self._entry_of_row)]
        self._entry_of_row[rows] = 0
        self.dirty.flags.numpy()[rows] = 0
        if 2 * (np.count_nonzero(self._entry_of_row) + 1) < self._entries:
            kept = np.flatnonzero(self._entry_of_row)
            lengths, data = as_arrays(self.get(kept))
            self._offsets = np.zeros(2, np.int64)
            self._data = np.zeros(0, np.uint8)
            self._entries = 1
            self._append(kept, lengths, data)

    def _cover(self, rows: np.ndarray) -> None:
        self._entry_of_row = grown(self._entry_of_row, rows.max(initial=0) + 1)
        if len(self.dirty.flags) < len(self._entry_of_row):
            self.dirty.grow(len(self._entry_of_row))

    def _append(self, rows: np.ndarray, lengths: np.ndarray, data: np.ndarray) -> None:
        first = self._entries
        start = self._offsets[first]
        self._entries += len(rows)
        self._offsets = grown(self._offsets, self._entries + 1)
        self._offsets[first + 1 : self._entries + 1] = start + np.cumsum(lengths, dtype=np.int64)
        self._data = grown(self._data, start + len(data))
        self._data[start : start + len(data)] = data
        self._entry_of_row[rows] = np.arange(first, self._entries)
