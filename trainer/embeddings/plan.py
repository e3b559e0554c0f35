"""A plan: which rectangle of which table lives on which worker, and in which tier."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from trainer.core.schema import Sharding, Tier


def padded(width: int) -> int:
    """FBGEMM's kernels take only widths that are multiples of 4."""
    return -(-width // 4) * 4


@dataclass(frozen=True)
class Shard:
    table: str
    worker: int
    rows: range
    columns: range  # of the table's true width, without padding


@dataclass(frozen=True)
class TablePlan:
    sharding: Sharding
    shards: tuple[Shard, ...]  # by row and then by column; under data_parallel, the replicas
    storage: Tier = "device"

    @property
    def cut_by_rows(self) -> bool:
        return self.shards[-1].rows.start > 0


@dataclass(frozen=True)
class CachePlan:
    """Shards of one worker, tier and width that share a cache on its device."""

    storage: Tier
    shards: tuple[Shard, ...]
    cache_rows: int
    spare_slots: int  # beyond those, for the rows of the batches in flight
    host_rows: int = 0  # of the host cache in front of the disk

    @property
    def slots(self) -> int:
        return self.cache_rows + self.spare_slots

    @property
    def rows(self) -> int:
        return sum(len(shard.rows) for shard in self.shards)

    @property
    def worker(self) -> int:
        return self.shards[0].worker


@dataclass(frozen=True)
class Machine:
    """Where one worker runs."""

    node: str
    device: str  # cpu or cuda
    memory: int  # bytes: its share of the device's whole memory, whatever is free
    node_memory: int  # bytes: its node's whole RAM
    node_disk: int  # bytes free in its node's `storage.dir`
    file_system: str  # of that folder


@dataclass(frozen=True)
class Needs:
    """One worker's bytes, once every row has been touched. A CPU's device memory is RAM too."""

    device: int
    ram: int  # for its tiers and its snapshots
    disk: int


def node_size(machines: Sequence[Machine]) -> int:
    """Return the workers of a node. With unequal nodes, runs of this many never span two."""
    return math.gcd(*Counter(machine.node for machine in machines).values())


@dataclass(frozen=True)
class Plan:
    machines: tuple[Machine, ...]
    tables: dict[str, TablePlan]
    buffers: tuple[int, ...]  # each worker's bytes for snapshots
    needs: tuple[Needs, ...]
    table_bytes: dict[str, int]  # with optimizer state
    caches: tuple[CachePlan, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def uses_disk(self) -> bool:
        return any(cache.storage == "disk" for cache in self.caches)

    @property
    def shardings(self) -> Counter[Sharding]:
        """How many tables have each."""
        return Counter(table.sharding for table in self.tables.values())

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_dict(self) -> dict[str, object]:
        def shard(shard: Shard) -> dict[str, object]:
            rows = shard.rows
            columns = shard.columns
            return {
                "worker": shard.worker,
                "rows": [rows.start, rows.stop],
                "columns": [columns.start, columns.stop],
            }

        def table(name: str, table: TablePlan) -> dict[str, object]:
            place = {"sharding": table.sharding, "storage": table.storage}
            return place | {"bytes": self.table_bytes[name], "shards": [*map(shard, table.shards)]}

        def cache(cache: CachePlan) -> dict[str, object]:
            tables = list(dict.fromkeys(shard.table for shard in cache.shards))
            sizes = {key: value for key, value in vars(cache).items() if key != "shards"}
            return {"worker": cache.worker, "tables": tables} | sizes

        return {
            "workers": [
                asdict(machine) | {"buffer": buffer, "needs": asdict(needs)}
                for machine, buffer, needs in zip(
                    self.machines, self.buffers, self.needs, strict=True
                )
            ],
            "tables": {name: table(name, placed) for name, placed in self.tables.items()},
            "caches": list(map(cache, self.caches)),
        }
