"""A worker's memory: how much it uses, how much its node allows, and when it is given back.

`MemoryUsage` feeds the `memory/` metrics, and `node_ram` gives the planner its budget.
"""

import ctypes
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

from trainer.core import stalls
from trainer.runtime.growing_tensor import mapped_bytes

# Above `memory.high`, a process that cannot swap is slowed to a halt.
_LIMIT_FILES = "memory.max", "memory.high", "memory.limit_in_bytes"
# The options of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

# The most that torch has held on each GPU in any reading since `synchronize_and_release`.
_peak_reserved = Counter[torch.device]()


@dataclass(frozen=True)
class MemoryUsage:
    """Bytes in use on one worker. A CPU worker has only `resident`.

    Adding two gives the larger of each size, and the sum of their retries.
    """

    resident: int
    allocated: int | None = None  # the peak since the last reading, as is `reserved`
    reserved: int | None = None
    retries: int = 0  # how often an allocation had to wait for the cache to be emptied

    @classmethod
    def read(cls, device: torch.device) -> Self:
        """Measure this process, and reset the device's peaks for the next reading."""
        resident = psutil.Process().memory_info().rss
        if device.type == "cpu":
            return cls(resident)
        stats = torch.accelerator.memory_stats(device)
        torch.accelerator.reset_peak_memory_stats(device)
        _peak_reserved[device] = max(_peak_reserved[device], stats["reserved_bytes.all.peak"])
        allocated = stats["allocated_bytes.all.peak"] + mapped_bytes[device]
        reserved = stats["reserved_bytes.all.peak"] + mapped_bytes[device]
        return cls(resident, allocated, reserved, stats["num_alloc_retries"])

    def __add__(self, other: "MemoryUsage") -> "MemoryUsage":
        return MemoryUsage(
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
    """Return the machine's whole RAM or, in a container or a Slurm job, its limit."""
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])


def total_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return node_ram()
    return torch.cuda.get_device_properties(device).total_memory


def free_memory(device: torch.device) -> int:
    """Return the bytes that no tensor and no other process has. Those in torch's cache count."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def peak_above_present(device: torch.device) -> int:
    """Return how much more torch has held since `synchronize_and_release` than its tensors now do.

    It keeps no such count on a CPU, which gets 0.
    """
    if device.type == "cpu":
        return 0
    peak = max(_peak_reserved[device], torch.cuda.max_memory_reserved(device))
    return peak - torch.cuda.memory_allocated(device)


def cgroup_limits(root: Path) -> list[int]:
    """Return the memory limits of this process's cgroup and its ancestors, in bytes.

    `root` is the folder that holds `proc` and `sys`.
    """
    limits = []
    for folder in _memory_cgroups(root):
        limits += [_read(folder / name).strip() for name in _LIMIT_FILES]
        # cgroup v1 also reports the limit of ancestors that a container cannot see.
        limits += re.findall(r"hierarchical_memory_limit (\d+)", _read(folder / "memory.stat"))
    return [int(limit) for limit in limits if limit.isdigit()]


def _memory_cgroups(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, as far as they are mounted."""
    own = {}  # this process's cgroup, by the type of the file system
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = Path(path)
        elif "memory" in controllers.split(","):
            own["cgroup"] = Path(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind not in own or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container without a cgroup namespace mounts only its own part of the tree.
        top, mount_point = map(_unescaped, mount.split(" ")[3:5])
        if own[kind].is_relative_to(top):
            below = own[kind].relative_to(top)
            yield from (root / mount_point.lstrip("/") / path for path in (below, *below.parents))


def _unescaped(path: str) -> str:
    """Decode a path from mountinfo, which writes a space or a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _read(path: Path) -> str:
    """Return a file's text, or '' if it cannot be read.

    Each cgroup has only some of the files, and a sandbox may hide any.
    """
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def keep_freed_memory() -> None:
    """Stop glibc from returning a step's temporaries to the kernel, only to fault them in again.

    Blocks of 32 MiB or more still go back at once. The padding is as large as a thread's whole
    heap, which would otherwise be unmapped when empty.
    """
    sizes = {_M_MMAP_THRESHOLD: 2**25, _M_TOP_PAD: 2**26, _M_TRIM_THRESHOLD: 2**27}
    for option, size in sizes.items():
        ctypes.CDLL(None).mallopt(option, size)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def synchronize_and_release(device: torch.device) -> None:
    """Wait for the device, release its cached memory, and reset its peaks.

    Call this after work outside the pipeline. The pipeline's streams do not wait for that work, and
    cannot reuse the memory that it has freed, as cached blocks belong to one stream.
    """
    if device.type != "cpu":
        with stalls.timed("a wait for the GPU"):
            synchronize(device)
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats(device)
        _peak_reserved[device] = 0
