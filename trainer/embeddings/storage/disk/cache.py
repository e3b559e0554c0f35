"""The device's side of the disk tier: a cache whose other rows are in a `DiskStore`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import CachePlan, Shard
from trainer.embeddings.storage.cache import Cache
from trainer.embeddings.storage.disk.store import DiskStore, Fetched, Found
from trainer.embeddings.storage.slots import Moves
from trainer.embeddings.storage.store import Rows
from trainer.embeddings.tables.dirty import DirtyLevel, DirtyTracker, Since
from trainer.io.paths import absolute
from trainer.ops.jagged import Bags


class DiskMoves(NamedTuple):
    """A batch's moves, in which an evicted row that was only read has the outgoing key 0."""

    moves: Moves
    flags: Tensor  # [moves]: the dirty flags of each evicted row
    misses: Tensor  # []: how many moves are not padding
    trains: bool


class DiskCache(Cache):
    """A batch goes through `assign`, `find`, the store's reads, `swap` and the store's write-back.

    A disk table has too many keys to keep dirty flags for each, so the flags move with their row:
    slots have flags, and so do the entries of the store's index.
    """

    store: DiskStore

    def __init__(
        self,
        spec: EmbeddingSpec,
        plan: CachePlan,
        lookups: Sequence[Shard],
        depth: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(spec, plan, lookups, depth, device, dtype)
        self.dirty_slots = DirtyTracker(plan.slots + 1, device)
        self._first_slot = torch.zeros(1, dtype=torch.int64, device=device)
        folder = spec.storage_dir and absolute(spec.storage_dir)
        self.store = DiskStore(folder, self.layout, self.index.count, plan.host_rows, device)

    def assign(self, bags: Bags, training: bool) -> tuple[Bags, DiskMoves]:
        """Return the bags with slots for ids, and the moves that `swap` must make before lookup."""
        self._make_room_in_slots(len(bags.ids))
        slot_bags, moves = self._assign_slots(bags)
        flags = self.dirty_slots.flags[moves.slots]
        moves.outgoing.mul_(flags != 0)  # the store still has a row that was only read
        if training:
            self.dirty_slots.touch(slot_bags, self._first_slot)
        else:
            self.dirty_slots.set(moves.slots, 0)
        return slot_bags, DiskMoves(moves, flags, moves.incoming.count_nonzero(), training)

    def find(self, assigned: DiskMoves) -> Found:
        """Copy the moves to the host, and locate the incoming rows in the store.

        This must allocate nothing on the device. Its thread has no lane's stream, so it could get
        memory that a growing cache has just freed, and is still copying from.
        """
        moves, flags, misses, trains = assigned
        real = slice(int(misses))
        on_host = (x[real].to("cpu", copy=True) for x in (moves.incoming, moves.outgoing, flags))
        incoming, outgoing, flags = on_host
        return self.store.find(incoming, outgoing, flags, trains)

    def swap(self, assigned: DiskMoves, fetched: Fetched) -> Tensor:
        """Make the moves through the scratch pad. Return the counts of `Cache._swap`."""
        moves = assigned.moves
        sources = fetched.sources.to(self._device, non_blocking=True)
        targets = fetched.targets.to(self._device, non_blocking=True)
        count = len(sources)  # without the padding
        scratch_pad = self.store.scratch_pad
        plan = self._plan_swap(scratch_pad, moves.incoming[:count], sources, targets)
        return self._swap(scratch_pad, moves.slots[:count], plan, moves.distinct)

    def gauges(self) -> Counter[str]:
        gauges = super().gauges()
        gauges.update(stored_rows=self.store.index.count, file_bytes=self.store.log.bytes)
        return gauges

    def dirty_bytes(self) -> Counter[DirtyLevel]:
        self._clear_stale_copies()
        return super().dirty_bytes()

    def trained_rows(self) -> Counter[Shard]:
        self._clear_stale_copies()
        index = self.store.index
        cached = (self.slots.hash_table.keys[x] for x in self.dirty_slots.find(DirtyLevel.IN_FULL))
        stored = (torch.from_numpy(index.keys(x)) for x in index.dirty(DirtyLevel.IN_FULL))
        counts = Counter[Shard]()
        for keys in chain(cached, stored):
            counts.update({shard: len(ids) for shard, _, ids in self.index.by_shard(keys)})
        return counts

    def take_dirty(self, since: Since) -> Iterator[Rows]:
        self._clear_stale_copies()
        for slots in self.dirty_slots.find(since):
            keys = self.slots.hash_table.keys[slots]
            yield from self._rows(keys, self.backend.buffers.tensors(0), slots)
        for keys, records, indices in self.store.dirty_records(since):
            yield from self._rows(keys, self.layout.views(records), indices)
        self.dirty_slots.mark_saved(since)
        self.store.index.mark_saved(since)

    def _count_dirty(self, since: DirtyLevel) -> int:
        return self.dirty_slots.count(since) + self.store.index.count_dirty(since)

    def _clear_stale_copies(self) -> None:
        """Keep a save from also taking the store's old copy of a row trained in its slot."""
        index = self.store.index
        for slots in self.dirty_slots.find(DirtyLevel.IN_FULL):
            keys = self.slots.hash_table.keys[slots].cpu().numpy()
            entries = index.find(keys)
            index.set_flags(entries[entries != 0], 0)

    def _allocate_slots(self, slots: int) -> None:
        self.dirty_slots.grow(slots + 1)
        super()._allocate_slots(slots)
