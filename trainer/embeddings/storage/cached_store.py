"""The `RowStore` of a cache's shards, through which checkpoints save and restore tiered tables.

A row's current value is in its slot if it is cached, and otherwise in the host or disk store.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.cache import Cache
from trainer.embeddings.storage.disk import DiskStore
from trainer.embeddings.storage.host import HostStore
from trainer.embeddings.storage.store import Rows, RowStore, row_bytes
from trainer.embeddings.tables.dirty import Stamp


def row_store_of(cache: Cache) -> RowStore:
    if isinstance(cache.store, HostStore):
        return _OnHost(cache, cache.store)
    return _OnDisk(cache, cache.store)


class _Tiered:
    """What both tiers share. A restore writes to the store alone, as the cache is still empty."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._keys = cache.keys
        self._record = cache.record
        self.shards = cache.keys.shards
        self._row_bytes = row_bytes(cache.kernel.tensors(0))

    def get(self, shard: Shard, ids: Tensor) -> dict[str, Tensor]:
        return self._record.views(self._cache.store.get(self._keys.of_rows(shard, ids)))

    def put(self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], stamp: Stamp) -> None:
        records = torch.zeros(len(ids), self._record.floats)
        views = self._record.views(records)
        for name, values in tensors.items():
            views[name].copy_(values)
        self._cache.store.put(self._keys.of_rows(shard, ids), records, stamp)

    def _rows(self, keys: Tensor, tensors: dict[str, Tensor], at: Tensor) -> Iterator[Rows]:
        """Group keys by shard. The row of `keys[n]` is at index `at[n]` of the tensors."""
        for shard, chosen, ids in self._keys.by_shard(keys):
            yield Rows(shard, ids, tensors, at[chosen.to(at.device)])


class _OnHost(_Tiered):
    """The host store has a stamp for every key, whether or not the row is cached."""

    def __init__(self, cache: Cache, store: HostStore) -> None:
        super().__init__(cache)
        self._store = store

    def sizes(self) -> Counter[Stamp]:
        return Counter(
            {since: self._store.stamps.count(since) * self._row_bytes for since in Stamp}
        )

    def take(self, since: Stamp) -> Iterator[Rows]:
        cached = self._cache.kernel.tensors(0)
        stored = self._record.views(self._store.memory.records)
        for keys in self._store.stamps.find(since):
            slots = self._cache.slots.directory.find(keys)
            here = slots != 0
            away = keys[slots == 0]
            yield from self._rows(keys[here], cached, slots[here])
            yield from self._rows(away, stored, self._store.places_of(away))
        self._store.stamps.saved(since)


class _OnDisk(_Tiered):
    """A disk table has too many keys to stamp each, so a stamp moves with its row.

    Slots have stamps, and so do the entries of the disk's index.
    """

    def __init__(self, cache: Cache, store: DiskStore) -> None:
        super().__init__(cache)
        assert cache.slots.stamps
        self._store = store
        self._in_slots = cache.slots.stamps

    def sizes(self) -> Counter[Stamp]:
        self._unstamp_stale_copies()
        both = self._in_slots, self._store.entries.stamps
        return Counter(
            {since: sum(x.count(since) for x in both) * self._row_bytes for since in Stamp}
        )

    def take(self, since: Stamp) -> Iterator[Rows]:
        self._unstamp_stale_copies()
        for slots in self._in_slots.find(since):
            keys = self._cache.slots.directory.keys[slots]
            yield from self._rows(keys, self._cache.kernel.tensors(0), slots)
        for keys, records, at in self._store.stamped(since):
            yield from self._rows(keys, self._record.views(records), at)
        self._in_slots.saved(since)
        self._store.entries.stamps.saved(since)

    def _unstamp_stale_copies(self) -> None:
        """Keep a save from also taking the store's old copy of a row trained in its slot."""
        for slots in self._in_slots.find(Stamp.IN_FULL):
            keys = self._cache.slots.directory.keys[slots].cpu().numpy()
            self._store.entries.stamps.set(torch.from_numpy(self._store.entries.find(keys)), 0)
