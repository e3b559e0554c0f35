"""Temporary folders that do not pile up when their processes are killed.

Each is locked for as long as its process needs it. Whoever makes one removes those with no lock.
"""

import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a new folder in the temporary one, and remove it afterwards."""
    # Machines may share the temporary folder, and NFS shows a folder's lock only to its own.
    prefix = f"shardline-scratch-{zlib.crc32(socket.gethostname().encode()):08x}-"
    for abandoned in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with suppress(OSError), _locking(abandoned) as is_locked:
            if is_locked:
                shutil.rmtree(abandoned)
    new = Path(tempfile.mkdtemp())
    with _locking(new) as is_locked:
        # Only a locked folder gets the name by which others would remove it.
        folder = new.rename(new.with_name(prefix + new.name)) if is_locked else new
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locking(folder: Path) -> Iterator[bool]:
    """Yield False if another has the lock, or the file system has no locks."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        is_locked = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)
