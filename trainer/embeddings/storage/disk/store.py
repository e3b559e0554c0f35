"""The disk tier's store: a bounded host cache in front of an append-only log, and the scratch pad.

The scratch pad is pinned memory through which a batch's rows pass to and from the device. A batch
goes through `find` and `read_ahead` as soon as its misses are known, which may be many batches
early. When its turn comes, it goes through `fetch`, the cache's `swap` and `write_back`.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.embeddings.storage.disk.copy import copy_rows
from trainer.embeddings.storage.disk.index import DiskIndex
from trainer.embeddings.storage.disk.log import Log
from trainer.embeddings.storage.disk.ram_cache import RamCache
from trainer.embeddings.tables.dirty import DirtyLevel, Since, flags_of, is_taken
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.hash_table import zeros
from trainer.runtime.host_memory import HostMemory

CPU = torch.device("cpu")
SCAN_BYTES = 2**23  # of the log's rows are gathered for a save at a time
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Reads(NamedTuple):
    """The rows of a batch that go from the log's file into the host cache. All are [reads]."""

    keys: Tensor
    positions: Tensor
    records: Tensor


class Found(NamedTuple):
    """A batch's moves on the host, unpadded. Move n uses record n + 1 of the scratch pad."""

    incoming: Tensor  # [moves]: keys, or 0 where a row has yet to be made
    outgoing: Tensor  # [moves]: keys, or 0 where nothing needs storing
    flags: Tensor  # [moves]: the dirty flags of the outgoing rows
    trains: bool  # whether the batch will change its rows
    reads: Reads


class Fetched(NamedTuple):
    """A batch whose incoming rows are in the scratch pad. Fields are as in `Found`."""

    sources: Tensor  # each incoming row's record in the scratch pad, or 0 for a new row
    targets: Tensor  # each outgoing row's record there, or 0
    outgoing: Tensor
    flags: Tensor
    read: Tensor  # how many rows came from disk, and how many bytes were read ahead


