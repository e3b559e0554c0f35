"""The disk tier: a bounded host cache in front of an append-only log, and the scratch pad.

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
from trainer.embeddings.storage.disk_index import CPU, DiskIndex
from trainer.embeddings.storage.log import Log
from trainer.embeddings.storage.slots import Moves
from trainer.embeddings.tables.dirty import BLOCK, Stamp
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.hash_table import zeros
from trainer.runtime.host_memory import HostMemory

BLOCK_BYTES = 2**20  # of rows are copied at a time, which bounds the temporaries
SCAN_BYTES = 2**23  # of the log's rows are gathered for a save at a time
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskMoves(NamedTuple):
    """A batch's `Moves` on the host, unpadded. Move n uses record n + 1 of the scratch pad."""

    half: Tensor  # of the scratch pad: 0 or 1. The rest are [moves].
    incoming: Tensor  # keys
    outgoing: Tensor  # keys, or 0 where nothing needs storing
    stamps: Tensor  # of the outgoing rows
    entries: Tensor  # of the incoming rows
    positions: Tensor  # of the incoming rows in the log, or 0 if they are not in its file


class Fetched(NamedTuple):
    """A batch whose incoming rows are in the scratch pad. Fields are as in `DiskMoves`."""

    half: Tensor
    sources: Tensor  # each incoming row's place in the scratch pad, or 0 for a new row
    targets: Tensor  # each outgoing row's place there, or 0
    outgoing: Tensor
    stamps: Tensor
    read: Tensor  # how many rows came from disk, and how many bytes were read ahead


