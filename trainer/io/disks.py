"""Finds the file system that a local folder is on, and its free space."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil


class Disk(NamedTuple):
    """The file system that a folder is on, or will be on."""

    existing: Path  # the folder or, if that is yet to be made, the nearest above it
    free: int  # bytes
    file_system: str  # its type, such as ext4 or nfs


def disk_of(folder: str) -> Disk:
    """Describe the disk under a folder, which need not exist yet."""
    path = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111
    existing = next(path for path in (path, *path.parents) if os.access(path, os.F_OK))
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    above = [existing.resolve(), *existing.resolve().parents]
    file_system = next((mounts[path] for path in above if path in mounts), "unknown")
    return Disk(existing, shutil.disk_usage(existing).free, file_system)
