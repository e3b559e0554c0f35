"""The ways in which each table may be sharded, each with its work and its memory."""

from dataclasses import dataclass

import numpy as np

from trainer.core.schema import ShardingType, Tier
from trainer.embeddings.plan import CachePlan, TablePlan
from trainer.planner.budget import Budget
from trainer.planner.cache_sizing import CACHED_SHARE
from trainer.planner.costs.step_time import CostModel
from trainer.planner.costs.work import TableWork
from trainer.planner.cuts import Cut


@dataclass(frozen=True, eq=False)
class Option:
    """One table under one sharding, not yet placed.

    Its seconds hide nothing and take the sums to be in fp32. They are good for ranking options,
    and `CostModel.step_time` judges whole plans.
    """

    work: TableWork
    storage: Tier
    own_seconds: float  # that each of its shards adds to its worker's step
    shared_seconds: float  # that it adds to every worker's step
    # For each place:
    device_bytes: int
    host_bytes: int

    @property
    def cut(self) -> Cut:
        return self.work.cut

    @property
    def is_everywhere(self) -> bool:
        """Whether every worker gets the same, so that there is nothing to place."""
        return self.cut.sharding in ("row_wise", "data_parallel")


class Options:
    """Makes the options of tables, on the machines of a `budget`."""

    def __init__(self, budget: Budget, costs: CostModel) -> None:
        self._budget = budget
        self._footprint = budget.footprint
        self._counter = costs.counter
        self._prices = costs.prices

    def of_resident(self, name: str) -> list[Option]:
        options = []
        for sharding in self._shardings(name):
            cut = self._counter.cut(name, sharding)
            size = self._footprint.resident(cut.largest_shard)
            options.append(self._priced(self._counter.of_table(cut), "device", size, 0))
        return options

    def of_stored(self, stored: dict[str, TablePlan]) -> dict[str, list[Option]]:
        """Return the options of those host and disk tables that need not stay as they are.

        `tiering` cuts an `auto` table over all workers, each of which then gets a bag for every
        sample of the global batch. On several nodes, it may be far cheaper to give it to one.
        """
        footprint = self._footprint
        least_disk = min(machine.node_disk for machine in self._budget.machines)
        shardings: list[ShardingType] = ["row_wise", "table_row_wise"]
        options = {}
        for name, plan in stored.items():
            log_bytes = 2 * footprint.stored([footprint.whole_table(name)])
            fills_a_disk = plan.storage == "disk" and log_bytes > least_disk
            if footprint.config.tables[name].sharding == "auto" and not fills_a_disk:
                options[name] = [self._cached(name, x, plan.storage) for x in shardings]
        return options

    def _shardings(self, name: str) -> list[ShardingType]:
        config = self._footprint.config
        asked = config.tables[name].sharding
        if asked != "auto":
            return [asked]
        if self._footprint.workers == 1:
            return ["table_wise"]
        shardings: list[ShardingType] = ["table_wise", "row_wise"]
        is_keyed = config.tables[name].is_keyed
        if not is_keyed and config.tables[name].exchange != "rows":
            shardings.append("data_parallel")
        if self._counter.has_hierarchy:  # or else it is the same as one of the others
            shardings.append("table_row_wise")
        # Row-wise Adagrad would average over each shard's columns, and learn something else.
        if config.optimizer.sparse.name != "rowwise_adagrad" and not is_keyed:
            shardings.append("column_wise")
        return shardings

    def _cached(self, name: str, sharding: ShardingType, storage: Tier) -> Option:
        """It needs room for its smallest cache, and is priced with a cache of the usual size."""
        footprint = self._footprint
        cut = self._counter.cut(name, sharding)
        shards = (cut.largest_shard,)
        asked = min(cut.table.cache_rows or 0, cut.rows)
        least = max(asked, footprint.rows_in_flight(shards))
        usual = max(asked or int(CACHED_SHARE * cut.rows), least)
        work = self._counter.of_table(cut)
        misses = self._counter.of_cache(CachePlan(storage, shards, usual, 0))
        smallest = CachePlan(storage, shards, least, 0)
        return self._priced(
            work._replace(shard=work.shard + np.array(misses)),
            storage,
            footprint.on_device(smallest),
            footprint.stored(shards) if storage == "host" else footprint.scratch_pad(smallest),
        )

    def _priced(self, work: TableWork, storage: Tier, device_bytes: int, host_bytes: int) -> Option:
        return Option(
            work,
            storage,
            own_seconds=float(self._prices @ (work.shard + work.place)),
            shared_seconds=float(self._prices @ work.everywhere),
            device_bytes=device_bytes + self._footprint.step_on_shard(work.cut),
            host_bytes=host_bytes,
        )
