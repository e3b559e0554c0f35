"""A run's `metrics.jsonl`, which grows by a line at a time, on a disk or in an object store."""

import math
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from trainer.io.folder import Folder
from trainer.io.lock import Lock, remove_if_held
from trainer.io.run_files import METRICS, METRICS_PART, metrics_part

UPLOAD_SECONDS = 10
MIN_PART_BYTES = 2**16


class MetricsLog(Protocol):
    """Whatever fails raises an OSError."""

    def append(self, line: bytes) -> None: ...

    def flush(self) -> None:
        """Make all lines outlast a kill."""

    def close(self) -> None:
        """Leave all lines in `metrics.jsonl` itself."""


def read_metrics(folder: Folder) -> bytes:
    """Return all lines, with those of the parts that a live or killed run has beside the file."""
    parts = _parts(folder)
    text = bytearray(folder.read(METRICS) if folder.has(METRICS) else b"")
    for start, name in parts.items():
        if start >= len(text):  # or an earlier part has taken it in
            with suppress(FileNotFoundError):  # which a live run may do at any moment
                text += folder.read(name)
    return bytes(text)


def start_metrics(folder: Folder, text: bytes, lock: Lock) -> MetricsLog:
    """Replace the log with `text`."""
    parts = _parts(folder)
    lock.write(METRICS, text)
    for name in parts.values():
        remove_if_held(folder, name, lock.confirm)
    return _Uploaded(folder, text, lock) if folder.is_remote else _Appended(folder)


def _parts(folder: Folder) -> dict[int, str]:
    """Return the parts in their order, by the byte of the log at which each starts."""
    matches = map(METRICS_PART.fullmatch, folder.names())
    return {int(match[1]): match[0] for match in matches if match}


class _Appended:
    def __init__(self, folder: Folder) -> None:
        self._path = Path(folder.path(METRICS))

    def append(self, line: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(line)

    def flush(self) -> None:
        """The kernel has them already."""

    def close(self) -> None:
        """They are there already."""


class _Uploaded:
    """An object cannot be appended to, so new lines go up as a part of their own.

    A part takes in each one before it that is not over twice its size, `metrics.jsonl` being the
    first. So there are few parts, and a line goes up a number of times that grows with the
    logarithm of the run's length.
    """

    def __init__(self, folder: Folder, text: bytes, lock: Lock) -> None:
        self._folder = folder
        self._lock = lock
        self._lines = tempfile.TemporaryFile()  # noqa: SIM115
        self._lines.write(text)
        self._starts = [0]  # of the parts in the store
        self._uploaded = len(text)
        self._tried_at = -math.inf

    def append(self, line: bytes) -> None:
        self._lines.write(line)
        if time.monotonic() - self._tried_at > UPLOAD_SECONDS:
            with suppress(OSError):  # an outage is no reason to stop; the next upload makes up
                self.flush()

    def flush(self) -> None:
        start = self._uploaded
        end = self._lines.tell()
        if start == end:
            return
        for earlier in reversed(self._starts):
            if start - earlier > max(2 * (end - start), MIN_PART_BYTES):
                break
            start = earlier
        self._upload_from(start)

    def close(self) -> None:
        with self._lines:
            if self._starts != [0] or self._uploaded < self._lines.tell():
                self._upload_from(0)

    def _upload_from(self, start: int) -> None:
        self._lines.seek(start)
        text = self._lines.read()
        try:
            self._lock.write(metrics_part(start) if start else METRICS, text)
        finally:
            self._tried_at = time.monotonic()
        taken_in = [later for later in self._starts if later > start]
        self._starts = [*(earlier for earlier in self._starts if earlier < start), start]
        self._uploaded = start + len(text)
        for later in taken_in:
            remove_if_held(self._folder, metrics_part(later), self._lock.confirm)
