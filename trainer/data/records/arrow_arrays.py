"""Reads Arrow arrays from compiled code, through Arrow's C data interface.

An `array` is the address of an `ArrowArray`, which is a struct of 8-byte fields.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from trainer.runtime.pointers import compiled, copy_bytes, load


class Kind(IntEnum):
    """The type of a column's values, or of those in its lists."""

    INT64 = 0
    INT32 = 1
    INT16 = 2
    INT8 = 3
    UINT64 = 4
    UINT32 = 5
    UINT16 = 6
    UINT8 = 7
    BOOL = 8
    FLOAT64 = 9
    FLOAT32 = 10
    STRING = 11
    LARGE_STRING = 12


@compiled
def length_of(array: int) -> Any:
    return load(array, np.int64)


@compiled
def offset_of(array: int) -> Any:
    return load(array + 16, np.int64)


@compiled
def buffer_of(array: int, index: int) -> Any:
    return load(load(array + 40, np.int64) + 8 * index, np.int64)


@compiled
def child_of(array: int, index: int) -> Any:
    return load(load(array + 48, np.int64) + 8 * index, np.int64)


@compiled
def dictionary_of(array: int) -> Any:
    return load(array + 56, np.int64)


@compiled
def validity_of(array: int) -> Any:
    """Return the address of an array's bitmap of valid values, or 0 if it has no nulls."""
    return buffer_of(array, 0) if load(array + 8, np.int64) else 0


@compiled
def bit_at(bitmap: int, index: int) -> Any:
    return (np.int64(load(bitmap + (index >> 3), np.uint8)) >> (index & 7)) & 1


@compiled
def bound_at(offsets: int, is_large: bool, index: int) -> Any:
    """Return an item of the offsets of lists or strings."""
    if is_large:
        return load(offsets + 8 * index, np.int64)
    return np.int64(load(offsets + 4 * index, np.int32))


@compiled
def read_integers(array: int, kind: int, start: int, count: int, found: np.ndarray) -> None:
    """Read integers or booleans as int64. What a null gives is undefined."""
    data = buffer_of(array, 1)
    start += offset_of(array)
    if kind == Kind.INT64 or kind == Kind.UINT64:
        copy_bytes(found.ctypes.data, data + 8 * start, 8 * count)
    elif kind == Kind.BOOL:
        for n in range(count):
            found[n] = bit_at(data, start + n)
    else:
        # The narrow types come by falling width, first with a sign and then without.
        width_code = kind % 4
        if width_code == Kind.INT32:
            for n in range(count):
                found[n] = load(data + 4 * (start + n), np.int32)
        elif width_code == Kind.INT16:
            for n in range(count):
                found[n] = load(data + 2 * (start + n), np.int16)
        else:
            for n in range(count):
                found[n] = load(data + start + n, np.int8)
        if kind > Kind.UINT64:
            mask = (1 << (64 >> width_code)) - 1
            for n in range(count):
                found[n] &= mask


@compiled
def float_at(data: int, kind: int, index: int) -> Any:
    if kind == Kind.FLOAT64:
        return load(data + 8 * index, np.float64)
    return np.float64(load(data + 4 * index, np.float32))