class DiskStore:
    """The rows of one cache's shards that training has evicted, or a checkpoint has restored.

    A row's location in the index is its position in the log or, negated, its record in the host
    cache. A row that goes to the device to be trained is dropped here and has the location 0, so
    that no room is spent on it twice. One that is only read stays, and needs no write-back.

    `find` keeps each incoming row in the host cache until its batch is fetched, so a row is read at
    most once for all batches in between. What finds no room there is read by `fetch`.
    """

    def __init__(
        self, folder: str | None, layout: RowLayout, keys: int, host_rows: int, device: torch.device
    ) -> None:
        """It may have to store so many `keys`, of which the host cache holds `host_rows`."""
        self._folder = folder
        self._device = device
        self._floats = layout.floats
        self.scratch_pad = HostMemory(0, layout.floats, device)
        self._outgrown: list[HostMemory] = []
        self.index = DiskIndex(keys)
        self._cache = RamCache(host_rows, layout.floats, self.index)
        self.log = Log(folder, layout.floats, self._cache)
        self._found = 0  # these two count batches
        self._fetched = 0

    def find(self, incoming: Tensor, outgoing: Tensor, flags: Tensor, trains: bool) -> Found:
        """Plan a batch's reads. The tensors are as in `Found`, but `incoming` has all keys."""
        self._found += 1
        entries = self.index.find(incoming.numpy())
        keys = incoming.numpy() * (entries != 0)
        reads = self._reserve(keys[entries != 0], entries[entries != 0])
        # Later batches can now tell the rows that are on their way out from those never made.
        self.index.add(outgoing.numpy()[outgoing.numpy() != 0])
        return Found(torch.from_numpy(keys), outgoing, flags, trains, reads)

    def read_ahead(self, found: Found) -> Tensor:
        """Do a batch's reads, and return their bytes. This may run beside any other method."""
        keys, positions, records = (x.numpy() for x in found.reads)
        with self._explained("read"):
            return torch.tensor(self.log.read_file(keys, positions, self._cache.rows, records))

    def fetch(self, found: Found, bytes_read: Tensor) -> Fetched:
        """Fill the scratch pad. The batch before must have been written back."""
        self._cache.is_loading[found.reads.records.numpy()] = False
        self._fetched += 1
        self.log.recycle(self._fetched)
        keys = found.incoming.numpy()
        self._fit_scratch_pad(len(keys))
        (moves,) = keys.nonzero()
        entries = self.index.find(keys[moves])
        read_now = self._load(keys[moves], entries, self.scratch_pad.records.numpy(), moves + 1)
        if found.trains:
            self._drop(entries)

        numbers = torch.arange(1, len(keys) + 1)
        sources = numbers * (found.incoming != 0)
        targets = numbers * (found.outgoing != 0)
        if self._device.type != "cpu":
            sources = sources.pin_memory()
            targets = targets.pin_memory()
        read = torch.tensor([len(found.reads.keys) + read_now, int(bytes_read)])
        return Fetched(sources, targets, found.outgoing, found.flags, read)

    def write_back(self, evicted: Fetched) -> None:
        """Store the evicted rows that the swap has left in the scratch pad."""
        keys = evicted.outgoing.numpy()
        (moves,) = keys.nonzero()
        flags = evicted.flags.numpy()[moves]
        self._store(keys[moves], flags, self.scratch_pad.records.numpy(), moves + 1)

    def get(self, keys: Tensor) -> Tensor:
        records = torch.zeros(len(keys), self._floats)
        entries = self.index.find(keys.numpy())
        (stored,) = self.index.locations(entries).nonzero()
        self._load(keys.numpy()[stored], entries[stored], records.numpy(), stored)
        return records

    def put(self, keys: Tensor, records: Tensor, level: DirtyLevel) -> None:
        self._store(keys.numpy(), flags_of(level), records.numpy(), np.arange(len(keys)))

    def dirty_records(self, since: Since) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield (keys, records, indices) for the rows that this kind of snapshot takes.

        The row of `keys[n]` is `records[indices[n]]`. The next item may overwrite `records`.
        """
        segments = set[int]()
        for entries in self.index.dirty(since):
            locations = self.index.locations(entries)
            segments.update(self.log.segments_of(locations[locations > 0]))
            records = np.sort(-locations[locations < 0])
            if len(records):
                keys = torch.from_numpy(self._cache.keys[records])
                yield keys, torch.from_numpy(self._cache.rows), torch.from_numpy(records)
        with self._explained("read"):
            yield from self._dirty_in_log(sorted(segments), since)

    def _dirty_in_log(
        self, segments: list[int], since: Since
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Do the log's part of `dirty_records` in one buffer, as more would fragment the heap."""
        size = SCAN_BYTES // (4 * self._floats) + self.log.per_segment
        keys = torch.zeros(size, dtype=torch.int64)
        count = 0
        records = zeros(size * self._floats, torch.float32, CPU).view(size, -1)
        for found, floats in self.log.scan(segments):
            if count + len(found) > size:
                yield keys[:count].clone(), records, torch.arange(count)
                count = 0
            entries = self.index.find(found)
            is_wanted = is_taken(self.index.flags(entries), since)
            (chosen,) = np.nonzero(is_wanted & (self.index.locations(entries) > 0))
            keys.numpy()[count : count + len(chosen)] = found[chosen]
            copy_rows(records.numpy(), count + np.arange(len(chosen)), floats, chosen)
            count += len(chosen)
        if count:
            yield keys[:count], records, torch.arange(count)

    def _reserve(self, keys: np.ndarray, entries: np.ndarray) -> Reads:
        """Give the latest batch's stored rows records that last until its fetch, as far as fits.

        A row that is still on its way out of the device gets one too, which its write-back fills.
        """
        cache = self._cache
        locations = self.index.locations(entries)
        cache.count_uses(entries, locations)
        cache.needed_by[-locations[locations < 0]] = self._found
        (absent,) = np.nonzero(locations >= 0)
        records = self._make_room(len(absent))
        absent = absent[: len(records)]
        keys = keys[absent]
        cache.assign(records, keys, entries[absent])
        cache.needed_by[records] = self._found

        positions = cache.positions[records]  # making room may have moved them
        in_file = self.log.in_file(positions)
        is_open = (positions > 0) & ~in_file
        self.log.read(keys[is_open], positions[is_open], cache.rows, records[is_open])
        cache.is_loading[records[in_file]] = True
        self.log.keep_for(self._found)
        return Reads(*(torch.from_numpy(x[in_file]) for x in (keys, positions, records)))

    def _load(self, keys: np.ndarray, entries: np.ndarray, out: np.ndarray, to: np.ndarray) -> int:
        """Copy stored rows into `out[to]`. Return how many came from the log's file."""
        cache = self._cache
        locations = self.index.locations(entries)
        records = -np.minimum(locations, 0)
        is_ready = (records != 0) & ~cache.is_loading[records]
        copy_rows(out, to[is_ready], cache.rows, records[is_ready])
        positions = np.where(records, cache.positions[records], locations)[~is_ready]
        assert positions.all(), "a row is neither in the host cache nor in the log"
        with self._explained("read"):
            self.log.read(keys[~is_ready], positions, out, to[~is_ready])
        return int(np.count_nonzero(self.log.in_file(positions)))

    def _drop(self, entries: np.ndarray) -> None:
        """Forget the rows that training is about to change, but for records that a batch needs."""
        locations = self.index.locations(entries)
        records = -np.minimum(locations, 0)
        is_dropped = (records == 0) | (self._cache.needed_by[records] <= self._fetched)
        self._forget_copies(locations[is_dropped])
        self._cache.free(records[is_dropped & (records != 0)])
        self.index.set_locations(entries[is_dropped], 0)

    def _store(
        self, keys: np.ndarray, flags: np.ndarray | int, source: np.ndarray, of: np.ndarray
    ) -> None:
        """Store the rows `source[of]` of distinct keys: in the host cache, as far as they fit."""
        cache = self._cache
        entries = self.index.add(keys)
        self.index.set_flags(entries, flags)
        locations = self.index.locations(entries)
        self._forget_copies(locations)
        records = -np.minimum(locations, 0)
        # A read of the row's old value would overwrite the new one, so that goes elsewhere.
        is_overtaken = cache.is_loading[records]
        cache.vacate(records[is_overtaken])
        records[is_overtaken] = 0
        is_cached = records != 0
        copy_rows(cache.rows, records[is_cached], source, of[is_cached])

        (absent,) = np.nonzero(~is_cached)
        self.index.set_locations(entries[absent], 0)
        records = self._make_room(len(absent))
        admitted, others = np.split(absent, [len(records)])
        cache.assign(records, keys[admitted], entries[admitted])
        copy_rows(cache.rows, records, source, of[admitted])
        with self._explained("write"):
            self.log.append(keys[others], source, of[others])

    def _forget_copies(self, locations: np.ndarray) -> None:
        """Mark the log's copies of these rows as dead. The caller must replace positions."""
        records = -locations[locations < 0]
        self.log.release(locations[locations > 0])
        self.log.release(self._cache.positions[records])
        self._cache.positions[records] = 0

    def _make_room(self, count: int) -> np.ndarray:
        """Return up to so many empty records. Evicted rows go to the log, unless it has them."""
        cache = self._cache
        records = cache.take(count, self._fetched)
        evicted = records[cache.keys[records] != 0]
        keys = cache.keys[evicted]
        positions = cache.positions[evicted]
        self.index.set_locations(self.index.find(keys), positions)
        cache.vacate(evicted)
        with self._explained("write"):
            self.log.append(keys[positions == 0], cache.rows, evicted[positions == 0])
        return records

    def _fit_scratch_pad(self, moves: int) -> None:
        if moves > self.scratch_pad.capacity:
            if self._device.type != "cpu":  # unpinning it would stop the whole device
                self._outgrown.append(self.scratch_pad)
            self.scratch_pad = HostMemory(4 * moves, self._floats, self._device)
        self.scratch_pad.pin(moves)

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
