"""Finds the text of an id in its sample's record, when a keyed table gives that id a row."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trainer.data.records.layout import LENGTH_BYTES
from trainer.data.records.records import Records
from trainer.data.records.text_parsing import text_entry_bytes, text_key
from trainer.pipeline.work import Tensorless
from trainer.runtime.pointers import copy_bytes, kernel, load


@dataclass(frozen=True)
class IdTexts(Tensorless):
    """A batch's records. `lists` has their lists' `offset` in the header, and `value_bytes`."""

    records: Records
    header_bytes: int
    lists: np.ndarray

    def find(self, samples: np.ndarray, keys: np.ndarray) -> pa.LargeStringArray:
        """Return the text of each key [ids] in its sample [ids], or "" for an integer id."""
        spans = self.records.spans[samples]
        offsets, data = _find(spans, self.header_bytes, self.lists, keys)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.large_string(), len(keys), buffers)


@kernel
def _find(
    spans: np.ndarray, header_bytes: int, lists: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.zeros(len(keys), np.int64)
    addresses = np.zeros(len(keys), np.int64)
    entry = 0
    # A list's texts lie last first. Going backwards too, each search starts where the last ended.
    for n in range(len(keys) - 1, -1, -1):
        record = spans[n, 0]
        end = record + spans[n, 1]
        first = record + header_bytes
        for its_list in lists:
            first += its_list.value_bytes * load(record + its_list.offset, np.int32)
        searched = 0
        while searched < end - first and not addresses[n]:
            if not first <= entry < end:
                entry = first
            size = np.int64(load(entry, np.int32))
            if text_key(entry + LENGTH_BYTES, size) == keys[n]:
                addresses[n] = entry + LENGTH_BYTES
                sizes[n] = size
            entry += text_entry_bytes(size)
            searched += text_entry_bytes(size)
    offsets = np.zeros(len(keys) + 1, np.int64)
    offsets[1:] = sizes.cumsum()
    data = np.empty(offsets[-1], np.uint8)
    for n in range(len(keys)):
        copy_bytes(np.int64(data.ctypes.data) + offsets[n], addresses[n], sizes[n])
    return offsets, data
