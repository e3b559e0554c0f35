"""One interface to a folder on a disk or in an object store.

A file that is written through it appears whole or not at all, and calls to an object store are
retried during an outage.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import fs

from trainer.core.errors import RunError
from trainer.io.access import Denied, NoAccess
from trainer.io.outage import OUTAGE_SECONDS, Outage
from trainer.io.paths import locate, on_store
from trainer.io.scratch import scratch_folder
from trainer.io.version import Version

PARTIAL = ".partial"

T = TypeVar("T")


@dataclass(frozen=True)
class Folder:
    """A local path or a URI. File names within it may contain slashes.

    Every failure is an `OSError`, such as `Outage` or `Denied`.
    """

    location: str | Path
    patience: float = OUTAGE_SECONDS  # seconds to keep retrying an object store that is out

    def __str__(self) -> str:
        return str(self.location).rstrip("/")

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, location=self.path(name))

    @property
    def is_remote(self) -> bool:
        return "://" in str(self)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        return replace(self, location=str(self).rpartition("/")[0])

    def path(self, name: str) -> str:
        return f"{self}/{name}"

    def has(self, name: str) -> bool:
        """Return whether there is a file of this name. A folder does not count."""
        return self._call(self.path(name), lambda system, path: system.get_file_info(path).is_file)

    def is_taken(self, name: str) -> bool:
        """Return whether anything has this name: a file, a folder or even a broken link."""
        if not self.is_remote:
            return os.path.lexists(self.path(name))
        found = self._call(self.path(name), lambda system, path: system.get_file_info(path))
        return bool(found.type != fs.FileType.NotFound)

    def names(self) -> list[str]:
        """Return the sorted names of the files directly in this folder."""
        return sorted(entry.base_name for entry in self._entries() if entry.is_file)

    def sizes(self) -> dict[str, int]:
        """Return the size in bytes of every file at any depth, by its relative name."""

        def list_entries(system: fs.FileSystem, path: str) -> dict[str, int]:
            selector = fs.FileSelector(path, allow_not_found=True, recursive=True)
            files = (entry for entry in system.get_file_info(selector) if entry.is_file)
            return {file.path.removeprefix(f"{path}/"): file.size for file in files}

        return self._call(str(self), list_entries)

    def read(self, name: str) -> memoryview:
        """Return one version of a file, whole, even if it is being replaced."""

        def download(system: fs.FileSystem, path: str) -> memoryview | None:
            with system.open_input_file(path) as file:
                data = np.empty(file.size(), np.uint8).data
                data = data[: file.readinto(data)]
                if not self.is_remote:
                    return data
                # A store is asked for the size, and then for so many bytes of what it has by then.
                now = Version.of_object(system.open_input_file(path))
                return data if now.is_same_object(Version.of_object(file)) else None

        while (whole := self._call(self.path(name), download)) is None:
            pass
        return whole

    def write(self, name: str, data: bytes | memoryview) -> None:
        def upload(system: fs.FileSystem, path: str) -> None:
            with system.open_output_stream(path, compression=None) as file:
                file.write(data)

        if self.is_remote:
            return self._call(self.path(name), upload)
        with self.making(name) as partial:
            partial.write_bytes(data)

    @contextmanager
    def making(self, name: str) -> Iterator[Path]:
        """Yield a local path to write to, which becomes the file `name` if the block succeeds.

        By then the file is synced or uploaded, so it survives a power cut.
        """
        if self.is_remote:
            with scratch_folder() as scratch:
                partial = scratch / "file"
                yield partial
                # `fs.copy_files` would return as if all were well after a failed upload.
                with pa.memory_map(str(partial)) as file:
                    self.write(name, file.read_buffer())
            return
        target = Path(self.path(name))
        _make_folder(target.parent)
        partial = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
        try:
            yield partial
            sync(partial)
            partial.replace(target)
            sync(target.parent)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(self.path(name), lambda system, path: system.delete_file(path))

    def rename(self, name: str, new_name: str) -> None:
        attempts = count()

        def move(system: fs.FileSystem, path: str) -> None:
            _, target = locate(self.path(new_name))
            is_repeated = next(attempts) > 0
            # An earlier attempt may have moved it, and only the answer have been lost.
            if not is_repeated or system.get_file_info(path).is_file:
                system.move(path, target)
            elif not system.get_file_info(target).is_file:
                raise FileNotFoundError(path)

        self._call(self.path(name), move)

    def remove_if_empty(self) -> None:
        if not self.is_remote:
            with suppress(OSError):  # it is not empty, not there, or a link
                Path(self.location).rmdir()
        elif not self._entries():
            with suppress(FileNotFoundError):
                self._call(str(self), lambda system, path: system.delete_dir(path))

    def _entries(self) -> list[fs.FileInfo]:
        def list_entries(system: fs.FileSystem, path: str) -> list[fs.FileInfo]:
            if system.get_file_info(path).type != fs.FileType.Directory:
                return []
            return list(system.get_file_info(fs.FileSelector(path)))

        return self._call(str(self), list_entries)

    def _call(self, location: str, operation: Callable[[fs.FileSystem, str], T]) -> T:
        return on_store(location, operation, self.patience)


def reason(error: OSError) -> str:
    """Return an error's message with no errno or final period, to be part of a sentence."""
    return (error.strerror or str(error)).rstrip(".")


def failure(what: str, error: OSError, kind: type[Exception] = RunError) -> Exception:
    """Return the error to show the user for a failed file operation, by default of class `kind`.

    An outage is never the user's mistake and refused credentials always are, whatever `kind` is.
    """
    if isinstance(error, Outage | Denied):
        kind = RunError if isinstance(error, Outage) else NoAccess
    return kind(f"{what}: {reason(error)}.")


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
