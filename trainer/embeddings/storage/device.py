"""The device tier: shards of which every row is in one device's memory. That may be a CPU."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product

import torch
from torch import Tensor

from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import Rows, row_bytes
from trainer.embeddings.tables.dirty import DirtyLevel, DirtyTracker, Since
from trainer.embeddings.tables.id_index import IdIndex


class DenseStore:
    """The `RowStore` of whole shards, given views [rows, ...] of each one's `tensors`."""

    def __init__(self, tensors: dict[Shard, dict[str, Tensor]]) -> None:
        self.tensors = tensors
        self.shards = list(tensors)

    def get(self, shard: Shard, ids: Tensor) -> dict[str, Tensor]:
        rows = self._rows(shard, ids)
        return {name: tensor[rows].cpu() for name, tensor in self.tensors[shard].items()}

    def put(
        self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], level: DirtyLevel
    ) -> None:
        rows = self._rows(shard, ids)
        for name, values in tensors.items():
            held = self.tensors[shard][name]
            held.index_copy_(0, rows, values.to(held))

    def gather(self, shard: Shard, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return fp32 weights [some rows, width], and the index [ids] of each id among them.

        `ids` are on the shard's device, and relative to its first row.
        """
        weights = self.tensors[shard]["weights"]
        if not weights.is_cpu and weights.dtype == torch.float32:
            return weights, ids
        return weights.index_select(0, ids).float(), torch.arange(len(ids), device=ids.device)

    def _rows(self, shard: Shard, ids: Tensor) -> Tensor:
        return ids.to(self.tensors[shard]["weights"].device) - shard.rows.start


class DeviceStore(DenseStore):
    """The `TrainedRowStore` of whole shards. `dirty` goes by key."""

    def __init__(
        self,
        tensors: dict[Shard, dict[str, Tensor]],
        index: IdIndex,
        device: torch.device,
        most_rows: int | None = None,
    ) -> None:
        """With `most_rows`, its only shard may grow to so many."""
        super().__init__(tensors)
        self._index = index
        self._device = device
        self.dirty = DirtyTracker(self.rows, device, most_rows)

    @property
    def rows(self) -> int:
        return sum(len(tensors["weights"]) for tensors in self.tensors.values())

    def grow_into(self, tensors: dict[str, Tensor]) -> None:
        """Follow the only shard into larger tensors."""
        self.tensors[self.shards[0]] = tensors
        self.dirty.grow(self.rows)

    def put(
        self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], level: DirtyLevel
    ) -> None:
        ids = ids.to(self._device)
        super().put(shard, ids, tensors, level)
        self.dirty.set(self._index.keys_of(shard, ids), level)

    def dirty_bytes(self) -> Counter[DirtyLevel]:
        sizes = Counter[DirtyLevel]()
        for (shard, tensors), since in product(self.tensors.items(), DirtyLevel):
            sizes[since] += self.dirty.count(since, self._window(shard)) * row_bytes(tensors)
        return sizes

    def trained_rows(self) -> Counter[Shard]:
        count = partial(self.dirty.count, DirtyLevel.IN_FULL)
        return Counter({shard: count(self._window(shard)) for shard in self.shards})

    def take_dirty(self, since: Since) -> Iterator[Rows]:
        for shard, tensors in self.tensors.items():
            for rows in self.dirty.find(since, self._window(shard)):
                yield Rows(shard, rows + shard.rows.start, tensors, rows)
        self.dirty.mark_saved(since)

    def _window(self, shard: Shard) -> slice:
        keys = self._index.key_range(shard)
        return slice(keys.start, keys.stop)
