"""The disk tier's store: a bounded host cache in front of an append-only log, and the scratch pad.

The scratch pad is pinned memory through which rows pass to and from the device. Its two halves
serve alternate batches. A batch goes through `find`, `read_ahead`, `fetch`, the cache's `swap` and
`write_back`. An `entry` is a row's number in the `DiskIndex`, or 0 if it has none.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.embeddings.storage.disk.index import CPU, DiskIndex
from trainer.embeddings.storage.disk.log import Log
from trainer.embeddings.tables.dirty import BLOCK, DirtyLevel, Since, flags_of, is_taken
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.hash_table import zeros
from trainer.runtime.host_memory import HostMemory

BLOCK_BYTES = 2**20  # of rows are copied at a time, which bounds the temporaries
SCAN_BYTES = 2**23  # of the log's rows are gathered for a save at a time
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Found(NamedTuple):
    """A batch's moves on the host, unpadded. Move n uses record n + 1 of the scratch pad."""

    half: Tensor  # of the scratch pad: 0 or 1. The rest are [moves].
    incoming: Tensor  # keys
    outgoing: Tensor  # keys, or 0 where nothing needs storing
    flags: Tensor  # the dirty flags of the outgoing rows
    entries: Tensor  # of the incoming rows
    positions: Tensor  # of the incoming rows in the log, or 0 if they are not in its file


class Fetched(NamedTuple):
    """A batch whose incoming rows are in the scratch pad. Fields are as in `Found`."""

    half: Tensor
    sources: Tensor  # each incoming row's record in the scratch pad, or 0 for a new row
    targets: Tensor  # each outgoing row's record there, or 0
    outgoing: Tensor
    flags: Tensor
    read: Tensor  # how many rows came from disk, and how many bytes were read ahead


