"""The host tier: a cache on the device, with its other rows in pinned RAM."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import CachePlan, Shard
from trainer.embeddings.storage.cache import Cache
from trainer.embeddings.storage.initial_rows import InitialRows
from trainer.embeddings.storage.store import Rows
from trainer.embeddings.tables.dirty import DirtyLevel, DirtyTracker, Since
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.hash_table import zeros
from trainer.ops.initializer import row_blocks
from trainer.ops.jagged import Bags, index_type
from trainer.ops.swap import operators_for
from trainer.runtime.growing_tensor import GrowingTensor
from trainer.runtime.host_memory import HostMemory
from trainer.runtime.memory_stats import node_ram


class HostStore:
    """Records in `memory`, and an array on the device with the number of each key's record.

    A GPU reads and writes the memory directly (UVA), so no separate scratch pad is needed. An
    evicted row takes the record of the row that replaces it, so both cross the bus at once, through
    one address translation. Memory grows only when a row is first touched.
    """

    def __init__(
        self, keys: int, layout: RowLayout, device: torch.device, most_keys: int | None = None
    ) -> None:
        """With `most_keys`, it may `grow` to so many, and nothing moves."""
        self.keys = keys
        self._layout = layout
        self._device = device
        self.memory = HostMemory(most_keys or keys, layout.floats, device)
        if most_keys:
            self._growing = GrowingTensor((most_keys + 1,), index_type(most_keys), device)
            self._growing.grow(keys + 1)
            self._record_of_key = self._growing.whole  # a graph would keep a shorter view's bounds
        else:
            self._record_of_key = zeros(keys + 1, index_type(keys), device)
        # Of each key, cached or not.
        self.dirty = DirtyTracker(keys + 1, device, most_keys and most_keys + 1)
        self._used = torch.zeros((), dtype=torch.int64, device=device)
        # Memory must be pinned up to `_used`, which the host cannot read without waiting. So it
        # counts as if every move added a record, and the device reports the excess asynchronously.
        # The excess only grows, so a stale value still gives an upper bound.
        self._moves = 0
        self._excess = torch.zeros((), dtype=torch.int64, pin_memory=device.type != "cpu")

    def grow(self, keys: int) -> None:
        self.keys = keys
        self._growing.grow(keys + 1)
        self.dirty.grow(keys + 1)

    def preallocate(self, rows: InitialRows) -> None:
        """Initialise and pin every row now, each in the record whose number is its key."""
        self.memory.pin(self.keys)
        self._used.fill_(self.keys)
        for block in row_blocks(self.keys, self._layout.floats, self._device):
            keys = torch.arange(block.start + 1, block.stop + 1, device=self._device)
            records = torch.zeros(len(keys), self._layout.floats, device=self._device)
            self._layout.views(records)["weights"].copy_(rows.initial(keys))
            self.memory.records[1:][block] = records
            self._record_of_key[1:][block] = keys

    def reserve(self, moves: int) -> None:
        """Pin enough memory for this many more moves."""
        if not self.memory.is_pinned:
            self._excess.copy_(self._moves - self._used, non_blocking=True)
            self._moves += moves
            self.memory.pin(self._moves - int(self._excess))

    def locate(self, incoming: Tensor, outgoing: Tensor) -> tuple[Tensor, Tensor]:
        """Return each incoming key's record and each outgoing key's new one, and note the latter.

        All four are [moves]. An incoming row that was never stored has record 0.
        """
        sources = self._record_of_key[incoming].long()
        leaves = outgoing != 0
        adds = leaves & (sources == 0)
        targets = torch.where(adds, adds.cumsum(0) + self._used, sources.where(leaves, 0))
        self._used += adds.sum()
        scatter = operators_for(self._device).scatter
        scatter(self._record_of_key, incoming, incoming.new_zeros(1))
        scatter(self._record_of_key, outgoing, targets)
        return sources, targets

    def find(self, keys: Tensor) -> Tensor:
        """Return the number of each key's record, as a CPU tensor."""
        return self._record_of_key[keys.to(self._device)].long().cpu()

    def get(self, keys: Tensor) -> Tensor:
        return self.memory.records[self.find(keys)]

    def put(self, keys: Tensor, records: Tensor, level: DirtyLevel) -> None:
        numbers = self.find(keys)
        is_new = numbers == 0
        added = int(is_new.count_nonzero())
        numbers[is_new] = torch.arange(1, added + 1) + int(self._used)
        self.reserve(added)
        self._used += added
        self.memory.records.index_copy_(0, numbers, records)
        keys = keys.to(self._device)
        self._record_of_key[keys] = numbers.to(self._record_of_key)
        self.dirty.set(keys, level)


