"""How each sharding type cuts a table into shards, before those are given to workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Self

from trainer.core.schema import ShardingType, TableConfig, Tier
from trainer.embeddings.plan import Shard, TablePlan, padded


@dataclass(frozen=True)
class Cut:
    """A table in equal blocks of rows or of columns. The last block may be smaller."""

    name: str
    table: TableConfig
    table_rows: int  # for a keyed table, those that the plan has room for
    sharding: ShardingType
    # The places that it takes, each on one worker. A table of few rows leaves the last ones empty.
    places: int
    rows: int  # of a block
    columns: int
    by_rows: bool = False  # as in `TablePlan`

    @classmethod
    def of(
        cls,
        name: str,
        table: TableConfig,
        rows: int,
        sharding: ShardingType,
        workers: int,
        node_size: int,
    ) -> Self:
        if sharding == "data_parallel":
            return cls(name, table, rows, sharding, workers, rows, table.dim)
        if sharding == "column_wise":
            blocks = _column_blocks(padded(table.dim), workers)
            return cls(name, table, rows, sharding, blocks, rows, padded(table.dim) // blocks)
        blocks = {"table_wise": 1, "table_row_wise": node_size, "row_wise": workers}[sharding]
        return cls(name, table, rows, sharding, blocks, -(-rows // blocks), table.dim)

    @property
    def row_blocks(self) -> int:
        return -(-self.table_rows // self.rows)

    @property
    def shards(self) -> int:
        """The number of places that are not empty."""
        return self.row_blocks if self.sharding in ("row_wise", "table_row_wise") else self.places

    @property
    def largest_shard(self) -> Shard:
        return Shard(self.name, 0, range(self.rows), range(self.table.dim)[: self.columns])

    def on(self, workers: Iterable[int], storage: Tier = "device") -> TablePlan:
        """Give the shards to these `workers`, of which there is one for each place."""
        rows = range(self.table_rows)
        columns = range(self.table.dim)
        blocks = list(
            product(
                (rows[start : start + self.rows] for start in rows[:: self.rows]),
                (columns[start : start + self.columns] for start in columns[:: self.columns]),
            )
        )
        if self.sharding == "data_parallel":
            blocks *= self.places
        pairs = zip(workers, blocks, strict=False)
        shards = tuple(Shard(self.name, worker, *block) for worker, block in pairs)
        return TablePlan(self.sharding, shards, storage, self.by_rows)

    def workers_in(self, plan: TablePlan) -> list[int]:
        """Return the worker of each place, given what `on` made."""
        workers = [shard.worker for shard in plan.shards]
        empty = self.places - self.shards
        return [*workers, *range(workers[-1] + 1, workers[-1] + 1 + empty)]


def _column_blocks(width: int, workers: int) -> int:
    """Return the number of a table's column shards, whose widths must be equal multiples of 4.

    Aim at one shard for each worker. With several workers, make at least two if the width allows.
    """
    counts = [count for count in range(1, width // 4 + 1) if width // 4 % count == 0]
    count = max(count for count in counts if count <= workers)
    if count == 1 and workers > 1 and len(counts) > 1:
        return counts[1]
    return count
