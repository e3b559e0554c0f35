"""Reads the header of a safetensors file, which says where in the file each tensor lies.

A file is an 8-byte header length, a JSON header, and then the tensors' data.
"""

import json
from typing import NamedTuple


class StoredTensor(NamedTuple):
    """One entry of a header."""

    dtype: str  # such as F32
    shape: list[int]
    bytes: slice  # of the whole file


def read_header(data: memoryview) -> dict[str, StoredTensor]:
    """Return the tensors in a file's bytes, by name. Raise `ValueError` if it is cut short."""
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise ValueError("it is shorter than its header")
    tensors = {}
    for name, entry in json.loads(bytes(data[8:start])).items():
        if name == "__metadata__":
            continue
        begin, end = (start + offset for offset in entry["data_offsets"])
        if end > len(data):
            raise ValueError(f"it has {len(data):,} bytes, and its tensors need at least {end:,}")
        tensors[name] = StoredTensor(entry["dtype"], entry["shape"], slice(begin, end))
    return tensors
