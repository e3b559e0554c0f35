"""Manages the converted data in a run's own `cache/`, where the user may keep files too.

Files that cannot be read in parallel are converted once, and ordered data is shuffled. Each file
gets a checksum beside it, which detects damage and also marks the file as Shardline's.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

from trainer.data.fingerprint import blocks_of, checksum_of
from trainer.data.sources.arrow_cache import RowCounts
from trainer.io.access import suppress_damage
from trainer.io.folder import PARTIAL, Folder
from trainer.io.outage import storage_threads
from trainer.io.paths import local_path
from trainer.io.run_files import PARTIAL_SUFFIX

CHECKSUM_SUFFIX = ".xxh3"
READERS = 8
ABANDONED_SECONDS = 24 * 3600  # no run that lives leaves a file untouched for so long

_CONVERTED = re.compile(r"[0-9a-f]{32}\.arrow")
_OWN = re.compile(rf"{_CONVERTED.pattern}({re.escape(CHECKSUM_SUFFIX)})?({PARTIAL_SUFFIX})?")


def remove_abandoned(cache: str) -> None:
    """Remove what killed runs have left half written in a cache on a disk, which runs may share."""
    for path in Path(cache).glob(f"*{PARTIAL}") if local_path(cache) else ():
        with suppress(OSError):
            if _OWN.fullmatch(path.name) and time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()


class RunCache:
    """A run's converted files. They survive a stop, so that a resume need not convert again."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def foreign(self) -> list[str]:
        """Return the files that are named like converted data, but are not recognizably that."""
        return [name for name in self._without_checksum() if not self._is_readable(name)]

    def record_checksums(self) -> None:
        """Give each newly converted file its checksum."""

        def record(name: str) -> None:
            if self._is_readable(name):
                self._folder.write(name + CHECKSUM_SUFFIX, self._checksum(name))

        with storage_threads(READERS, "cache") as readers:
            list(readers.map(record, self._without_checksum()))

    def remove_damaged(self) -> list[str]:
        """Remove and return the files that have changed, which are then converted again."""

        def is_damaged(name: str) -> bool:
            if not self._folder.has(name + CHECKSUM_SUFFIX):
                return False
            return self._folder.read(name + CHECKSUM_SUFFIX) != self._checksum(name)

        names = self._converted()
        with storage_threads(READERS, "cache") as readers:
            verdicts = list(readers.map(is_damaged, names))
        damaged = [name for name, verdict in zip(names, verdicts, strict=True) if verdict]
        for name in damaged:
            self._folder.remove(name)
            self._folder.remove(name + CHECKSUM_SUFFIX)
        return damaged

    def remove(self) -> None:
        """Remove the converted data, and the folder if it held nothing else."""
        names = set(filter(_OWN.fullmatch, self._folder.names())) - set(self.foreign())
        for name in names:
            self._folder.remove(name)
        if names:
            self._folder.remove_if_empty()

    def _converted(self) -> list[str]:
        return list(filter(_CONVERTED.fullmatch, self._folder.names()))

    def _without_checksum(self) -> list[str]:
        names = set(self._folder.names())
        converted = filter(_CONVERTED.fullmatch, sorted(names))
        return [name for name in converted if name + CHECKSUM_SUFFIX not in names]

    def _is_readable(self, name: str) -> bool:
        with suppress_damage(ValueError, LookupError, TypeError):
            RowCounts.read(self._folder.path(name))
            return True
        return False

    def _checksum(self, name: str) -> bytes:
        return checksum_of(blocks_of(self._folder.path(name))).encode()
