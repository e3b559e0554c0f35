"""A software cache on the device, in which the rows of host and disk tables are trained.

The backend sees a plain table whose rows are the cache's slots. For each batch, the host first
makes room, `assign` turns ids into slots, and a swap brings the missing rows in and the evicted
ones out, with their optimizer state. A row that no tier has yet is initialised in its slot.
`HostCache` and `DiskCache` add the store behind the slots.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import CachePlan, Shard
from trainer.embeddings.storage.initial_rows import InitialRows
from trainer.embeddings.storage.slots import Moves, Slots
from trainer.embeddings.storage.store import Rows, row_bytes
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.dirty import DirtyLevel, Since
from trainer.embeddings.tables.id_index import IdIndex
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.embeddings.tables.selection import backend_for
from trainer.ops.jagged import Bags
from trainer.ops.swap import operators_for
from trainer.runtime.host_memory import HostMemory
from trainer.runtime.memory_stats import synchronize


class RecordStore(Protocol):
    """What lies behind a cache: a record [floats] for each key that was ever evicted or put."""

    def get(self, keys: Tensor) -> Tensor:
        """Return copies [keys, floats] of stored records."""

    def put(self, keys: Tensor, records: Tensor, level: DirtyLevel) -> None:
        """Store the records of distinct keys that are not in the cache."""


class Cache(ABC):
    """The cache of one `CachePlan`, and the `TrainedRowStore` of its shards.

    A row's current value is in its slot if it is cached, and otherwise in `store`.
    """

    store: RecordStore
    _has_every_row = False  # whether none is left to initialise

    def __init__(
        self,
        spec: EmbeddingSpec,
        plan: CachePlan,
        lookups: Sequence[Shard],
        depth: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`lookups` has the shard of each feature in the bags, and `dtype` is that of their sums.

        `depth` is the number of batches whose rows the cache must hold at once.
        """
        self._device = device
        self._operators = operators_for(device)
        self.index = IdIndex(lookups, device, first_key=1)
        self.shards = self.index.shards
        self._initial_rows = InitialRows(spec, self.index, device)
        self.layout = RowLayout.of(spec, lookups[0])
        self.slots = Slots(plan.slots, self.index.count, depth, device)
        shapes = [ShardShape(plan.slots + 1, self.layout)]
        make_backend = backend_for(device)
        optimizer = spec.optimizer_of(lookups[0].table)
        self.backend = make_backend(shapes, [0] * len(lookups), optimizer, device, dtype)
        self._row_bytes = row_bytes(self.backend.buffers.tensors(0))

    def get(self, shard: Shard, ids: Tensor) -> dict[str, Tensor]:
        return self.layout.views(self.store.get(self.index.keys_of(shard, ids)))

    def put(
        self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], level: DirtyLevel
    ) -> None:
        """Write to the store alone, as the slots are still empty during a restore."""
        records = torch.zeros(len(ids), self.layout.floats)
        views = self.layout.views(records)
        for name, values in tensors.items():
            views[name].copy_(values)
        self.store.put(self.index.keys_of(shard, ids), records, level)

    def dirty_bytes(self) -> Counter[DirtyLevel]:
        return Counter({since: self._count_dirty(since) * self._row_bytes for since in DirtyLevel})

    @abstractmethod
    def trained_rows(self) -> Counter[Shard]: ...

    @abstractmethod
    def take_dirty(self, since: Since) -> Iterator[Rows]: ...

    @abstractmethod
    def _count_dirty(self, since: DirtyLevel) -> int: ...

    def reserve(self, rows: int) -> None:  # noqa: B027 (a store on disk grows by itself)
        """Make room for the first `rows` of a keyed table."""

    def gauges(self) -> Counter[str]:
        """Return the current sizes, for the `tiers/` metrics."""
        return Counter(slots=self.slots.count)

    def _make_room_in_slots(self, ids: int) -> int:
        """Grow if need be, for a batch of this many ids. Return the most moves that it can need."""
        needed = self.slots.needed(ids)
        if needed > self.slots.count:
            self._grow(min(needed * 5 // 4, self.index.count))
        return self.slots.make_room(ids)

    def _assign_slots(self, bags: Bags) -> tuple[Bags, Moves]:
        """Return the bags with slots for ids, and the moves that must precede their lookup.

        Their update goes in the order of the keys. That of the slots would round its sums in
        another way after a resume, which gives out new ones.
        """
        slots, order, moves = self.slots.assign(self.index.keys_of_bags(bags))
        return Bags(slots, bags.offsets, order), moves

    def _plan_swap(
        self, memory: HostMemory, incoming: Tensor, sources: Tensor, targets: Tensor
    ) -> list[Tensor]:
        """Work out `_swap`'s `plan`, from each move's records in `memory`. All lists are [moves].

        The plan has the keys that need initial values, then the counts of misses, loads and
        evictions, and then the swap operator's route.
        """
        counts = torch.stack([incoming, sources, targets]).count_nonzero(1)
        route = self._operators.route(len(memory.records), sources, targets)
        return [incoming.where(sources == 0, 0), counts, *route]

    def _swap(
        self, memory: HostMemory, slots: Tensor, plan: Sequence[Tensor], distinct: Tensor
    ) -> Tensor:
        """Exchange the slots' rows with `memory`, and initialise the rows that are new.

        Return four counts, on the device: the batch's `distinct` rows, its misses, the rows loaded
        from the store, and the rows evicted to it.
        """
        new_keys, counts, *route = plan
        parts = self.backend.buffers.parts(0)
        self._operators.swap(memory.records, list(parts.values()), slots, route)
        if not self._has_every_row:
            typed = list(self.layout.typed(parts).values())
            self._operators.make_rows(typed, slots, new_keys, self._initial_rows)
        return torch.cat([distinct[None], counts])

    def _rows(self, keys: Tensor, tensors: dict[str, Tensor], indices: Tensor) -> Iterator[Rows]:
        """Group keys by shard. The row of `keys[n]` is at `indices[n]` in the tensors."""
        for shard, chosen, ids in self.index.by_shard(keys):
            yield Rows(shard, ids, tensors, indices[chosen.to(indices.device)])

    def _grow(self, slots: int) -> None:
        """Take more ids than were planned. The device must be idle while the rows move."""
        synchronize(self._device)
        try:
            self._allocate_slots(slots)
        except torch.OutOfMemoryError:
            raise RunError(
                f"tables.{self.shards[0].table}: the batches in flight need a cache of {slots:,} "
                "rows, more than planned, and the device has no room for it. Set its cache_rows to "
                "that, give its features a max_length, or lower train.batch_size."
            ) from None
        synchronize(self._device)

    def _allocate_slots(self, slots: int) -> None:
        self.slots.grow(slots)
        self.backend.grow(slots + 1)
