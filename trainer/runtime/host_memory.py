"""Host memory that takes RAM only as it is used, and that a GPU can access in place (UVA).

It backs the host tier, the disk tier's scratch pad and the staging buffer of checkpoints.
"""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch

from trainer.core.errors import RunError

HUGE_PAGE = 2**21
MAPPED_BYTES = 2**20
# Without it, Linux counts untouched pages too, and may refuse to fork.
MAP_NORESERVE = 0x4000


def mapped_zeros(size: int, huge_pages: bool = True) -> np.ndarray:
    """Return `size` zero bytes, which take RAM only from their first write until they are freed.

    With `huge_pages`, they may take it 2 MiB at a time.
    """
    if size < MAPPED_BYTES:
        return np.zeros(size, np.uint8)
    # malloc would keep outgrown arrays of up to 32 MiB, and no later one would fit in their place.
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
    except OSError as error:
        raise RunError(
            f"Cannot set aside {size / 1e9:,.1f} GB of addresses for rows: {error.strerror}. Lift "
            "`ulimit -v`, set vm.overcommit_memory to 0, or give each table `rows`."
        ) from None
    with suppress(OSError):  # a kernel may have none; they spare a GPU most address translations
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def aligned_zeros(size: int, alignment: int) -> np.ndarray:
    """Like `mapped_zeros`, at an aligned address."""
    whole = mapped_zeros(size + alignment)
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
        # A new thread's device is the first, on which this would make every worker a context.
        with torch.cuda.device(self._device):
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
