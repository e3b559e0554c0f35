"""`TableGroup`: those shards of a worker that one backend trains, in whichever tier they lie."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import CachePlan, Shard
from trainer.embeddings.storage.device import DeviceStore
from trainer.embeddings.storage.disk.cache import DiskCache
from trainer.embeddings.storage.host import HostCache
from trainer.embeddings.storage.store import TrainedRowStore
from trainer.embeddings.tables.backend import Backend
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.id_index import IdIndex
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.embeddings.tables.selection import backend_for
from trainer.ops.initializer import fill_initial
from trainer.ops.jagged import Bags

_CACHE_OF_TIER: dict[str, type[HostCache | DiskCache]] = {"host": HostCache, "disk": DiskCache}


class GroupPlan(NamedTuple):
    """What one backend looks up."""

    lookups: list[Shard]  # the shard of each feature in its bags, so a shard may repeat
    cache: CachePlan | None = None  # None if the shards are on the device
    # Whether the shards lie end to end as one table, which ends in a spare row. As separate tables
    # of a backend, they would all need the same number of bags. A cached stack has only one shard.
    is_stacked: bool = False


class TableGroup:
    """A `backend`, and the `store` through which checkpoints reach its rows.

    `resident` is that same store if the rows are all on the device, and None if they are cached.
    """

    backend: Backend
    store: TrainedRowStore
    resident: DeviceStore | None = None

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
        self.index = IdIndex(plan.lookups, device)
        # The key of each feature's id 0. A stack's bags are one feature, whose ids are keys.
        self._first_keys = self.index.first_keys[:1] if plan.is_stacked else self.index.first_keys
        if plan.cache:
            make_cache = _CACHE_OF_TIER[plan.cache.storage]
            cache = make_cache(spec, plan.cache, plan.lookups, depth, device, dtype)
            self.backend = cache.backend
            self.store = cache
            return
        shards = self.index.shards
        if plan.is_stacked:
            self.backend, views = _stacked(spec, shards, device)
        else:
            self.backend, views = _side_by_side(spec, shards, plan.lookups, device, dtype)
        self.resident = DeviceStore(dict(zip(shards, views, strict=True)), self.index, device)
        self.store = self.resident

    def initialize(self) -> None:
        """Give every row its initial value. A cache makes a row only when it is first needed."""
        if not self.resident:
            return
        seed = self._spec.seed
        for shard, tensors in self.resident.tensors.items():
            scale = self._spec.tables[shard.table].init_scale
            fill_initial(tensors["weights"], seed, shard.table, scale, shard.rows, shard.columns)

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
    shapes = [ShardShape(len(shard.rows), RowLayout.of(spec, shard)) for shard in shards]
    make_backend = backend_for([shape.layout for shape in shapes], device)
    optimizer = spec.optimizer_of(shards[0].table)
    backend = make_backend(shapes, list(map(shards.index, lookups)), optimizer, device, dtype)
    return backend, [backend.buffers.tensors(n) for n in range(len(shards))]


def _stacked(
    spec: EmbeddingSpec, shards: Sequence[Shard], device: torch.device
) -> tuple[Backend, list[dict[str, Tensor]]]:
    """Return a backend with one table for shards of one row layout, and each shard's tensors."""
    sizes = [*(len(shard.rows) for shard in shards), 1]
    shape = ShardShape(sum(sizes), RowLayout.of(spec, shards[0]))
    backend = FbgemmBackend([shape], [0], spec.optimizer_of(shards[0].table), device)
    pieces = {name: tensor.split(sizes) for name, tensor in backend.buffers.tensors(0).items()}
    return backend, [{name: pieces[name][n] for name in pieces} for n in range(len(shards))]
