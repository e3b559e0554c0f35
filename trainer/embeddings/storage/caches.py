"""All of a worker's caches, as the pipeline's stages call them.

A batch goes through `make_room`, `assign` and `swap`. With disk tables, `find`, `read_ahead` and
`fetch` come before the swap, and `write_back` after. Their lists have an item for each disk cache.
Without disk tables, `assign` and `swap` are device work alone, which a CUDA graph can replay.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.storage.cache import Cache
from trainer.embeddings.storage.disk.cache import DiskCache, DiskMoves
from trainer.embeddings.storage.disk.store import Fetched, Found
from trainer.embeddings.storage.host import HostCache, HostMoves
from trainer.embeddings.storage.table_group import TableGroup
from trainer.ops.jagged import Bags


class AllMoves(NamedTuple):
    """One batch's moves, for each cache of each tier."""

    host: list[HostMoves]
    disk: list[DiskMoves]


class Caches:
    """Applies each stage to every cache of a worker, which may have none."""

    def __init__(self, groups: Sequence[Sequence[TableGroup]]) -> None:
        """`groups` has each sharding's groups, as the `bags` of `assign` have their bags."""
        self._groups = groups
        # Each cache, by the indices of its sharding and its group.
        self._host: dict[tuple[int, int], HostCache] = {}
        self._disk: dict[tuple[int, int], DiskCache] = {}
        for sharding, its_groups in enumerate(groups):
            for index, group in enumerate(its_groups):
                if isinstance(group.store, HostCache):
                    self._host[sharding, index] = group.store
                elif isinstance(group.store, DiskCache):
                    self._disk[sharding, index] = group.store

    def __iter__(self) -> Iterator[Cache]:
        yield from self._host.values()
        yield from self._disk.values()

    def make_room(self, id_capacities: list[list[int]]) -> None:
        """Do the host's part of the next `assign`, given the `len(bags.ids)` of each group.

        Call it once for each batch, outside any graph, on the stream of `assign`, and after the
        batch before has had its `assign` issued. Memory moves only within `depth` batches of a
        change of the capacities. Disk caches need no call.
        """
        for (sharding, group), host in self._host.items():
            host.make_room(id_capacities[sharding][group])

    def assign(self, bags: list[list[Bags]], training: bool) -> tuple[list[list[Bags]], AllMoves]:
        """Return every group's bags, as slots where it has a cache, and the caches' moves."""
        slot_bags = [list(of_sharding) for of_sharding in bags]
        moves = AllMoves([], [])
        for (sharding, group), host in self._host.items():
            trains = training and not self._groups[sharding][group].is_frozen
            slot_bags[sharding][group], host_moves = host.assign(bags[sharding][group], trains)
            moves.host.append(host_moves)
        for (sharding, group), disk in self._disk.items():
            trains = training and not self._groups[sharding][group].is_frozen
            slot_bags[sharding][group], disk_moves = disk.assign(bags[sharding][group], trains)
            moves.disk.append(disk_moves)
        return slot_bags, moves

    def find(self, moves: AllMoves) -> list[Found]:
        return list(map(DiskCache.find, self._disk.values(), moves.disk))

    def read_ahead(self, found: list[Found]) -> list[Tensor]:
        pairs = zip(self._disk.values(), found, strict=True)
        return [cache.store.read_ahead(rows) for cache, rows in pairs]

    def fetch(self, found: list[Found], bytes_read: list[Tensor]) -> list[Fetched]:
        triples = zip(self._disk.values(), found, bytes_read, strict=True)
        return [cache.store.fetch(rows, read) for cache, rows, read in triples]

    def swap(self, moves: AllMoves, fetched: Sequence[Fetched] = ()) -> list[Tensor]:
        """Make the moves, and return each cache's counts, on the device."""
        return [
            *map(HostCache.swap, self._host.values(), moves.host),
            *map(DiskCache.swap, self._disk.values(), moves.disk, fetched),
        ]

    def write_back(self, evicted: list[Fetched]) -> Tensor:
        """Store the evicted rows. Return the batch's rows read, bytes read and bytes written."""
        counts = torch.zeros(3, dtype=torch.int64)
        for cache, rows in zip(self._disk.values(), evicted, strict=True):
            cache.store.write_back(rows)
            counts[:2] += rows.read
            counts[1:] += torch.tensor(cache.store.log.take_bytes_moved())
        return counts

    def traffic(self, swapped: list[Tensor], on_disk: Tensor | None = None) -> Counter[str]:
        """Name what `swap` and `write_back` counted for one batch, for `tier_metrics`."""
        traffic = Counter(batches=1)
        for cache, counts in zip(self, swapped, strict=True):
            distinct, misses, rows_in, rows_out = counts.tolist()
            size = cache.layout.bytes
            traffic.update(distinct=distinct, misses=misses, rows_in=rows_in, rows_out=rows_out)
            traffic.update(bytes_in=rows_in * size, bytes_out=rows_out * size)
        if on_disk is not None:
            rows, read, written = on_disk.tolist()
            traffic.update(disk_rows_read=rows, disk_bytes_read=read, disk_bytes_written=written)
        return traffic

    def gauges(self) -> Counter[str]:
        """Return the caches' current sizes, for `tier_metrics`."""
        return sum((cache.gauges() for cache in self), Counter(workers=1))
