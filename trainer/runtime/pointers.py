"""Raw memory access and 64-bit hashing, for Numba's kernels. An address is an int64."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from trainer.core.hashing import GOLDEN, MIX_LAST_SHIFT, MIX_ROUNDS

# A function that only kernels call. It may not allocate, and so counts no references to arrays.
compiled: Any = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, _nrt=False)

SIGNED_GOLDEN = np.uint64(GOLDEN).view(np.int64)
(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2) = np.array(MIX_ROUNDS, np.uint64)

_LINE_BYTES = 64
_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


def kernel(function: Callable[..., Any]) -> Any:
    """Make a function that may return arrays, and that Python may call. It is compiled only once.

    It may use only the constants of its folder and of the hash, as a change to others is missed.
    """
    dispatcher = njit(nogil=True, error_model="numpy")(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # neither its folder nor the home is writable, so each process compiles
        return dispatcher
    # Numba would watch only the function's own file, and keep stale code of those that it calls.
    dispatcher._cache._cache_file._source_stamp = _stamp(Path(function.__code__.co_filename).parent)
    return dispatcher


@cache
def _stamp(folder: Path) -> int:
    sources = [Path(__file__), *sorted(folder.glob("*.py"))]
    return xxhash.xxh3_64_intdigest(b"".join(path.read_bytes() for path in sources))


def _load(_: Any, address: Any, dtype: Any) -> Any:
    """`load(address, np.int32)` returns the value there, which need not be aligned."""
    kind = dtype.instance_type

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        source = builder.inttoptr(arguments[0], context.get_value_type(kind).as_pointer())
        return builder.load(source, align=1)

    return kind(types.int64, dtype), generate


def _store(_: Any, address: Any, value: Any) -> Any:
    """`store(address, value)` writes as many bytes as the value's type has."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        target = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        builder.store(arguments[1], target, align=1)

    return types.void(types.int64, value), generate


def _pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.float32)[n]` is the nth value from there, which must be aligned.

    LLVM uses vector instructions for loops over such values, and often not for `load` and `store`.
    """
    kind = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate


def _copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """`copy_bytes(target, source, size)` is memmove."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        to, of = (builder.inttoptr(address, _BYTES) for address in arguments[:2])
        cgutils.raw_memmove(builder, to, of, arguments[2], itemsize=1)

    return types.void(types.int64, types.int64, types.int64), generate


def _prefetch(_: Any, address: Any) -> Any:
    """`prefetch(address)` starts to bring a cache line in. It never faults."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for_reading, into_all_levels, as_data = _INT32(0), _INT32(3), _INT32(1)
        line = builder.inttoptr(arguments[0], _BYTES)
        builder.call(function, [line, for_reading, into_all_levels, as_data])

    return types.void(types.int64), generate


def _high_product(_: Any, first: Any, second: Any) -> Any:
    """`high_product(a, b)` returns the upper 64 bits of the product of two unsigned words."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(word, wide) for word in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.int64(types.int64, types.int64), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
pointer: Any = intrinsic(_pointer)
copy_bytes: Any = intrinsic(_copy_bytes)
prefetch: Any = intrinsic(_prefetch)
high_product: Any = intrinsic(_high_product)


@compiled
def prefetch_range(start: int, stop: int) -> None:
    for line in range(start // _LINE_BYTES * _LINE_BYTES, stop, _LINE_BYTES):
        prefetch(line)


@compiled
def mix(word: Any) -> Any:
    """`trainer.core.hashing.mix`, for one int64."""
    bits = np.uint64(word)
    bits = (bits ^ (bits >> _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _FACTOR_2
    return np.int64(bits ^ (bits >> np.uint64(MIX_LAST_SHIFT)))
