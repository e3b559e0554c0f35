"""Reads the header of a safetensors file, which says where in the file each tensor lies.

A file is an 8-byte header length, a JSON header, and then the tensors' data.
"""

import json
import math
from typing import Any, NamedTuple

_ITEM_BYTES = {
    **dict.fromkeys(["I64", "F64"], 8),
    **dict.fromkeys(["I32", "F32"], 4),
    **dict.fromkeys(["I16", "F16", "BF16"], 2),
    **dict.fromkeys(["I8", "U8", "BOOL"], 1),
}


class StoredTensor(NamedTuple):
    """One entry of a header."""

    dtype: str  # such as F32
    shape: list[int]
    bytes: slice  # of the whole file


def read_header(data: memoryview) -> dict[str, StoredTensor]:
    """Return the tensors in a file's bytes, by name.

    Raise `ValueError` unless they are aligned and fill the rest of the file, end to end.
    """
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise ValueError("it is shorter than its header")
    try:
        entries = json.loads(bytes(data[8:start])).items()
        tensors = {name: _stored(x, start) for name, x in entries if name != "__metadata__"}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("its header is not a list of tensors") from None
    end = start
    in_order = sorted(tensors.items(), key=lambda item: (item[1].bytes.start, item[1].bytes.stop))
    for name, (dtype, shape, span) in in_order:
        size = math.prod(shape) * _ITEM_BYTES[dtype]
        if span != slice(end, end + size) or end % _ITEM_BYTES[dtype]:
            raise ValueError(f"its header puts the tensor {name!r:.80} in the wrong place")
        end += size
    if end != len(data):
        raise ValueError(f"it has {len(data):,} bytes, and its tensors need {end:,}")
    return tensors


def _stored(entry: dict[str, Any], start: int) -> StoredTensor:
    dtype = entry["dtype"]
    shape = list(entry["shape"])
    begin, end = entry["data_offsets"]
    are_sizes = all(type(x) is int and 0 <= x < 2**48 for x in (*shape, begin, end))
    if dtype not in _ITEM_BYTES or not are_sizes:
        raise ValueError(entry)
    return StoredTensor(dtype, shape, slice(start + begin, start + end))
