"""Reads and appends to a run's `metrics.jsonl`, on a disk or in an object store.

An object cannot be appended to. So in a store, new lines are uploaded as hidden part files, which
are merged into `metrics.jsonl` when the log is closed.
"""

import math
import re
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
_HEAD = re.compile(rb'{"step": (\d+), "(\w+)')  # a line's step, and its next key, which is its kind


class MetricsLog(Protocol):
    """An open metrics log. Every failure is an `OSError`."""

    def append(self, line: bytes) -> None:
        """Add a line, which ends in a newline. It may be buffered until `flush`."""

    def flush(self) -> None:
        """Make all lines so far survive a kill of this process."""

    def close(self) -> None:
        """Put all lines in `metrics.jsonl` itself, and leave no parts."""


def read_metrics(folder: Folder) -> bytes:
    """Return the whole log, including the parts that a live or killed run has not merged yet."""
    parts = _parts(folder)
    text = bytearray(folder.read(METRICS) if folder.has(METRICS) else b"")
    for start, name in parts.items():
        if start >= len(text):  # otherwise it has been merged into an earlier part
            with suppress(FileNotFoundError):  # a live run may merge it at any moment
                text += folder.read(name)
    return bytes(text)


def start_metrics(folder: Folder, text: bytes, lock: Lock) -> MetricsLog:
    """Replace the log with `text`, and open it for appending."""
    parts = _parts(folder)
    lock.write(METRICS, text)
    for name in parts.values():
        remove_if_held(folder, name, lock.confirm)
    return _RemoteLog(folder, text, lock) if folder.is_remote else _LocalLog(folder)


def thinned(text: bytes, size: int) -> bytes:
    """Cut a log down to about `size` bytes, of which three quarters are its latest lines.

    Of the others, it keeps the first of each kind in each of some equal ranges of steps. So a chart
    still spans the whole run, however often this is done.
    """
    cut = text.rfind(b"\n", 0, max(len(text) - 3 * size // 4, 0)) + 1
    older = [head for line in text[:cut].splitlines(True) if (head := _HEAD.match(line))]
    steps = 1
    while True:
        first: dict[tuple[int, bytes], bytes] = {}
        for head in older:
            first.setdefault((int(head[1]) // steps, head[2]), head.string)
        kept = b"".join(first.values())
        if len(kept) <= size // 4 or not any(number for number, _ in first):
            return kept + text[cut:]
        steps *= 2


def _parts(folder: Folder) -> dict[int, str]:
    """Return the parts' names in order, keyed by the offset in the log at which each starts."""
    matches = map(METRICS_PART.fullmatch, folder.names())
    return {int(match[1]): match[0] for match in matches if match}


class _LocalLog:
    def __init__(self, folder: Folder) -> None:
        self._path = Path(folder.path(METRICS))

    def append(self, line: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(line)

    def flush(self) -> None:
        """Do nothing, as `append` has handed each line to the kernel."""

    def close(self) -> None:
        """Do nothing, as a local log has no parts."""


class _RemoteLog:
    """Keeps the log in a local temporary file, and uploads its new lines as parts.

    A new part absorbs each preceding one that is at most twice its size, with `metrics.jsonl` as
    the first. So there are few parts, and each line is uploaded O(log n) times.
    """

    def __init__(self, folder: Folder, text: bytes, lock: Lock) -> None:
        self._folder = folder
        self._lock = lock
        self._lines = tempfile.TemporaryFile()  # noqa: SIM115
        self._lines.write(text)
        self._starts = [0]  # the offsets of the parts in the store
        self._uploaded = len(text)  # bytes
        self._tried_at = -math.inf

    def append(self, line: bytes) -> None:
        self._lines.write(line)
        if time.monotonic() - self._tried_at > UPLOAD_SECONDS:
            with suppress(OSError):  # an outage must not stop the run; the next upload catches up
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
        """Upload the log from offset `start` as one part, and remove the parts that it covers."""
        self._lines.seek(start)
        text = self._lines.read()
        try:
            self._lock.write(metrics_part(start) if start else METRICS, text)
        finally:
            self._tried_at = time.monotonic()
        merged = [later for later in self._starts if later > start]
        self._starts = [*(earlier for earlier in self._starts if earlier < start), start]
        self._uploaded = start + len(text)
        for later in merged:
            remove_if_held(self._folder, metrics_part(later), self._lock.confirm)
