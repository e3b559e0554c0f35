"""`TableGroup`: those shards of a worker that one backend trains, in whichever tier they lie."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import CachePlan, Shard
from trainer.embeddings.storage.cache import Cache
from trainer.embeddings.storage.device import DeviceStore
from trainer.embeddings.storage.disk.cache import DiskCache
from trainer.embeddings.storage.host import HostCache
from trainer.embeddings.storage.store import TrainedRowStore
from trainer.embeddings.tables.backend import Backend
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.id_index import IdIndex
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.embeddings.tables.selection import backend_for
from trainer.ops.initializer import fill_initial
from trainer.ops.jagged import Bags
from trainer.runtime.memory_stats import total_memory

_CACHE_OF_TIER: dict[str, type[HostCache | DiskCache]] = {"host": HostCache, "disk": DiskCache}

# How a keyed table grows on the device: by a factor, and by at least so many rows.
GROWTH = 1.125
LEAST_GROWTH = 2**14


class GroupPlan(NamedTuple):
    """What one backend looks up."""

    lookups: list[Shard]  # the shard of each feature in its bags, so a shard may repeat
    cache: CachePlan | None = None  # None if the shards are on the device
    # Whether the shards lie end to end as one table. As separate tables of a backend, they would
    # all need the same number of bags. A cached stack has only one shard.
    is_stacked: bool = False


class TableGroup:
    """A `backend`, and the `store` through which checkpoints reach its rows.

    `resident` is that same store if the rows are all on the device, and None if they are cached.
    `keyed_shards` share one table, which grows. The store knows it as the first of them.
    """

    backend: Backend
    store: TrainedRowStore
    resident: DeviceStore | None = None
    _cache: Cache | None = None

    def __init__(
        self,
        spec: EmbeddingSpec,
        plan: GroupPlan,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        depth: int = 1,
    ) -> None:
        """Allocate the shards, as zeros. `dtype` is that of the lookup's output.

        `depth` is the number of batches whose rows a cache must hold at once.
        """
        self._spec = spec
        # All of a group's tables have the same.
        self.optimizer = spec.optimizer_of(plan.lookups[0].table)
        self.is_frozen = spec.tables[plan.lookups[0].table].frozen
        self.keyed_shards: list[Shard] = []
        if spec.tables[plan.lookups[0].table].is_keyed:
            self.keyed_shards = list(dict.fromkeys(plan.lookups))
            plan = GroupPlan(plan.lookups[:1] * len(plan.lookups), plan.cache)
        self.index = IdIndex(plan.lookups, device)
        # The key of each feature's id 0. A stack's bags are one feature, whose ids are keys.
        self._first_keys = self.index.first_keys[:1] if plan.is_stacked else self.index.first_keys
        if plan.cache:
            make_cache = _CACHE_OF_TIER[plan.cache.storage]
            cache = make_cache(spec, plan.cache, plan.lookups, depth, device, dtype)
            self.backend = cache.backend
            self.store = self._cache = cache
            return
        shards = self.index.shards
        if plan.is_stacked:
            self.backend, views = _stacked(spec, shards, device, dtype)
        else:
            self.backend, views = _side_by_side(spec, shards, plan.lookups, device, dtype)
        most_rows = None
        if self.keyed_shards:
            self.backend.grow(LEAST_GROWTH)  # after which its rows stay where they are
            views = [self.backend.buffers.tensors(0)]
            most_rows = total_memory(device) // RowLayout.of(spec, shards[0]).bytes
        tensors = dict(zip(shards, views, strict=True))
        self.store = self.resident = DeviceStore(tensors, self.index, device, most_rows)

    def initialize(self) -> None:
        """Give every row its initial value. A cache makes a row only when it is first needed."""
        if not self.resident or self.keyed_shards:
            return
        seed = self._spec.seed
        for shard, tensors in self.resident.tensors.items():
            scale = self._spec.tables[shard.table].init_scale
            fill_initial(tensors["weights"], seed, shard.table, scale, shard.rows, shard.columns)

    def reserve(self, rows: int) -> None:
        """Make room for so many rows of keyed shards. The device may go on working meanwhile."""
        try:
            if self._cache:
                self._cache.reserve(rows)
            elif self.resident and rows > self.resident.rows:
                self.backend.grow(max(int(GROWTH * rows), rows + LEAST_GROWTH))
                self.resident.grow_into(self.backend.buffers.tensors(0))
        except torch.OutOfMemoryError:
            raise RunError(
                f"tables.{self.keyed_shards[0].table}: the device has no room for {rows:,} rows. "
                "Give it a max_rows, or set its storage to a lower tier."
            ) from None

    def places_of(self, rows: Tensor) -> Tensor:
        """Return where the backend has these rows of keyed shards. A cache must hold them."""
        if not self._cache:
            return rows
        return self._cache.slots.hash_table.find(rows + self._cache.index.first_keys[0])

    def mark_dirty(self, bags: Bags) -> None:
        """Mark a batch's rows as unsaved. A cache marks its own, as it assigns their slots."""
        if self.resident and not self.is_frozen:
            self.resident.dirty.touch(bags, self._first_keys)


def _side_by_side(
    spec: EmbeddingSpec,
    shards: Sequence[Shard],
    lookups: Sequence[Shard],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Backend, list[dict[str, Tensor]]]:
    """Return a backend with a table for each shard, and each shard's tensors."""
    is_keyed = spec.tables[shards[0].table].is_keyed
    shapes = [ShardShape(1 if is_keyed else len(x.rows), RowLayout.of(spec, x)) for x in shards]
    make_backend = backend_for(device)
    optimizer = spec.optimizer_of(shards[0].table)
    backend = make_backend(shapes, list(map(shards.index, lookups)), optimizer, device, dtype)
    return backend, [backend.buffers.tensors(n) for n in range(len(shards))]


def _stacked(
    spec: EmbeddingSpec, shards: Sequence[Shard], device: torch.device, dtype: torch.dtype
) -> tuple[Backend, list[dict[str, Tensor]]]:
    """Return a backend with one table for shards of one row layout, and each shard's tensors."""
    sizes = [len(shard.rows) for shard in shards]
    shape = ShardShape(sum(sizes), RowLayout.of(spec, shards[0]))
    optimizer = spec.optimizer_of(shards[0].table)
    backend = backend_for(device)([shape], [0], optimizer, device, dtype)
    pieces = {name: tensor.split(sizes) for name, tensor in backend.buffers.tensors(0).items()}
    return backend, [{name: pieces[name][n] for name in pieces} for n in range(len(shards))]
