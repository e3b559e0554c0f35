"""How much memory a worker takes."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


@dataclass(frozen=True)
class Usage:
    """In bytes, on one worker or on the fullest of several. A CPU has only `resident`."""

    resident: int
    allocated: int | None = None  # the peak since the last reading, as is `reserved`
    reserved: int | None = None
    retries: int = 0  # how often an allocation had to wait for the cache to be emptied

    @classmethod
    def read(cls, device: torch.device) -> Self:
        resident = psutil.Process().memory_info().rss
        if device.type == "cpu":
            return cls(resident)
        stats = torch.accelerator.memory_stats(device)
        torch.accelerator.reset_peak_memory_stats(device)
        allocated, reserved = stats["allocated_bytes.all.peak"], stats["reserved_bytes.all.peak"]
        return cls(resident, allocated, reserved, stats["num_alloc_retries"])

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            max(self.resident, other.resident),
            self.allocated and max(self.allocated, other.allocated or 0),
            self.reserved and max(self.reserved, other.reserved or 0),
            self.retries + other.retries,
        )

    def metrics(self) -> dict[str, float]:
        metrics = {"resident_gb": self.resident / 1e9}
        if self.allocated is None or self.reserved is None:
            return metrics
        on_device = {"allocated_gb": self.allocated / 1e9, "reserved_gb": self.reserved / 1e9}
        return metrics | on_device | {"allocator_retries": self.retries}


def node_ram() -> int:
    """Return the machine's whole RAM or, in a container, its limit."""
    limits = (path.read_text().strip() for path in map(Path, _LIMITS) if path.exists())
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def keep_freed_memory() -> None:
    """Stop glibc from giving a step's temporaries back, only to fault each page in again.

    Blocks of 32 MiB or more still go back at once. The padding is a thread's whole heap, which
    would otherwise be unmapped when empty.
    """
    sizes = {_M_MMAP_THRESHOLD: 2**25, _M_TOP_PAD: 2**26, _M_TRIM_THRESHOLD: 2**27}
    for option, size in sizes.items():
        ctypes.CDLL(None).mallopt(option, size)


def settle(device: torch.device) -> None:
    """End a spell of work outside the lanes, which neither wait for it nor get what it freed."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats(device)
