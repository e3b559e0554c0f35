"""Counts what the tables make each worker do in a step: the bytes that it moves and exchanges.

The counts follow `embeddings.sharding` and the kernels, from shapes and the ids' statistics. They
take a table's ids to spread evenly over its row shards, as hashed ids do, but for its hottest row.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from trainer.core.schema import ShardingType
from trainer.embeddings.plan import CachePlan, Plan, TablePlan, padded
from trainer.planner.cuts import Cut
from trainer.planner.memory_model import FLOAT_BYTES, Footprint

# Read and written on the device:
SORT_BYTES = 128  # to label and sort one id
DEDUPLICATION_BYTES = 48  # to find a sorted id's place among the distinct ones
PACKING_BYTES = 32  # to put an id into its message, and to take it out
BAG_BYTES = 24  # to pack a bag's length, and to turn it into an offset
# How often a value is read or written on its way to the model and its gradient's way back, without
# the collectives' own copies:
MERGE_PASSES = 2  # for each value that the merge reads, and for each that it writes
HIERARCHICAL_PASSES = 14  # on its shard's node, if `HierarchicalReduce` sums it there
REPLICA_PASSES = 6  # of a replica's rows: its dense gradient, and the update from that
LONGEST_RUN = 2.0**40  # steps; a cache that takes longer to fill never evicts


class StepWork(NamedTuple):
    """One worker's work for the tables in a step. It adds up, so it is kept as an array [fields].

    Embeddings and their gradients count as values, since their type depends on the whole plan.
    """

    memory_bytes: float = 0  # read and written on the device
    memory_values: float = 0  # the same, for pooled sums and their gradients
    update_bytes: float = 0  # the part of those two that is the update of its shards
    # What it gets from each worker, before padding. As many values go back as gradients come.
    lengths: float = 0
    ids: float = 0
    values: float = 0
    node_values: float = 0  # what its whole node gets from each, for a hierarchical reduce
    row_ids: float = 0  # distinct ids, whose rows go back
    row_values: float = 0
    all_reduced: float = 0  # bytes
    swapped_bytes: float = 0  # into its caches, and as many out
    disk_reads: float = 0
    caches: float = 0
    # The plan's tables of each kind, on every worker.
    pooled_tables: float = 0
    pooled_row_tables: float = 0  # those that are cut by rows; any one keeps all sums in fp32
    by_rows_tables: float = 0
    unpooled_tables: float = 0
    replicas: float = 0


class TableWork(NamedTuple):
    """The `StepWork` [fields] that one table causes under one cut."""

    cut: Cut
    shard: np.ndarray  # on each worker that holds a shard
    place: np.ndarray  # on each worker that has one of the cut's places, even an empty one
    everywhere: np.ndarray  # on every worker, for its own samples
    hottest: np.ndarray  # what the shard with the hottest row does more
    hottest_shard: int

    def add_to(self, work: np.ndarray, workers: np.ndarray, times: int = 1) -> None:
        """Add it to `work` [workers, fields], given the worker of each of the cut's places."""
        if self.cut.sharding == "column_wise":  # a worker may have several shards
            np.add.at(work, workers, times * self.shard)
        elif self.cut.sharding != "data_parallel":
            work[workers[: self.cut.shards]] += times * self.shard
            work[workers] += times * self.place
            work[workers[self.hottest_shard]] += times * self.hottest
        work += times * self.everywhere


