"""The sharding plan: which rows and columns of each table live on which worker, in which tier.

`trainer.planner` makes it, each worker builds its tables from it, and the run saves it as
plan.json. A `worker` is a rank.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from trainer.core.schema import ShardingType, Tier

# A cache assigns a batch's slots two ticks before its lookup, and swaps the rows in a tick later.
LEAST_LOOKAHEAD = 2


def padded(width: int) -> int:
    """Round a width up to a multiple of 4, as FBGEMM's kernels require."""
    return -(-width // 4) * 4


@dataclass(frozen=True)
class Shard:
    """A block of one table's rows and columns, and the worker that holds it."""

    table: str
    worker: int
    rows: range
    columns: range  # of the table's true width, without padding


@dataclass(frozen=True)
class TablePlan:
    """How one table is sharded, and the tier of all its shards."""

    sharding: ShardingType
    shards: tuple[Shard, ...]  # by row and then by column; under data_parallel, the replicas
    storage: Tier = "device"
    # Whether its shards get distinct ids and return single rows, though its bags could be pooled
    # there. Tables of sequences and of weighted bags always do.
    by_rows: bool = False

    @property
    def cut_by_rows(self) -> bool:
        """Whether the table has more than one block of rows."""
        return self.shards[-1].rows.start > 0


@dataclass(frozen=True)
class CachePlan:
    """Shards of one worker, tier and width that share a cache on its device."""

    storage: Tier
    shards: tuple[Shard, ...]
    cache_rows: int  # the slots planned for keeping rows between batches
    spare_slots: int  # added to those if they could not hold the rows of the batches in flight
    host_rows: int = 0  # of the host cache in front of the disk

    @property
    def slots(self) -> int:
        return self.cache_rows + self.spare_slots

    @property
    def rows(self) -> int:
        """The number of rows in all its shards, cached or not."""
        return sum(len(shard.rows) for shard in self.shards)

    @property
    def worker(self) -> int:
        return self.shards[0].worker


@dataclass(frozen=True)
class Machine:
    """The resources of one worker and its node, as the planner sees them."""

    node: str
    device: str  # cpu or cuda
    memory: int  # bytes: its share of the device's total memory, not of what is free
    node_memory: int  # bytes: its node's whole RAM
    node_disk: int  # bytes free in its node's `storage.dir`
    file_system: str  # of that folder


@dataclass(frozen=True)
class Needs:
    """The bytes that one worker needs once every row has been touched. On CPU, `device` is RAM."""

    device: int
    ram: int  # for its host and disk tiers, its data loader and its checkpoint staging buffer
    disk: int


def node_size(machines: Sequence[Machine]) -> int:
    """Return the number of workers on a node: TorchRec's `local_world_size`.

    If nodes differ, this is their greatest common divisor, so that no such group spans two nodes.
    """
    return math.gcd(*Counter(machine.node for machine in machines).values())


@dataclass(frozen=True)
class Plan:
    """Where every table and cache goes. `machines`, `buffers`, `spare` and `needs` go by rank."""

    machines: tuple[Machine, ...]
    tables: dict[str, TablePlan]
    buffers: tuple[int, ...]  # the bytes of each worker's checkpoint staging buffer
    spare: tuple[int, ...]  # the bytes of its GPU that are left over, where snapshots may wait too
    needs: tuple[Needs, ...]
    table_bytes: dict[str, int]  # with optimizer state
    caches: tuple[CachePlan, ...] = ()
    warnings: tuple[str, ...] = ()
    keyed: tuple[str, ...] = ()  # tables whose shards have the rows that there is room for so far
    unpooled: tuple[str, ...] = ()  # tables of sequences or weighted bags
    # How many batches before its lookup a batch's misses are known, and its reads from disk start.
    lookahead: int = LEAST_LOOKAHEAD

    def exchange(self, name: str) -> str:
        """Return what a table's shards send back: `pooled` sums, `rows`, or `none` for replicas."""
        table = self.tables[name]
        if table.sharding == "data_parallel":
            return "none"
        return "rows" if table.by_rows or name in self.unpooled else "pooled"

    @property
    def uses_disk(self) -> bool:
        return any(cache.storage == "disk" for cache in self.caches)

    @property
    def shardings(self) -> Counter[ShardingType]:
        """The number of tables of each sharding type."""
        return Counter(table.sharding for table in self.tables.values())

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_dict(self) -> dict[str, object]:
        """Return the content of plan.json. Ranges become half-open [start, stop] pairs."""

        def shard(shard: Shard) -> dict[str, object]:
            rows = shard.rows
            columns = shard.columns
            return {
                "worker": shard.worker,
                "rows": [rows.start, rows.stop],
                "columns": [columns.start, columns.stop],
            }

        def table(name: str, table: TablePlan) -> dict[str, object]:
            return {
                "sharding": table.sharding,
                "exchange": self.exchange(name),
                "storage": table.storage,
                "keyed": name in self.keyed,
                "bytes": self.table_bytes[name],
                "shards": [*map(shard, table.shards)],
            }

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
            "lookahead": self.lookahead,
        }


def as_ranges(numbers: Iterable[int]) -> list[range]:
    """Join consecutive numbers into ranges: [3, 4, 5, 0] gives [range(3, 6), range(0, 1)]."""
    ranges: list[range] = []
    for number in numbers:
        if ranges and ranges[-1].stop == number:
            ranges[-1] = range(ranges[-1].start, number + 1)
        else:
            ranges.append(range(number, number + 1))
    return ranges
