"""`GrowingTensor`: rows that gain more behind them without moving, on a CPU or a GPU.

So growing copies nothing, needs no room for two versions, and leaves CUDA graphs valid.
"""

import math
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from trainer.runtime.host_memory import mapped_zeros, round_up

# What growing tensors take on each GPU, of which torch's allocator knows nothing.
mapped_bytes = Counter[torch.device]()


class GrowingTensor:
    """Sets aside the addresses of the tensor `whole`. Only rows that `grow` has covered exist."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        size = shape[0] * self._row_bytes
        self._addresses = None
        if device.type == "cpu":
            memory = torch.from_numpy(mapped_zeros(size))
        else:
            self._addresses = _GpuAddresses(size, device)
            memory = torch.as_tensor(self._addresses, device=device)
            memory[: self._addresses.mapped].zero_()
        self._memory = memory
        self.whole = memory.view(dtype).view(shape)

    def grow(self, rows: int) -> Tensor:
        """Return the first `rows`. New ones are zeros, for every stream."""
        if rows > len(self.whole):
            raise torch.OutOfMemoryError
        if self._addresses:
            before = self._addresses.mapped
            self._addresses.map(rows * self._row_bytes)
            self._memory[before : self._addresses.mapped].zero_()
            torch.cuda.current_stream(self._memory.device).synchronize()
        return self.whole[:rows]


class _GpuAddresses:
    """A range of a GPU's virtual addresses, whose first `mapped` bytes have memory behind them."""

    def __init__(self, size: int, device: torch.device) -> None:
        # Only a GPU's worker needs it. It comes with torch.
        from cuda.bindings import driver  # type: ignore[import-untyped]

        torch.cuda.synchronize(device)  # gives this thread the device's context
        self._driver = driver
        self._device = device
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = _checked(driver.cuMemGetAllocationGranularity(self._kind, least))
        reserved = round_up(size, self._page)
        self._start = int(_checked(driver.cuMemAddressReserve(reserved, 0, 0, 0)))
        self._pieces: list[tuple[int, int]] = []  # each one's address and size
        arguments = driver, device, self._start, reserved, self._pieces
        weakref.finalize(self, _free, *arguments).atexit = False
        self.mapped = 0
        self.map(1)  # torch asks the first byte for its device
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._start, False),
            "version": 2,
        }

    def map(self, end: int) -> None:
        size = round_up(end, self._page) - self.mapped
        if size <= 0:
            return
        driver = self._driver
        if torch.cuda.mem_get_info(self._device)[0] < 2 * size:
            torch.cuda.empty_cache()
        address = self._start + self.mapped
        memory = _checked(driver.cuMemCreate(size, self._kind, 0))
        _checked(driver.cuMemMap(address, size, 0, memory, 0))
        _checked(driver.cuMemRelease(memory))  # it now lasts as long as its mapping
        self._pieces.append((address, size))
        self.mapped += size
        mapped_bytes[self._device] += size
        access = driver.CUmemAccessDesc()
        access.location = self._kind.location
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _checked(driver.cuMemSetAccess(address, size, [access], 1))


def _free(
    driver: Any, device: torch.device, start: int, reserved: int, pieces: list[tuple[int, int]]
) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        for address, size in pieces:
            _checked(driver.cuMemUnmap(address, size))
            mapped_bytes[device] -= size
        _checked(driver.cuMemAddressFree(start, reserved))


def _checked(returned: tuple[Any, ...]) -> Any:
    """Return the result of a call to the driver, or raise its error."""
    status, *result = returned
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError
    if status:
        raise RuntimeError(f"CUDA error while mapping memory: {status.name}")
    return result[0] if result else None