class DiskStore:
    """The rows of one cache's shards that training has evicted, or a checkpoint has restored.

    Evicted rows enter the host cache, which passes them on to the log first in, first out. The
    store keeps its copy of a row that is on the device, so a row that was only read needs no
    write-back. To keep the disk busy, a batch's rows are read while the batch before it is swapped
    and written back. `fetch` then replaces those that have changed meanwhile.
    """

    def __init__(
        self, folder: str | None, record: RowLayout, host_rows: int, device: torch.device
    ) -> None:
        self._folder = folder
        self._device = device
        self._floats = record.floats
        self._block = max(BLOCK_BYTES // record.bytes, 1)
        self.scratch_pad = [HostMemory(0, record.floats, device) for _ in range(2)]
        self._half = 0
        self._outgrown: list[HostMemory] = []
        self.entries = DiskIndex()
        self.log = Log(folder, record.floats, self.entries)
        self._cache = HostMemory(host_rows, record.floats, CPU).records.numpy()
        self._cached = np.zeros(host_rows + 1, np.int64)  # the entry at each place
        self._admitted = 0

    def find(self, moves: Moves) -> DiskMoves:
        """Copy the moves to the host, which waits for the device, and look up the incoming rows."""
        count = int(moves.incoming.count_nonzero())
        self._half = 1 - self._half
        assert moves.stamps is not None
        lists = moves.incoming, moves.outgoing, moves.stamps
        incoming, outgoing, stamps = (values[:count].to(CPU, copy=True) for values in lists)
        if count > self.scratch_pad[self._half].places:
            if self._device.type != "cpu":  # unpinning it would stop the whole device
                self._outgrown.append(self.scratch_pad[self._half])
            self.scratch_pad[self._half] = HostMemory(4 * count, self._floats, self._device)
        self.scratch_pad[self._half].pin(count)

        entries = self.entries.find(incoming.numpy())
        where = self.entries.where[entries]
        known = map(torch.from_numpy, (entries, where * self.log.in_file(where)))
        return DiskMoves(torch.tensor(self._half), incoming, outgoing, stamps, *known)

    def read_ahead(self, found: DiskMoves) -> Tensor:
        """Read the incoming rows that are on disk into the scratch pad. Return the bytes read."""
        entries = found.entries.numpy()
        positions = found.positions.numpy()
        (at,) = positions.nonzero()
        with self._explained("read"):
            return torch.tensor(
                self.log.read_file(entries[at], positions[at], self._pad(found), at)
            )

    def fetch(self, found: DiskMoves, bytes_read: Tensor) -> Fetched:
        """Add to the scratch pad the rows that were in memory, or have moved since `find`."""
        pad = self._pad(found)
        entries = found.entries.numpy().copy()
        entries[entries == 0] = self.entries.find(found.incoming.numpy()[entries == 0])
        where = self.entries.where[entries]
        self._load(entries * (where != found.positions.numpy()), pad)

        places = torch.arange(1, len(entries) + 1)
        sources = places * torch.from_numpy(entries != 0)
        targets = places * (found.outgoing != 0)
        if self._device.type != "cpu":
            sources = sources.pin_memory()
            targets = targets.pin_memory()
        read = torch.tensor([np.count_nonzero(where > 0), int(bytes_read)])
        return Fetched(found.half, sources, targets, found.outgoing, found.stamps, read)

    def write_back(self, evicted: Fetched) -> None:
        """Store the evicted rows that the swap has left in the scratch pad."""
        self._store(evicted.outgoing.numpy(), self._pad(evicted), evicted.stamps.numpy())

    def get(self, keys: Tensor) -> Tensor:
        records = torch.zeros(len(keys), self._floats)
        self._load(self.entries.find(keys.numpy()), records.numpy())
        return records

    def put(self, keys: Tensor, records: Tensor, stamp: Stamp) -> None:
        self._store(keys.numpy(), records.numpy(), np.full(len(keys), stamp, np.uint8))

    def stamped(self, since: Stamp) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield (keys, records, at) for the rows with a stamp of at least `since`.

        The row of `keys[n]` is `records[at[n]]`. The next item may overwrite `records`.
        """
        stamps = self.entries.stamps.values.numpy()
        block = BLOCK["cpu"]
        for start in range(0, min(self._admitted + 1, len(self._cached)), block):
            places = np.flatnonzero(stamps[self._cached[start : start + block]] >= since) + start
            keys = self.entries.keys(self._cached[places])
            yield keys, torch.from_numpy(self._cache), torch.from_numpy(places)

        with self._explained("read"):
            yield from self._stamped_in_log(since)

    def _stamped_in_log(self, since: Stamp) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Every item reuses one buffer, as new ones would fragment the heap."""
        stamps = self.entries.stamps
        size = SCAN_BYTES // (4 * self._floats) + self.log.per_segment
        entries = np.zeros(size, np.int64)
        count = 0
        records = zeros(size * self._floats, torch.float32, CPU).view(size, -1)
        for found, floats in self.log.scan(map(np.asarray, stamps.find(since))):
            if count + len(found) > size:
                yield self.entries.keys(entries[:count]), records, torch.arange(count)
                count = 0
            (chosen,) = np.nonzero(stamps.values.numpy()[found] >= since)
            at = slice(count, count + len(chosen))
            entries[at], records.numpy()[at] = found[chosen], floats[chosen]
            count = at.stop
        if count:
            yield self.entries.keys(entries[:count]), records, torch.arange(count)

    def _load(self, entries: np.ndarray, out: np.ndarray) -> None:
        """Copy the record of `entries[n]` to `out[n]`, skipping entries that are 0."""
        where = self.entries.where[entries]
        for at in self._blocks(where < 0):
            out[at] = self._cache[-where[at]]
        (at,) = np.nonzero(where > 0)
        with self._explained("read"):
            self.log.read(entries[at], out, at)

    def _store(self, keys: np.ndarray, records: np.ndarray, stamps: np.ndarray) -> None:
        """Store each key's record and stamp, skipping keys that are 0."""
        self.log.recycle()
        stored = np.zeros_like(keys)
        stored[keys != 0] = self.entries.add(keys[keys != 0])
        for at in self._blocks(keys != 0):
            entries = stored[at]
            self.entries.stamps.values.numpy()[entries] = stamps[at]
            cached = self.entries.where[entries] < 0
            self._cache[-self.entries.where[entries[cached]]] = records[at[cached]]
            with self._explained("write"):
                self._admit(entries[~cached], records[at[~cached]])

    def _admit(self, entries: np.ndarray, floats: np.ndarray) -> None:
        """Put rows into the host cache, whose oldest go to the log, as do rows beyond its size."""
        self.log.forget(entries)
        size = len(self._cache) - 1
        self.log.append(entries[size:], floats[size:])
        entries = entries[:size]
        floats = floats[:size]
        places = (self._admitted + np.arange(len(entries))) % max(size, 1) + 1
        taken = places[self._cached[places] != 0]
        self.log.append(self._cached[taken], self._cache[taken])
        self._cache[places], self._cached[places] = floats, entries
        self.entries.where[entries] = -places
        self._admitted += len(entries)

    def _pad(self, batch: DiskMoves | Fetched) -> np.ndarray:
        return self.scratch_pad[int(batch.half)].records.numpy()[1:]

    def _blocks(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        at = np.flatnonzero(chosen)
        return (at[start : start + self._block] for start in range(0, len(at), self._block))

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