class HostMoves(NamedTuple):
    """A batch's moves, located in the host store."""

    slots: Tensor  # [moves]
    plan: Sequence[Tensor]  # from `Cache._plan_swap`
    distinct: Tensor  # []: how many rows the batch has, hits included


class HostCache(Cache):
    """A cache over a `HostStore`. A batch goes through `make_room`, `assign` and `swap`.

    A CUDA graph can replay the last two, until the batch's size changes.
    """

    store: HostStore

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
        if spec.tables[lookups[0].table].is_keyed:
            most_rows = node_ram() // self.layout.bytes
            self.store = HostStore(1, self.layout, device, most_rows)
            return
        self.store = HostStore(self.index.count, self.layout, device)
        if spec.preallocates:
            self.store.preallocate(self._initial_rows)
            self._has_every_row = True

    def reserve(self, rows: int) -> None:
        if rows > self.store.memory.capacity:
            raise RunError(
                f"tables.{self.shards[0].table}: its rows have outgrown the node's RAM. Give it a "
                "max_rows, or set its storage to disk."
            )
        if rows > self.store.keys:
            self.store.grow(min(2 * rows, self.store.memory.capacity))

    def make_room(self, ids: int) -> None:
        """Prepare for a batch of this many ids, padding included, on the stream of `assign`.

        Call it once for each batch, after the `assign` of the batch before has been issued.
        """
        self.store.reserve(self._make_room_in_slots(ids))

    def assign(self, bags: Bags, training: bool) -> tuple[Bags, HostMoves]:
        """Return the bags with slots for ids, and the moves that `swap` must make before lookup."""
        slot_bags, moves = self._assign_slots(bags)
        if training:
            self.store.dirty.touch(bags, self.index.first_keys)
        # Done here because PCIe limits the step, so the swap's lane should only move rows.
        sources, targets = self.store.locate(moves.incoming, moves.outgoing)
        plan = self._plan_swap(self.store.memory, moves.incoming, sources, targets)
        return slot_bags, HostMoves(moves.slots, plan, moves.distinct)

    def swap(self, moves: HostMoves) -> Tensor:
        """Make the moves, and return the counts that `Cache._swap` describes."""
        return self._swap(self.store.memory, moves.slots, moves.plan, moves.distinct)

    def trained_rows(self) -> Counter[Shard]:
        counts = Counter[Shard]()
        for shard in self.shards:
            keys = self.index.key_range(shard)
            counts[shard] = self.store.dirty.count(DirtyLevel.IN_FULL, slice(keys.start, keys.stop))
        return counts

    def take_dirty(self, since: Since) -> Iterator[Rows]:
        cached = self.backend.buffers.tensors(0)
        stored = self.layout.views(self.store.memory.records)
        for keys in self.store.dirty.find(since):
            slots = self.slots.hash_table.find(keys)
            is_cached = slots != 0
            evicted = keys[~is_cached]
            yield from self._rows(keys[is_cached], cached, slots[is_cached])
            yield from self._rows(evicted, stored, self.store.find(evicted))
        self.store.dirty.mark_saved(since)

    def _count_dirty(self, since: DirtyLevel) -> int:
        return self.store.dirty.count(since)
