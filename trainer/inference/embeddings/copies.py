"""Copies a block of columns between any two memories, with no wait and no temporary.

Between devices, `Tensor.copy_` makes each one's current stream wait for the other's, so sources
would take turns. From the host into a block of columns, it goes through a temporary.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_BY_ADDRESS = 4  # cudaMemcpyDefault: CUDA infers the direction from the pointers


class PitchedMemory(NamedTuple):
    """A block as `cudaMemcpy2D` takes it: `height` rows of `width` bytes, `pitch` bytes apart."""

    address: int
    pitch: int
    width: int
    height: int


def block_of(columns: Tensor) -> PitchedMemory:
    """Describe a view [..., columns] that was cut from the last dimension of a tensor."""
    rows = columns.view(-1, columns.shape[-1])
    size = columns.element_size()
    height, width = rows.shape
    assert rows.stride(1) == 1 or width == 1
    return PitchedMemory(rows.data_ptr(), max(rows.stride(0), width) * size, width * size, height)


def copy_columns(target: Tensor, source: Tensor) -> None:
    """Copy between two such views. A copy to a GPU is only queued, on the current stream."""
    assert (target.shape, target.dtype) == (source.shape, source.dtype)
    if target.is_cpu:
        target.copy_(source)
        return
    to = block_of(target)
    stream = torch.cuda.current_stream().cuda_stream
    if error := _memcpy_2d()(to.address, to.pitch, *block_of(source), _BY_ADDRESS, stream):
        raise torch.cuda.CudaError(error)


def connect(source: torch.device, target: torch.device) -> None:
    """Enable peer access where two GPUs allow it, which torch does at its first copy."""
    torch.zeros(1, device=source).to(target)


@cache
def _memcpy_2d() -> Callable[..., int]:
    major = str(torch.version.cuda).partition(".")[0]
    function = ctypes.CDLL(f"libcudart.so.{major}").cudaMemcpy2DAsync  # torch has loaded it
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    function.argtypes = [pointer, size, pointer, size, size, size, ctypes.c_int, pointer]
    return function
