"""All of a worker's caches, as the pipeline's stages call them.

A batch goes through `assign` and `swap`. With disk tables, `find`, `read_ahead` and `fetch` come
between the two, and `write_back` after. Their lists have an item for each disk cache only.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.embeddings.storage.cache import Cache
from trainer.embeddings.storage.disk import DiskMoves, DiskStore, Fetched
from trainer.embeddings.storage.slots import Moves
from trainer.ops.jagged import Bags


class Caches(list[Cache]):
    """Applies each stage to every cache of a worker, which may have none."""

    def __init__(self) -> None:
        self._places: list[int] = []  # each cache's index in `TableGroup.kernels`

    def add(self, place: int, cache: Cache) -> None:
        self._places.append(place)
        self.append(cache)

    def assign(self, bags: list[Bags], training: bool) -> tuple[list[Bags], list[Moves]]:
        """Return every backend's bags, as slots where it has a cache, and each cache's moves."""
        slot_bags = list(bags)
        all_moves = []
        for place, cache in zip(self._places, self, strict=True):
            slot_bags[place], moves = cache.assign(bags[place], training)
            all_moves.append(moves)
        return slot_bags, all_moves

    def find(self, moves: list[Moves]) -> list[DiskMoves]:
        pairs = zip(self, moves, strict=True)
        return [c.store.find(part) for c, part in pairs if isinstance(c.store, DiskStore)]

    def read_ahead(self, found: list[DiskMoves]) -> list[Tensor]:
        return list(map(DiskStore.read_ahead, self._disks(), found))

    def fetch(self, found: list[DiskMoves], bytes_read: list[Tensor]) -> list[Fetched]:
        return list(map(DiskStore.fetch, self._disks(), found, bytes_read))

    def swap(self, moves: list[Moves], fetched: Sequence[Fetched] = ()) -> list[Tensor]:
        pairs = zip(self, moves, strict=True)
        rows = iter(fetched)
        return [cache.swap(part, next(rows) if cache.on_disk else None) for cache, part in pairs]

    def write_back(self, evicted: list[Fetched]) -> Tensor:
        """Store the evicted rows. Return the batch's rows read, bytes read and bytes written."""
        counts = torch.zeros(3, dtype=torch.int64)
        for store, part in zip(self._disks(), evicted, strict=True):
            store.write_back(part)
            counts[:2] += part.read
            counts[1:] += torch.tensor(store.log.take_bytes_moved())
        return counts

    def traffic(self, swapped: list[Tensor], on_disk: Tensor | None = None) -> Counter[str]:
        """Name what `swap` and `write_back` counted for one batch, for `tier_metrics`."""
        traffic = Counter(batches=1)
        for cache, counts in zip(self, swapped, strict=True):
            distinct, misses, came, went = counts.tolist()
            traffic.update(distinct=distinct, misses=misses, rows_in=came, rows_out=went)
            traffic.update(bytes_in=came * cache.record.bytes, bytes_out=went * cache.record.bytes)
        if on_disk is not None:
            rows, read, written = on_disk.tolist()
            traffic.update(disk_rows_read=rows, disk_bytes_read=read, disk_bytes_written=written)
        return traffic

    def levels(self) -> Counter[str]:
        return sum((cache.levels() for cache in self), Counter(workers=1))

    def _disks(self) -> list[DiskStore]:
        return [cache.store for cache in self if isinstance(cache.store, DiskStore)]
