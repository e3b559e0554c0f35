"""Host memory that takes RAM only as it is used, and that a GPU can access in place (UVA).

It backs the host tier, the disk tier's scratch pad and the staging buffer of checkpoints.
"""

import weakref

import numpy as np
import torch

from trainer.core.errors import RunError

HUGE_PAGE = 2**21


def aligned_zeros(size: int, alignment: int) -> np.ndarray:
    """Return `size` zero bytes at an aligned address, which take no RAM until they are written.

    numpy asks for huge pages for large arrays, which spares a GPU most address translations.
    """
    whole = np.zeros(size + alignment, np.uint8)
    return whole[-whole.ctypes.data % alignment :][:size]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class HostMemory:
    """A float32 array `records` [capacity + 1, floats] that is pinned piece by piece, on demand.

    Records count from 1, as users of the array take index 0 to mean none. A GPU may access only the
    records that `pin` has covered.
    """

    def __init__(self, capacity: int, floats: int, device: torch.device) -> None:
        self.capacity = capacity
        self._device = device
        self._record_bytes = 4 * floats
        size = (capacity + 1) * self._record_bytes
        self._bytes = aligned_zeros(round_up(size, HUGE_PAGE), HUGE_PAGE)
        self.records = torch.from_numpy(self._bytes[:size].view(np.float32)).view(-1, floats)
        self._pinned_bytes = 0
        self._pinned: list[np.ndarray] = []
        weakref.finalize(self, _unpin, self._pinned, device).atexit = False

    @property
    def is_pinned(self) -> bool:
        """Whether the device can access every record, as a CPU always can."""
        return self._device.type == "cpu" or self._pinned_bytes == len(self._bytes)

    def pin(self, last: int) -> None:
        """Pin the records up to index `last`. That is slow, so it adds at least a quarter."""
        needed = (min(last, self.capacity) + 1) * self._record_bytes
        if self.is_pinned or needed <= self._pinned_bytes:
            return
        wanted = min(max(needed, self._pinned_bytes * 5 // 4), self.records.nbytes)
        piece = self._bytes[self._pinned_bytes : round_up(wanted, HUGE_PAGE)]
        error = torch.cuda.cudart().cudaHostRegister(piece.ctypes.data, len(piece), 0)
        if int(error):
            raise RunError(
                f"Cannot pin {wanted / 1e9:,.1f} GB of RAM for rows: "
                f"{torch.cuda.CudaError(error)}. Free some RAM, or use `storage: disk`."
            )
        self._pinned.append(piece)
        self._pinned_bytes += len(piece)


def _unpin(pieces: list[np.ndarray], device: torch.device) -> None:
    """The garbage collector may call this on any thread, whatever its current device is."""
    for piece in pieces:
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(piece.ctypes.data)
