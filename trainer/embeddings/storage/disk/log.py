"""The disk tier's file: a log that is written in whole segments, and read a record at a time.

Rewriting a record in place would cost a read and a write of its page. Here it is appended, and its
old copy is dead. Once half the file is dead, it is compacted as it goes: each new segment starts
with the live records of the emptiest one, which is then freed.

A key-value store such as RocksDB or LMDB is several times slower for reading and writing back rows.
"""

import errno
import fcntl
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from trainer.core.errors import RunError, UserError
from trainer.embeddings.storage.disk.aio import PAGE, read_records
from trainer.embeddings.storage.disk.copy import copy_rows
from trainer.embeddings.storage.disk.index import MAX_LOCATION
from trainer.runtime.host_memory import aligned_zeros, round_up

SEGMENT_BYTES = 2**21
SPARE_SEGMENTS = 2


class Directory(Protocol):
    """Knows where a `Log` has each key's record."""

    def positions_of(self, keys: np.ndarray) -> np.ndarray:
        """Return 0 for a key that has no live record."""

    def set_positions(self, keys: np.ndarray, positions: np.ndarray) -> None: ...


class Log:
    """Stores a record of `floats` for each key, and keeps its position in a `Directory`.

    Positions count records from 1. The open segment is in memory until it is full.
    """

    def __init__(self, folder: str | None, floats: int, directory: Directory) -> None:
        self.file = _open(folder)
        self._directory = directory
        weakref.finalize(self, os.close, self.file)
        # Each record carries its key, which compaction needs and which exposes a bad read.
        self._type = np.dtype([("floats", "f4", floats), ("key", "i8")])
        self._size = max(SEGMENT_BYTES, round_up(self._type.itemsize, PAGE))
        self.per_segment = self._size // self._type.itemsize
        self._buffer = aligned_zeros(self._size, PAGE)
        self._open = 0  # the segment that is in the buffer
        self._filled = 0  # its records so far
        self._live = np.zeros(1, np.int64)  # the number of live records in each segment
        # Segments that a read-ahead may still be reading, each with the last batch that might.
        self._emptied: dict[int, int] = {}
        self._free: list[int] = []
        self._last_planned = 0  # these two are batches
        self._last_read = 0
        self._bytes_read = 0
        self._bytes_written = 0

    @property
    def bytes(self) -> int:
        return os.fstat(self.file).st_size

    def take_bytes_moved(self) -> tuple[int, int]:
        """Return the bytes read and written since the last call.

        Those of `scan`, and of direct calls to `read_file`, are not counted.
        """
        moved = self._bytes_read, self._bytes_written
        self._bytes_read = 0
        self._bytes_written = 0
        return moved

    def in_file(self, positions: np.ndarray) -> np.ndarray:
        """Return a mask of the positions that are on disk, and not in the open segment."""
        return (positions > 0) & ((positions - 1) // self.per_segment != self._open)

    def keep_for(self, batch: int) -> None:
        """Keep all positions that are now `in_file` readable, until `recycle(batch)`."""
        self._last_planned = batch

    def recycle(self, batch: int) -> None:
        """Note that the reads up to this batch are done."""
        self._last_read = batch

    def read_file(
        self, keys: np.ndarray, positions: np.ndarray, out: np.ndarray, to: np.ndarray
    ) -> int:
        """Read the keys' rows at these `in_file` positions into `out[to]`. Return the bytes read.

        This is the only method that may run concurrently with the others.
        """

        def take(at: np.ndarray, data: np.ndarray) -> None:
            records = data.view(self._type)[:, 0]
            if (records["key"] != keys[at]).any():
                raise _corrupt()
            copy_rows(out, to[at], records["floats"], np.arange(len(at)))

        segments, within = np.divmod(positions - 1, self.per_segment)
        offsets = segments * self._size + within * self._type.itemsize
        return read_records(self.file, offsets, self._type.itemsize, take)

    def read(
        self, keys: np.ndarray, positions: np.ndarray, out: np.ndarray, to: np.ndarray
    ) -> None:
        """Like `read_file`, for positions in the file or in the open segment."""
        on_disk = self.in_file(positions)
        self._bytes_read += self.read_file(keys[on_disk], positions[on_disk], out, to[on_disk])
        within = (positions[~on_disk] - 1) % self.per_segment
        copy_rows(out, to[~on_disk], self._records(self._buffer)["floats"], within)

    def release(self, positions: np.ndarray) -> None:
        """Mark records as dead, skipping zeros. The directory must forget them too."""
        np.subtract.at(self._live, (positions[positions > 0] - 1) // self.per_segment, 1)

    def append(self, keys: np.ndarray, source: np.ndarray, of: np.ndarray) -> None:
        """Add the rows `source[of]`, whose keys have no live record."""
        while len(keys):
            if self._filled == self.per_segment:
                self._next_segment()
            count = min(self.per_segment - self._filled, len(keys))
            records = self._records(self._buffer)
            to = np.arange(self._filled, self._filled + count)
            records["key"][to] = keys[:count]
            copy_rows(records["floats"], to, source, of[:count])
            self._directory.set_positions(keys[:count], self._positions(self._open)[to])
            self._filled += count
            self._live[self._open] += count
            keys = keys[count:]
            of = of[count:]

    def segments_of(self, positions: np.ndarray) -> list[int]:
        segments: list[int] = np.unique((positions - 1) // self.per_segment).tolist()
        return segments

    def scan(self, segments: Iterable[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield all live (keys, floats) of each segment."""
        buffer = aligned_zeros(self._size, PAGE)
        for segment in segments:
            if segment == self._open:
                records = self._living(segment, self._records(self._buffer)[: self._filled])
            else:
                records = self._load(segment, buffer)
            yield records["key"].copy(), records["floats"]

    def _next_segment(self) -> None:
        """Write the full segment out and open another, compacting into it if need be."""
        if (len(self._live) + 1) * self.per_segment > MAX_LOCATION:
            raise RunError(
                f"A worker's disk tables of one width may store {MAX_LOCATION // 2:,} rows. "
                "Add workers."
            )
        written = 0
        while written < self._size:
            at = self._open * self._size + written
            written += os.pwrite(self.file, self._buffer[written:].data, at)
        self._bytes_written += written

        self._free += [x for x, batch in self._emptied.items() if batch <= self._last_read]
        self._emptied = {x: batch for x, batch in self._emptied.items() if batch > self._last_read}
        in_use = np.delete(np.arange(len(self._live)), [*self._free, *self._emptied])
        if not self._free:
            self._free = [len(self._live)]
            self._live = np.append(self._live, 0)
        self._open = self._free.pop()
        self._filled = 0
        if len(in_use) >= 2 * self._live.sum() / self.per_segment + SPARE_SEGMENTS:
            emptiest = int(in_use[self._live[in_use].argmin()])
            self._emptied[emptiest] = self._last_planned
            if self._live[emptiest]:
                kept = self._load(emptiest, self._buffer)
                self._bytes_read += self._size
                self._live[emptiest] = 0
                self.append(kept["key"].copy(), kept["floats"], np.arange(len(kept)))

    def _load(self, segment: int, buffer: np.ndarray) -> np.ndarray:
        if os.preadv(self.file, [buffer.data], segment * self._size) < self._size:
            raise _corrupt()
        return self._living(segment, self._records(buffer))

    def _living(self, segment: int, records: np.ndarray) -> np.ndarray:
        """Return a copy of those of a segment's records that the directory still points to."""
        positions = self._directory.positions_of(records["key"].copy())
        living = records[positions == self._positions(segment)[: len(records)]]
        if len(living) != self._live[segment]:
            raise _corrupt()
        return living

    def _records(self, buffer: np.ndarray) -> np.ndarray:
        return buffer[: self.per_segment * self._type.itemsize].view(self._type)

    def _positions(self, segment: int) -> np.ndarray:
        """Return the positions of a segment's records."""
        return np.arange(self.per_segment) + segment * self.per_segment + 1


def _open(folder: str | None) -> int:
    """Open a nameless file for direct I/O. It vanishes with its process, however that ends."""
    try:
        if folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            return os.dup(file.fileno())
    except OSError as error:
        cause = "it has no direct I/O" if error.errno == errno.EINVAL else error.strerror
        raise UserError(
            f"storage.dir: cannot keep rows in {folder}: {cause}. Choose a folder on a local disk."
        ) from None


def _corrupt() -> OSError:
    return OSError(errno.EIO, "it returned other rows than were written")
