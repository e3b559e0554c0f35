"""A plan: which rectangle of which table lives on which worker."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from trainer.embeddings.config import Sharding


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

    @property
    def cut_by_rows(self) -> bool:
        return self.shards[-1].rows.start > 0


@dataclass(frozen=True)
class Machine:
    """Where one worker runs."""

    node: str
    device: str  # cpu or cuda
    memory: int  # bytes: its share of the device's whole memory, whatever is free


def node_size(machines: Sequence[Machine]) -> int:
    """Return the workers of a node. With unequal nodes, runs of this many never span two."""
    return math.gcd(*Counter(machine.node for machine in machines).values())


@dataclass(frozen=True)
class Plan:
    machines: tuple[Machine, ...]
    tables: dict[str, TablePlan]

    def to_json(self) -> str:
        def shard(shard: Shard) -> dict[str, object]:
            rows, columns = shard.rows, shard.columns
            return {
                "worker": shard.worker,
                "rows": [rows.start, rows.stop],
                "columns": [columns.start, columns.stop],
            }

        tables = {
            name: {"sharding": table.sharding, "shards": [shard(s) for s in table.shards]}
            for name, table in self.tables.items()
        }
        workers = [asdict(machine) for machine in self.machines]
        return json.dumps({"workers": workers, "tables": tables}, indent=2)
