"""All of a worker's caches. Each of the first four methods is a stage of a step."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.embeddings.kernel import Bags
from trainer.embeddings.tiers.cache import Cache
from trainer.embeddings.tiers.disk import DiskStore, Fetched
from trainer.embeddings.tiers.slots import Moves


class Caches(list[Cache]):
    """Their kernels are the worker's last. A worker may have none."""

    def assign(self, bags: list[Bags], training: bool) -> tuple[list[Bags], list[Moves]]:
        others = len(bags) - len(self)
        assigned = [c.assign(part, training) for c, part in zip(self, bags[others:], strict=True)]
        return bags[:others] + [slots for slots, _ in assigned], [moves for _, moves in assigned]

    def fetch(self, moves: list[Moves]) -> list[Fetched | None]:
        return [
            cache.store.fetch(part) if isinstance(cache.store, DiskStore) else None
            for cache, part in zip(self, moves, strict=True)
        ]

    def swap(self, moves: list[Moves], fetched: Sequence[Fetched | None]) -> list[Tensor]:
        return [c.swap(part, rows) for c, part, rows in zip(self, moves, fetched, strict=True)]

    def write_back(self, evicted: list[Fetched | None]) -> Tensor:
        """Return how many rows the batch read from disk, and the bytes it read and wrote there."""
        counts = torch.zeros(3, dtype=torch.int64)
        for cache, part in zip(self, evicted, strict=True):
            if part and isinstance(cache.store, DiskStore):
                cache.store.write_back(part.outgoing)
                counts += torch.tensor([int(part.from_disk), *cache.store.log.take_bytes_moved()])
        return counts

    def traffic(self, swapped: list[Tensor], on_disk: Tensor | None = None) -> Counter[str]:
        """Name what `swap` and `write_back` counted for one batch."""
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
