"""The elements of the Open Inference Protocol's tensors, to and from flat Arrow arrays.

In binary, numbers are little-endian, and each text has its length in four bytes before it. What is
wrong with a tensor raises a `ValueError`, to which the caller adds its name.
"""

import struct
from functools import cache
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

TYPES = {
    "BOOL": pa.bool_(),
    **{f"INT{bits}": pa.type_for_alias(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": pa.type_for_alias(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "FP16": pa.float16(),
    "FP32": pa.float32(),
    "FP64": pa.float64(),
    "BYTES": pa.string(),
}
_DATATYPES = {kind: name for name, kind in TYPES.items()} | {pa.large_string(): "BYTES"}
_TEXT_LENGTH = struct.Struct("<I")


def datatype_of(kind: pa.DataType) -> str:
    return _DATATYPES[kind]


def from_json(text: msgspec.Raw, datatype: str, count: int) -> pa.Array:
    """Read `count` elements from a flat list, or from a list of rows."""
    kind = _arrow_type(datatype)
    if not len(text):
        raise ValueError("it has no data.")
    values = _decoder(datatype).decode(text)
    if values and all(isinstance(row, list) for row in values):
        if len(set(map(len, values))) > 1:
            raise ValueError("its rows differ in length.")
        values = list(chain.from_iterable(values))
    if len(values) != count:
        raise ValueError(f"its shape has {count:,} elements, and its data {len(values):,}.")
    try:
        return pa.array(values, kind)
    except (TypeError, OverflowError, pa.ArrowException):
        raise ValueError(f"not all of its elements fit {datatype}.") from None


def from_binary(data: memoryview, datatype: str, count: int) -> pa.Array:
    kind = _arrow_type(datatype)
    if datatype == "BYTES":
        return pa.array(_texts(data, count), kind)
    dtype = _numpy_type(datatype)
    if len(data) != count * dtype.itemsize:
        raise ValueError(f"its shape takes {count * dtype.itemsize:,} bytes, not {len(data):,}.")
    return pa.array(np.frombuffer(data, dtype).copy())  # the copy is aligned, unlike the body


def to_binary(values: pa.Array) -> bytes:
    if datatype_of(values.type) != "BYTES":
        return values.to_numpy(zero_copy_only=False).tobytes()
    texts = [text.encode() for text in values.to_pylist()]
    return b"".join(_TEXT_LENGTH.pack(len(text)) + text for text in texts)


def _arrow_type(datatype: str) -> pa.DataType:
    if datatype not in TYPES:
        raise ValueError(f"its datatype {datatype!r:.20} is none of {', '.join(TYPES)}.")
    return TYPES[datatype]


def _numpy_type(datatype: str) -> np.dtype:
    return np.dtype(datatype.lower().replace("fp", "float"))


@cache
def _decoder(datatype: str) -> msgspec.json.Decoder:
    element: Any = {"BOOL": bool, "BYTES": str}.get(datatype, int if "INT" in datatype else float)
    return msgspec.json.Decoder(list[element | list[element | None] | None])


def _texts(data: memoryview, count: int) -> list[str]:
    texts: list[str] = []
    end = 0
    while len(texts) < count and end + _TEXT_LENGTH.size <= len(data):
        start = end + _TEXT_LENGTH.size
        end = start + _TEXT_LENGTH.unpack_from(data, end)[0]
        texts.append(str(data[start:end], "utf-8"))
    if len(texts) != count or end != len(data):
        raise ValueError(f"its binary data is not the {count:,} texts that its shape has.")
    return texts
