"""Detects that a file has changed, from its metadata and without reading it."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.io.paths import local_path, on_store, reading


@dataclass(frozen=True)
class Version:
    """A file's size, time and tag, as one machine saw them."""

    bytes: int
    modified: int  # nanoseconds since 1970
    # An object's ETag. On a disk it is the ctime, which `cp -p` and `touch` cannot set back.
    tag: str
    inode: int = field(default=0, repr=False, compare=False)
    host: str = field(default_factory=socket.gethostname, repr=False, compare=False)
    seen_at: int = field(default_factory=time.time_ns, repr=False, compare=False)

    @classmethod
    def of(cls, path: str) -> Self:
        """Return the current version of a file or an object."""
        with reading(path):
            if local := local_path(path):
                status = local.stat()
                return cls(
                    bytes=status.st_size,
                    modified=status.st_mtime_ns,
                    tag=str(status.st_ctime_ns),
                    inode=status.st_ino,
                )
            return on_store(path, lambda system, key: cls.of_object(system.open_input_file(key)))

    @classmethod
    def of_object(cls, handle: pa.NativeFile) -> Self:
        """Return the version that an object had when it was opened. This takes no request."""
        metadata = {key: value.decode() for key, value in handle.metadata().items()}
        modified = datetime.fromisoformat(metadata.get("Last-Modified", "1970-01-01T00:00Z"))
        return cls(handle.size(), int(modified.timestamp()) * 10**9, metadata.get("ETag", ""))

    def is_same_object(self, current: "Version") -> bool:
        """Compare two versions of an object by size, and by ETag or, if there is none, by time."""
        is_alike = current.tag == self.tag if self.tag else current.modified == self.modified
        return is_alike and current.bytes == self.bytes

    def holds_for(self, path: str) -> bool:
        """Return whether the file is still the one that was seen."""
        with suppress(OSError):  # a short way for the usual case, as this is asked for every piece
            status = os.stat(path)  # noqa: PTH116
            seen = self.bytes, self.modified, self.inode
            if (status.st_size, status.st_mtime_ns, status.st_ino) == seen:
                return True
        current = Version.of(path)
        if not local_path(path):
            return self.is_same_object(current)
        if current.bytes != self.bytes:
            return False
        if current.host != self.host and int(current.tag) < self.seen_at:
            return True  # this node may have a copy of its own, with other times
        # The tag alone also changes with a file's permissions, and the inode alone on some mounts.
        is_replaced = current.tag != self.tag and current.inode != self.inode
        return current.modified == self.modified and not is_replaced

    def check(self, path: str) -> None:
        """Raise `UserError` if the file has changed since this version was seen."""
        if not self.holds_for(path):
            raise changed(path)


def changed(path: str) -> UserError:
    return UserError(
        f"{path} has changed since the command began, so no more of it is read. Run the command "
        "again. To resume a run, put the file back as it was."
    )
