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

import numpy as np

from trainer.core.errors import UserError
from trainer.embeddings.storage.disk.aio import PAGE, read_records
from trainer.embeddings.storage.disk.index import DiskIndex
from trainer.runtime.host_memory import aligned_zeros, round_up

SEGMENT_BYTES = 2**21
SPARE_SEGMENTS = 2


class Log:
    """Stores a record of `floats` for each entry, and keeps its position in `index.where`.

    Positions count records from 1. The open segment is in memory until it is full.
    """

    def __init__(self, folder: str | None, floats: int, index: DiskIndex) -> None:
        self._file = _open(folder)
        self._index = index
        weakref.finalize(self, os.close, self._file)
        # Each record carries its entry, which compaction needs and which exposes a bad read.
        self._type = np.dtype([("floats", "f4", floats), ("entry", "i8")])
        self._size = max(SEGMENT_BYTES, round_up(self._type.itemsize, PAGE))
        self.per_segment = self._size // self._type.itemsize
        self._buffer = aligned_zeros(self._size, PAGE)
        self._open = 0  # the segment that is in the buffer
        self._filled = 0  # its records so on_disk
        self._live = np.zeros(1, np.int64)  # the number of live records in each segment
        self._emptied: list[int] = []  # not yet free, as a read-ahead may still be reading them
        self._free: list[int] = []
        self._bytes_read = 0
        self._bytes_written = 0

    @property
    def bytes(self) -> int:
        return os.fstat(self._file).st_size

    def take_bytes_moved(self) -> tuple[int, int]:
        """Return the bytes read and written since the last call.

        Those of `scan`, and of direct calls to `read_file`, are not counted.
        """
        moved = self._bytes_read, self._bytes_written
        self._bytes_read = 0
        self._bytes_written = 0
        return moved

    def in_file(self, positions: np.ndarray) -> np.ndarray:
        """Return a mask of the positions that are on disk, and not in the open segment.

        Such a position stays readable through one call of `recycle`, but not two.
        """
        return (positions > 0) & ((positions - 1) // self.per_segment != self._open)

    def read_file(
        self, entries: np.ndarray, positions: np.ndarray, out: np.ndarray, rows: np.ndarray
    ) -> int:
        """Read the entries at these `in_file` positions into `out[rows]`. Return the bytes read.

        This is the only method that may run concurrently with the others.
        """

        def take(at: np.ndarray, data: np.ndarray) -> None:
            records = data.view(self._type)[:, 0]
            if (records["entry"] != entries[at]).any():
                raise _corrupt()
            out[rows[at]] = records["floats"]

        segments, within = np.divmod(positions - 1, self.per_segment)
        offsets = segments * self._size + within * self._type.itemsize
        return read_records(self._file, offsets, self._type.itemsize, take)

    def read(self, entries: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        """Read the entries into `out[rows]`, from the file or from the open segment."""
        positions = self._index.where[entries]
        on_disk = self.in_file(positions)
        self._bytes_read += self.read_file(entries[on_disk], positions[on_disk], out, rows[on_disk])
        within = (positions[~on_disk] - 1) % self.per_segment
        out[rows[~on_disk]] = self._records(self._buffer)["floats"][within]

    def recycle(self) -> None:
        """Let the segments that were emptied so on_disk be written again."""
        self._free += self._emptied
        self._emptied = []

    def forget(self, entries: np.ndarray) -> None:
        """Mark the entries' records as dead."""
        positions = self._index.where[entries]
        np.subtract.at(self._live, (positions[positions > 0] - 1) // self.per_segment, 1)
        self._index.where[entries] = 0

    def append(self, entries: np.ndarray, floats: np.ndarray) -> None:
        """Add entries that are not in the log."""
        while len(entries):
            if self._filled == self.per_segment:
                self._next_segment()
            count = min(self.per_segment - self._filled, len(entries))
            records = self._records(self._buffer)[self._filled : self._filled + count]
            records["entry"] = entries[:count]
            records["floats"] = floats[:count]
            self._index.where[entries[:count]] = self._positions(self._open)[self._filled :][:count]
            self._filled += count
            self._live[self._open] += count
            entries = entries[count:]
            floats = floats[count:]

    def scan(self, wanted: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield all live (entries, floats) of each segment that has any of the wanted entries."""
        buffer = aligned_zeros(self._size, PAGE)
        chosen = np.zeros(len(self._live), bool)
        for entries in wanted:
            positions = self._index.where[entries]
            chosen[(positions[positions > 0] - 1) // self.per_segment] = True
        for segment in map(int, np.flatnonzero(chosen)):
            if segment == self._open:
                records = self._living(segment, self._records(self._buffer)[: self._filled])
            else:
                records = self._load(segment, buffer)
            yield records["entry"], records["floats"]

    def _next_segment(self) -> None:
        """Write the full segment out and open another, compacting into it if need be."""
        written = 0
        while written < self._size:
            at = self._open * self._size + written
            written += os.pwrite(self._file, self._buffer[written:].data, at)
        self._bytes_written += written

        in_use = np.delete(np.arange(len(self._live)), self._free + self._emptied)
        if not self._free:
            self._free = [len(self._live)]
            self._live = np.append(self._live, 0)
        self._open = self._free.pop()
        self._filled = 0
        if len(in_use) >= 2 * self._live.sum() / self.per_segment + SPARE_SEGMENTS:
            emptiest = int(in_use[self._live[in_use].argmin()])
            self._emptied.append(emptiest)
            if self._live[emptiest]:
                kept = self._load(emptiest, self._buffer)
                self._bytes_read += self._size
                self._live[emptiest] = 0
                self.append(kept["entry"], kept["floats"])

    def _load(self, segment: int, buffer: np.ndarray) -> np.ndarray:
        if os.preadv(self._file, [buffer.data], segment * self._size) < self._size:
            raise _corrupt()
        return self._living(segment, self._records(buffer))

    def _living(self, segment: int, records: np.ndarray) -> np.ndarray:
        """Return those of a segment's records that the index still points to."""
        positions = self._index.where.take(records["entry"], mode="clip")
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
