"""Counts what the tables make each worker do in a step: the bytes that it moves and exchanges.

The counts follow `embeddings.sharding` and the kernels, from shapes and the ids' statistics. They
take a table's ids to spread evenly over its row shards, as hashed ids do.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from trainer.core.schema import ShardingType
from trainer.embeddings.plan import CachePlan, Plan, TablePlan, padded
from trainer.planner.cuts import Cut
from trainer.planner.memory_model import FLOAT_BYTES, ID_BYTES, REPLICA_COPIES, Footprint

LENGTH_BYTES = 4  # of a bag's length
COUNT_BYTES = 8  # of the number of ids that a worker asks of an unpooled shard
SORT_BYTES = 128  # read and written to label and sort one id
# How often a value is read or written on its way to the model and its gradient's way back:
SHARD_PASSES = 4  # on its shard's worker, by the lookup and the all-to-alls
HIERARCHICAL_PASSES = 24  # the same, if `HierarchicalReduce` sums it inside its node
MERGE_PASSES = 24  # on its sample's worker, by the all-to-alls and `Merge`
LONGEST_RUN = 2.0**40  # steps; a cache that takes longer to fill never evicts


class Work(NamedTuple):
    """One worker's work for the tables in a step. It adds up, so it is kept as an array [fields].

    Embeddings and their gradients count as `values`, since their type depends on the whole plan.
    """

    memory_bytes: float = 0  # read and written on the device
    memory_values: float = 0
    # What it gets from each worker. As many embeddings go back as gradients come.
    length_bytes: float = 0
    id_bytes: float = 0
    values: float = 0
    node_values: float = 0  # what its whole node gets from each, for a hierarchical reduce
    all_reduced: float = 0  # bytes
    swapped_bytes: float = 0  # into its caches, and as many out
    disk_reads: float = 0
    fp32_tables: float = 0  # replicated or cut by rows; any one keeps all sums in fp32


class TableWork(NamedTuple):
    """The `Work` [fields] that one table causes under one cut."""

    cut: Cut
    shard: np.ndarray  # on each worker that holds a shard
    place: np.ndarray  # on each worker that has one of the cut's places, even an empty one
    everywhere: np.ndarray  # on every worker, for its own samples

    def add_to(self, work: np.ndarray, workers: np.ndarray, times: int = 1) -> None:
        """Add it to `work` [workers, fields], given the worker of each of the cut's places."""
        if self.cut.sharding != "data_parallel":
            np.add.at(work, workers[: self.cut.shards], times * self.shard)
            np.add.at(work, workers, times * self.place)
        work += times * self.everywhere


