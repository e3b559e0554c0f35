"""Where a record has each of a sample's values.

    header   every column of a fixed size, and for each list its length as an int32
    lists    their values, one list after another
    texts    for each text id of a keyed table, its length as an int32 and then its UTF-8

Every value starts at a multiple of 4 bytes. Records are the first column of a record batch, of the
type large_binary.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

RECORD = pa.field("record", pa.large_binary())
LENGTH_BYTES = 4


class Slot(NamedTuple):
    """One column of the samples, within a record."""

    field: pa.Field
    offset: int  # in bytes, of its value or of its list's length
    values: pa.DataType  # of one number
    width: int  # how many numbers it has, or 0 for a list


class RecordLayout:
    """The layout of samples with these fields, which are numbers, vectors and lists."""

    def __init__(self, fields: Iterable[pa.Field]) -> None:
        self.slots: dict[str, Slot] = {}
        self.header_bytes = 0
        for field in fields:
            values = getattr(field.type, "value_type", field.type)
            width = 0 if pa.types.is_large_list(field.type) else getattr(field.type, "list_size", 1)
            self.slots[field.name] = Slot(field, self.header_bytes, values, width)
            self.header_bytes += width * values.byte_width or LENGTH_BYTES

    def of_kind(self, prefix: str) -> list[Slot]:
        """Return the slots whose names start with `prefix`, such as `bags`."""
        return [slot for name, slot in self.slots.items() if name.startswith(prefix)]

    def unpack(self, records: pa.LargeBinaryArray) -> dict[str, pa.Array]:
        """Return the samples' columns. This is slow, and for looking at a few of them."""
        _, _, data = records.buffers()
        words = np.frombuffer(data or b"", np.int32)
        starts = byte_offsets(records)[:-1] // 4
        next_list = starts + self.header_bytes // 4
        columns = {}
        for name, slot in self.slots.items():
            first = starts + slot.offset // 4
            value_words = slot.values.byte_width // 4
            lengths = np.full(len(records), slot.width) if slot.width else words[first]
            offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            sources = (first if slot.width else next_list) - value_words * offsets[:-1]
            indices = np.repeat(sources, value_words * lengths)
            found = words[indices + np.arange(len(indices))]
            values = pa.Array.from_buffers(slot.values, offsets[-1], [None, pa.py_buffer(found)])
            if not slot.width:
                values = pa.LargeListArray.from_arrays(offsets, values)
                next_list = next_list + value_words * lengths
            elif pa.types.is_fixed_size_list(slot.field.type):
                values = pa.FixedSizeListArray.from_arrays(values, slot.width)
            columns[name] = values
        return columns


def byte_offsets(records: pa.LargeBinaryArray) -> np.ndarray:
    """Return where each record starts in the array's data, and where the last ends: [rows + 1]."""
    _, offsets, _ = records.buffers()
    return np.frombuffer(offsets, np.int64, len(records) + 1, 8 * records.offset)
