"""A folder on a disk or in an object store, in which a file appears whole or not at all."""

import os
import tempfile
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

PARTIAL = ".partial"

T = TypeVar("T")


@dataclass(frozen=True)
class Folder:
    """Names may have slashes. Whatever fails raises an OSError, such as `Outage` or `Denied`."""

    location: str | Path
    patience: float = OUTAGE_SECONDS  # with an object store that does not answer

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
        return self._on(self.path(name), lambda system, path: system.get_file_info(path).is_file)

    def is_taken(self, name: str) -> bool:
        """Return whether anything has this name: a file, a folder or even a broken link."""
        if not self.is_remote:
            return os.path.lexists(self.path(name))
        found = self._on(self.path(name), lambda system, path: system.get_file_info(path))
        return bool(found.type != fs.FileType.NotFound)

    def names(self) -> list[str]:
        """Return the files that lie directly in it."""
        return sorted(entry.base_name for entry in self._entries() if entry.is_file)

    def sizes(self) -> dict[str, int]:
        """Return the bytes of every file, at any depth."""

        def listed(system: fs.FileSystem, path: str) -> dict[str, int]:
            found = system.get_file_info(fs.FileSelector(path, True, recursive=True))
            return {x.path.removeprefix(f"{path}/"): x.size for x in found if x.is_file}

        return self._on(str(self), listed)

    def read(self, name: str) -> memoryview:
        def download(system: fs.FileSystem, path: str) -> memoryview:
            with system.open_input_file(path) as file:
                data = np.empty(file.size(), np.uint8).data
                return data[: file.readinto(data)]

        return self._on(self.path(name), download)

    def write(self, name: str, data: bytes | memoryview) -> None:
        def upload(system: fs.FileSystem, path: str) -> None:
            with system.open_output_stream(path, compression=None) as file:
                file.write(data)

        if self.is_remote:
            return self._on(self.path(name), upload)
        with self.making(name) as partial:
            partial.write_bytes(data)

    @contextmanager
    def making(self, name: str) -> Iterator[Path]:
        """Yield a local path to write to. Then the file gets its name, and outlasts a power cut."""
        if self.is_remote:
            with tempfile.TemporaryDirectory() as scratch:
                yield (partial := Path(scratch, "file"))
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
            self._on(self.path(name), lambda system, path: system.delete_file(path))

    def rename(self, name: str, new_name: str) -> None:
        attempts = count()

        def move(system: fs.FileSystem, path: str) -> None:
            target = locate(self.path(new_name))[1]
            is_repeated = next(attempts) > 0
            # An earlier attempt may have moved it, and only the answer have been lost.
            if not is_repeated or system.get_file_info(path).is_file:
                system.move(path, target)
            elif not system.get_file_info(target).is_file:
                raise FileNotFoundError(path)

        self._on(self.path(name), move)

    def remove_if_empty(self) -> None:
        if not self.is_remote:
            with suppress(OSError):  # it is not empty, not there, or a link
                Path(self.location).rmdir()
        elif not self._entries():
            with suppress(FileNotFoundError):
                self._on(str(self), lambda system, path: system.delete_dir(path))

    def _entries(self) -> list[fs.FileInfo]:
        def listed(system: fs.FileSystem, path: str) -> list[fs.FileInfo]:
            if system.get_file_info(path).type != fs.FileType.Directory:
                return []
            return list(system.get_file_info(fs.FileSelector(path)))

        return self._on(str(self), listed)

    def _on(self, location: str, operation: Callable[[fs.FileSystem, str], T]) -> T:
        return on_store(location, operation, self.patience)


def reason(error: OSError) -> str:
    return (error.strerror or str(error)).rstrip(".")


def failure(what: str, error: OSError, kind: type[Exception] = RunError) -> Exception:
    """Return the error to show. An outage is never the user's mistake, and a wrong key always."""
    if isinstance(error, Outage | Denied):
        kind = RunError if isinstance(error, Outage) else NoAccess
    return kind(f"{what}: {reason(error)}.")


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