class WorkCounter:
    """Counts the `Work` of tables, caches and whole plans, for one config and cluster."""

    def __init__(self, footprint: Footprint, node_size: int) -> None:
        self._footprint = footprint
        self._workers = footprint.workers
        self._node_size = node_size
        self.has_hierarchy = 1 < node_size < footprint.workers  # several nodes of several workers
        # The caches of a table's row shards are nearly all alike.
        self._cached_misses = cache(self._count_misses)

    def cut(self, name: str, sharding: ShardingType, by_rows: bool = False) -> Cut:
        return self._footprint.cut(name, sharding, self._node_size, by_rows)

    def of_plan(self, plan: Plan) -> np.ndarray:
        """Return the work [workers, fields]."""
        work = self.of_tables(plan.tables)
        for cache_plan in plan.caches:
            work[cache_plan.worker] += self.of_cache(cache_plan)
        return work

    def of_tables(self, tables: Mapping[str, TablePlan]) -> np.ndarray:
        """Return the work [workers, fields], without the misses of any caches."""
        work = np.zeros((self._workers, len(Work._fields)))
        for name, placed in tables.items():
            cut = self.cut(name, placed.sharding)
            self.of_table(cut).add_to(work, np.array(cut.workers_in(placed)))
        return work

    def of_cache(self, plan: CachePlan) -> Work:
        shards = tuple((shard.table, len(shard.rows)) for shard in plan.shards)
        row_bytes = self._footprint.row_layout(plan.shards[0]).bytes
        misses = self._cached_misses(shards, plan.slots)
        on_disk = plan.storage == "disk"
        reads = self._cached_misses(shards, plan.slots + plan.host_rows) if on_disk else 0
        return Work(swapped_bytes=misses * row_bytes, disk_reads=reads)

    def of_table(self, cut: Cut) -> TableWork:
        """Count all but the misses of its caches, if it has any."""
        if cut.sharding == "data_parallel":
            parts = Work(), Work(), self._replica(cut)
        elif cut.name in self._footprint.unpooled:
            parts = self._unpooled(cut)
        else:
            parts = self._pooled(cut)
        shard, place, everywhere = (np.array(part, dtype=float) for part in parts)
        everywhere += Work(fp32_tables=cut.row_blocks > 1 or cut.sharding == "data_parallel")
        return TableWork(cut, shard, place, everywhere)

    def _pooled(self, cut: Cut) -> tuple[Work, Work, Work]:
        """A shard gets a bag for every sample of the global batch, however few ids it holds."""
        footprint = self._footprint
        workers = self._workers
        width = padded(cut.columns)
        bags = footprint.local_bags(cut.name)
        ids = footprint.local_ids(cut.name) / cut.row_blocks
        is_hierarchical = cut.row_blocks > 1 and self.has_hierarchy
        sums = bags * width
        shard = Work(
            memory_bytes=self._kernel_bytes(cut, workers * ids),
            # The update reads its bag's gradient for each id.
            memory_values=workers * (ids * width + SHARD_PASSES * sums * (not is_hierarchical)),
            length_bytes=LENGTH_BYTES * bags,
            id_bytes=ID_BYTES * ids,
            values=0 if is_hierarchical else sums,
        )
        if is_hierarchical:
            place = Work(memory_values=HIERARCHICAL_PASSES * workers * sums, node_values=sums)
            nodes = -(-cut.shards // self._node_size)
            return shard, place, Work(memory_values=MERGE_PASSES * sums * nodes)
        # A lone worker's sums are the model's input as they are.
        return shard, Work(), Work(memory_values=MERGE_PASSES * sums * cut.shards * (workers > 1))

    def _unpooled(self, cut: Cut) -> tuple[Work, Work, Work]:
        """Each worker asks for its own batch's distinct rows, and expands them itself."""
        footprint = self._footprint
        width = padded(cut.columns)
        asked = footprint.distinct_rows(cut.name, footprint.batch) / cut.row_blocks
        shard = Work(
            memory_bytes=self._kernel_bytes(cut, self._workers * asked),
            memory_values=SHARD_PASSES * self._workers * asked * width,
            length_bytes=COUNT_BYTES,
            id_bytes=ID_BYTES * asked,
            values=asked * width,
        )
        everywhere = Work(
            memory_bytes=self._local_bytes(cut),
            memory_values=MERGE_PASSES * asked * width * cut.shards,
        )
        return shard, Work(), everywhere

    def _replica(self, cut: Cut) -> Work:
        """Every row gets a gradient, with one more column: whether any worker touched it."""
        gradient = FLOAT_BYTES * cut.rows * (padded(cut.columns) + 1)
        sums = self._footprint.local_bags(cut.name) * padded(cut.columns)
        return Work(
            # Each temporary is written and read once.
            memory_bytes=self._local_bytes(cut) + 2 * REPLICA_COPIES * gradient,
            memory_values=MERGE_PASSES * sums,
            all_reduced=gradient,
        )

    def _kernel_bytes(self, cut: Cut, ids: float) -> float:
        """A shard sorts its `ids` and reads a row for each. It rewrites each distinct row once."""
        footprint = self._footprint
        layout = footprint.row_layout(cut.largest_shard)
        distinct = footprint.distinct_rows(cut.name, footprint.config.train.batch_size)
        lookups = ids * (SORT_BYTES + FLOAT_BYTES * layout.parts["weights"])
        return lookups + 2 * layout.device_bytes * distinct / cut.row_blocks

    def _local_bytes(self, cut: Cut) -> float:
        """A worker sorts its own ids, reads a row for each, and adds a gradient to that row's."""
        row = FLOAT_BYTES * padded(cut.table.dim)
        return self._footprint.local_ids(cut.name) * (SORT_BYTES + 3 * row)

    def _count_misses(self, shards: tuple[tuple[str, int], ...], slots: int) -> float:
        """Return the rows that a full LRU cache misses in a step. `shards` has tables and rows.

        It holds the rows of as many recent steps as fill it, and misses those that one more step
        adds (Che's approximation).
        """
        footprint = self._footprint
        config = footprint.config

        def rows_in(steps: float) -> float:
            samples = steps * config.train.batch_size
            return sum(
                footprint.distinct_rows(name, samples) * rows / footprint.rows[name]
                for name, rows in shards
            )

        if rows_in(LONGEST_RUN) <= slots:
            return 0
        low = 1.0
        high = LONGEST_RUN
        while high > 1.01 * low:
            middle = (low * high) ** 0.5
            low, high = (middle, high) if rows_in(middle) < slots else (low, middle)
        return rows_in(low + 1) - rows_in(low)