class WorkCounter:
    """Counts the `StepWork` of tables, caches and whole plans, for one config and cluster."""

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
        work = np.zeros((self._workers, len(StepWork._fields)))
        for name, placed in tables.items():
            cut = self.cut(name, placed.sharding, placed.by_rows)
            self.of_table(cut).add_to(work, np.array(cut.workers_in(placed)))
        return work

    def of_cache(self, plan: CachePlan) -> StepWork:
        shards = tuple((shard.table, len(shard.rows)) for shard in plan.shards)
        row_bytes = self._footprint.row_layout(plan.shards[0]).bytes
        misses = self._cached_misses(shards, plan.slots)
        on_disk = plan.storage == "disk"
        reads = self._cached_misses(shards, plan.slots + plan.host_rows) if on_disk else 0
        return StepWork(swapped_bytes=misses * row_bytes, disk_reads=reads, caches=1)

    def of_table(self, cut: Cut) -> TableWork:
        """Count all but the misses of its caches, if it has any."""
        hottest_shard = 0
        if cut.sharding == "data_parallel":
            parts = StepWork(), StepWork(), self._replica(cut), StepWork()
        elif self._footprint.returns_rows(cut):
            parts = self._row_shard(cut), StepWork(), self._asking_for_rows(cut), StepWork()
        else:
            hottest_shard, share = self._footprint.hottest_shard(cut)
            shard = self._pooled_shard(cut, (1 - share) / cut.row_blocks)
            hottest = self._pooled_shard(cut, (1 - share) / cut.row_blocks + share)
            parts = shard, *self._pooled_sums(cut), StepWork(*np.subtract(hottest, shard))
        shard_work, place, everywhere, more = np.array(parts, dtype=float)
        return TableWork(cut, shard_work, place, everywhere, more, hottest_shard)

    def _pooled_shard(self, cut: Cut, share: float) -> StepWork:
        """A shard gets a bag for each sample of the global batch, and this `share` of their ids."""
        footprint = self._footprint
        workers = self._workers
        width = padded(cut.columns)
        bags = footprint.local_bags(cut.name)
        ids = share * footprint.local_ids(cut.name)
        gradients = workers * ids * width  # the update reads its bag's for each id
        packing = PACKING_BYTES * ids + BAG_BYTES * bags
        return StepWork(
            memory_bytes=self._kernel_bytes(cut, workers * ids) + workers * packing,
            memory_values=gradients + workers * bags * width,
            update_bytes=self._rewritten_bytes(cut) + footprint.activation_bytes * gradients,
            lengths=bags,
            ids=ids,
            values=0 if self._is_hierarchical(cut) else bags * width,
        )

    def _pooled_sums(self, cut: Cut) -> tuple[StepWork, StepWork]:
        """Return the work with a pooled table's sums on each of its places, and on every worker."""
        sums = self._footprint.local_bags(cut.name) * padded(cut.columns)
        place = StepWork()
        senders = cut.shards
        if self._is_hierarchical(cut):
            place = StepWork(
                memory_values=HIERARCHICAL_PASSES * self._workers * sums, node_values=sums
            )
            senders = -(-cut.shards // self._node_size)
        merged = sums * senders + self._local_sums(cut)
        return place, StepWork(
            # A lone worker's sums are the model's input as they are.
            memory_values=MERGE_PASSES * merged * (self._workers > 1),
            pooled_tables=1,
            pooled_row_tables=cut.row_blocks > 1,
        )

    def _row_shard(self, cut: Cut) -> StepWork:
        """A shard copies out each row that a worker asks for, and gets a gradient for it."""
        width = padded(cut.columns)
        asked = self._footprint.asked_rows(cut)
        rows = self._workers * asked * FLOAT_BYTES * width
        return StepWork(
            memory_bytes=self._kernel_bytes(cut, self._workers * asked) + 2 * rows,
            update_bytes=self._rewritten_bytes(cut) + rows,
            row_ids=asked,
            row_values=asked * width,
        )

    def _asking_for_rows(self, cut: Cut) -> StepWork:
        """A worker deduplicates its ids, pools the rows that come, and sums their gradients."""
        footprint = self._footprint
        gradients = footprint.asked_rows(cut) * cut.shards * FLOAT_BYTES * padded(cut.columns)
        deduplication = DEDUPLICATION_BYTES * footprint.local_ids(cut.name)
        return StepWork(
            memory_bytes=self._local_bytes(cut) + deduplication + gradients,
            by_rows_tables=cut.by_rows,
            unpooled_tables=not cut.by_rows,
        )

    def _replica(self, cut: Cut) -> StepWork:
        """Every row gets a gradient, with one more column: whether any worker touched it."""
        gradient = FLOAT_BYTES * cut.rows * (padded(cut.columns) + 1)
        return StepWork(
            memory_bytes=self._local_bytes(cut) + REPLICA_PASSES * gradient,
            all_reduced=gradient * (not cut.table.frozen),
            replicas=1,
        )

    def _is_hierarchical(self, cut: Cut) -> bool:
        return cut.row_blocks > 1 and self.has_hierarchy

    def _kernel_bytes(self, cut: Cut, ids: float) -> float:
        """A shard sorts its `ids` and reads a row for each. It rewrites each distinct row once."""
        row = FLOAT_BYTES * self._footprint.row_layout(cut.largest_shard).parts["weights"]
        return ids * (SORT_BYTES + row) + self._rewritten_bytes(cut)

    def _rewritten_bytes(self, cut: Cut) -> float:
        footprint = self._footprint
        distinct = footprint.distinct_rows(cut.name, footprint.config.train.batch_size)
        return 2 * footprint.row_layout(cut.largest_shard).device_bytes * distinct / cut.row_blocks

    def _local_bytes(self, cut: Cut) -> float:
        """A worker sorts its own ids, and reads a row and a gradient for each."""
        footprint = self._footprint
        value_bytes = footprint.activation_bytes
        each = SORT_BYTES + (FLOAT_BYTES + value_bytes) * padded(cut.table.dim)
        sums = (1 + 2 * MERGE_PASSES) * value_bytes * self._local_sums(cut)
        return footprint.local_ids(cut.name) * each + sums

    def _local_sums(self, cut: Cut) -> int:
        """Return the values that a table adds to the model's input, with one bag for a sequence."""
        return self._footprint.local_bags(cut.name) * padded(cut.table.dim)

    def _count_misses(self, shards: tuple[tuple[str, int], ...], slots: int) -> float:
        """Return the rows that a full LRU cache misses in a step. `shards` has tables and rows.

        It holds the rows of as many recent steps as fill it, and misses those that one more step
        adds (Che's approximation). Our caches miss up to a fifth less.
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