class DiskStore:
    """The rows of one cache's shards that training has evicted, or a checkpoint has restored.

    Evicted rows enter the host cache, which passes them on to the log first in, first out. The
    store keeps its copy of a row that is on the device, so a row that was only read needs no
    write-back. To keep the disk busy, a batch's rows are read while the batch before it is swapped
    and written back. `fetch` then replaces those that have changed meanwhile.
    """

    def __init__(
        self, folder: str | None, layout: RowLayout, host_rows: int, device: torch.device
    ) -> None:
        self._folder = folder
        self._device = device
        self._floats = layout.floats
        self._block = max(BLOCK_BYTES // layout.bytes, 1)
        self.scratch_pad = [HostMemory(0, layout.floats, device) for _ in range(2)]
        self._half = 0
        self._outgrown: list[HostMemory] = []
        self.index = DiskIndex()
        self.log = Log(folder, layout.floats, self.index)
        self._cache = HostMemory(host_rows, layout.floats, CPU).records.numpy()
        self._cached = np.zeros(host_rows + 1, np.int64)  # the entry in each of its records
        self._admitted = 0

    def find(self, incoming: Tensor, outgoing: Tensor, flags: Tensor) -> Found:
        """Copy a batch's moves to the host, which waits for the device, and locate their rows.

        The arguments are as in `Found`, but on the device and padded with zeros.
        """
        count = int(incoming.count_nonzero())
        incoming = incoming[:count].to(CPU, copy=True)
        outgoing = outgoing[:count].to(CPU, copy=True)
        flags = flags[:count].to(CPU, copy=True)
        self._half = 1 - self._half
        if count > self.scratch_pad[self._half].capacity:
            if self._device.type != "cpu":  # unpinning it would stop the whole device
                self._outgrown.append(self.scratch_pad[self._half])
            self.scratch_pad[self._half] = HostMemory(4 * count, self._floats, self._device)
        self.scratch_pad[self._half].pin(count)

        entries = self.index.find(incoming.numpy())
        where = self.index.where[entries]
        positions = where * self.log.in_file(where)
        return Found(
            half=torch.tensor(self._half),
            incoming=incoming,
            outgoing=outgoing,
            flags=flags,
            entries=torch.from_numpy(entries),
            positions=torch.from_numpy(positions),
        )

    def read_ahead(self, found: Found) -> Tensor:
        """Read the incoming rows that are on disk into the scratch pad. Return the bytes read."""
        entries = found.entries.numpy()
        positions = found.positions.numpy()
        (indices,) = positions.nonzero()
        with self._explained("read"):
            return torch.tensor(
                self.log.read_file(entries[indices], positions[indices], self._pad(found), indices)
            )

    def fetch(self, found: Found, bytes_read: Tensor) -> Fetched:
        """Add to the scratch pad the rows that were in memory, or have moved since `find`."""
        pad = self._pad(found)
        entries = found.entries.numpy().copy()
        entries[entries == 0] = self.index.find(found.incoming.numpy()[entries == 0])
        where = self.index.where[entries]
        self._load(entries * (where != found.positions.numpy()), pad)

        numbers = torch.arange(1, len(entries) + 1)
        sources = numbers * torch.from_numpy(entries != 0)
        targets = numbers * (found.outgoing != 0)
        if self._device.type != "cpu":
            sources = sources.pin_memory()
            targets = targets.pin_memory()
        read = torch.tensor([np.count_nonzero(where > 0), int(bytes_read)])
        return Fetched(found.half, sources, targets, found.outgoing, found.flags, read)

    def write_back(self, evicted: Fetched) -> None:
        """Store the evicted rows that the swap has left in the scratch pad."""
        self._store(evicted.outgoing.numpy(), self._pad(evicted), evicted.flags.numpy())

    def get(self, keys: Tensor) -> Tensor:
        records = torch.zeros(len(keys), self._floats)
        self._load(self.index.find(keys.numpy()), records.numpy())
        return records

    def put(self, keys: Tensor, records: Tensor, level: DirtyLevel) -> None:
        self._store(keys.numpy(), records.numpy(), np.full(len(keys), flags_of(level), np.uint8))

    def dirty_records(self, since: Since) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield (keys, records, indices) for the rows that this kind of snapshot takes.

        The row of `keys[n]` is `records[indices[n]]`. The next item may overwrite `records`.
        """
        flags = self.index.dirty.flags.numpy()
        block = BLOCK["cpu"]
        for start in range(0, min(self._admitted + 1, len(self._cached)), block):
            numbers = np.flatnonzero(is_taken(flags[self._cached[start : start + block]], since))
            numbers += start
            keys = self.index.keys(self._cached[numbers])
            yield keys, torch.from_numpy(self._cache), torch.from_numpy(numbers)

        with self._explained("read"):
            yield from self._dirty_in_log(since)

    def _dirty_in_log(self, since: Since) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Do the log's part of `dirty_records` in one buffer, as more would fragment the heap."""
        dirty = self.index.dirty
        size = SCAN_BYTES // (4 * self._floats) + self.log.per_segment
        entries = np.zeros(size, np.int64)
        count = 0
        records = zeros(size * self._floats, torch.float32, CPU).view(size, -1)
        for found, floats in self.log.scan(map(np.asarray, dirty.find(since))):
            if count + len(found) > size:
                yield self.index.keys(entries[:count]), records, torch.arange(count)
                count = 0
            (chosen,) = np.nonzero(is_taken(dirty.flags.numpy()[found], since))
            filled = slice(count, count + len(chosen))
            entries[filled] = found[chosen]
            records.numpy()[filled] = floats[chosen]
            count = filled.stop
        if count:
            yield self.index.keys(entries[:count]), records, torch.arange(count)

    def _load(self, entries: np.ndarray, out: np.ndarray) -> None:
        """Copy the record of `entries[n]` to `out[n]`, skipping entries that are 0."""
        where = self.index.where[entries]
        for indices in self._blocks(where < 0):
            out[indices] = self._cache[-where[indices]]
        (indices,) = np.nonzero(where > 0)
        with self._explained("read"):
            self.log.read(entries[indices], out, indices)

    def _store(self, keys: np.ndarray, records: np.ndarray, flags: np.ndarray) -> None:
        """Store each key's record and dirty flags, skipping keys that are 0."""
        self.log.recycle()
        stored = np.zeros_like(keys)
        stored[keys != 0] = self.index.add(keys[keys != 0])
        for indices in self._blocks(keys != 0):
            entries = stored[indices]
            self.index.dirty.flags.numpy()[entries] = flags[indices]
            cached = self.index.where[entries] < 0
            self._cache[-self.index.where[entries[cached]]] = records[indices[cached]]
            with self._explained("write"):
                self._admit(entries[~cached], records[indices[~cached]])

    def _admit(self, entries: np.ndarray, floats: np.ndarray) -> None:
        """Put rows into the host cache, whose oldest go to the log, as do rows beyond its size."""
        self.log.forget(entries)
        size = len(self._cache) - 1
        self.log.append(entries[size:], floats[size:])
        entries = entries[:size]
        floats = floats[:size]
        numbers = (self._admitted + np.arange(len(entries))) % max(size, 1) + 1
        taken = numbers[self._cached[numbers] != 0]
        self.log.append(self._cached[taken], self._cache[taken])
        self._cache[numbers] = floats
        self._cached[numbers] = entries
        self.index.where[entries] = -numbers
        self._admitted += len(entries)

    def _pad(self, batch: Found | Fetched) -> np.ndarray:
        """Return the batch's half of the scratch pad, [moves or more, floats]."""
        return self.scratch_pad[int(batch.half)].records.numpy()[1:]

    def _blocks(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the indices at which the mask `chosen` is true, a block at a time."""
        indices = np.flatnonzero(chosen)
        return (
            indices[start : start + self._block] for start in range(0, len(indices), self._block)
        )

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Free some space" if error.errno in _FULL else "Check the disk"
            raise RunError(
                f"storage.dir: cannot {verb} rows in {self._folder}: {error.strerror}. "
                f"{remedy}, or choose another. Saved checkpoints are unharmed."
            ) from None
