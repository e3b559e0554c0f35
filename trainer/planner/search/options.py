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
    """One table under one sharding and exchange, not yet placed.

    Its seconds hide nothing and take the sums to be in fp32. They are good for ranking options,
    and `CostModel.step_time` judges whole plans.
    """

    work: TableWork
    storage: Tier
    own_seconds: float  # that each of its shards adds to its worker's step
    shared_seconds: float  # that it adds to every worker's step
    shared_bytes: int  # that it takes on every device
    total_bytes: int  # on all devices together
    # For each place:
    device_bytes: int
    host_bytes: int

    @property
    def cut(self) -> Cut:
        return self.work.cut

    @property
    def kind(self) -> str:
        """Its sharding type, and whether it is exchanged by rows."""
        return self.cut.sharding + " by rows" * self.cut.by_rows

    @property
    def is_everywhere(self) -> bool:
        """Whether every worker gets the same, so that there is nothing to place."""
        return self.cut.sharding in ("row_wise", "data_parallel")


class OptionFactory:
    """Makes the options of tables, on the machines of a `budget`."""

    def __init__(self, budget: Budget, costs: CostModel) -> None:
        self._budget = budget
        self._footprint = budget.footprint
        self._counter = costs.counter
        self._prices = costs.prices

    def of_resident(self, name: str) -> list[Option]:
        options = []
        for cut in self._cuts(name, self._shardings(name)):
            size = self._footprint.resident(cut.largest_shard)
            options.append(self._priced(self._counter.of_table(cut), "device", size, 0))
        return options

    def of_stored(self, stored: dict[str, TablePlan]) -> dict[str, list[Option]]:
        """Return the options of those host and disk tables that need not stay as they are.

        `tiering` cuts an `auto` table over all workers, each of which then gets a bag for every
        sample of the global batch. It may be far cheaper to exchange its rows or, on several nodes,
        to give it to one.
        """
        footprint = self._footprint
        least_disk = min(machine.node_disk for machine in self._budget.machines)
        options = {}
        for name, plan in stored.items():
            log_bytes = 2 * footprint.stored([footprint.whole_table(name)])
            fills_a_disk = plan.storage == "disk" and log_bytes > least_disk
            shardings: list[ShardingType] = ["row_wise"] if plan.sharding == "row_wise" else []
            is_auto = footprint.config.tables[name].sharding == "auto"
            if is_auto and self._counter.has_hierarchy and not fills_a_disk:
                shardings.append("table_row_wise")
            cuts = self._cuts(name, shardings)
            if len(cuts) > 1:
                options[name] = [self._cached(cut, plan.storage) for cut in cuts]
        return options

    def _cuts(self, name: str, shardings: list[ShardingType]) -> list[Cut]:
        """Cut a table in each of these ways, for each exchange that it may have."""
        footprint = self._footprint
        table = footprint.config.tables[name]
        cuts = [self._counter.cut(name, sharding) for sharding in shardings]
        if table.exchange != "auto" or name in footprint.unpooled or footprint.workers == 1:
            return cuts
        # Rows cost the same on any number of shards, so the other cuts would gain nothing.
        useful = ("row_wise", "table_wise", table.sharding)
        by_rows = [x for x in shardings if x in useful and x != "data_parallel"]
        return cuts + [self._counter.cut(name, sharding, by_rows=True) for sharding in by_rows]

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

    def _cached(self, cut: Cut, storage: Tier) -> Option:
        """It needs room for its smallest cache, and is priced with a cache of the usual size."""
        footprint = self._footprint
        shards = (cut.largest_shard,)
        asked = min(cut.table.cache_rows or 0, cut.rows)
        least = max(asked, footprint.rows_in_flight(shards))
        usual = max(asked or int(CACHED_SHARE * cut.rows), least)
        work = self._counter.of_table(cut)
        misses = self._counter.of_cache(CachePlan(storage, shards, usual, 0))
        misses = misses._replace(caches=cut.by_rows)  # pooled shards share one
        smallest = CachePlan(storage, shards, least, 0)
        return self._priced(
            work._replace(shard=work.shard + np.array(misses)),
            storage,
            footprint.on_device(smallest),
            footprint.stored(shards) if storage == "host" else footprint.scratch_pad(smallest),
        )

    def _priced(self, work: TableWork, storage: Tier, device_bytes: int, host_bytes: int) -> Option:
        cut = work.cut
        device_bytes += self._footprint.step_on_shard(cut)
        shared_bytes = self._footprint.step_everywhere(cut)
        return Option(
            work,
            storage,
            own_seconds=float(self._prices @ (work.shard + work.place + work.hottest)),
            shared_seconds=float(self._prices @ work.everywhere),
            shared_bytes=shared_bytes,
            total_bytes=device_bytes * cut.places + shared_bytes * self._footprint.workers,
            device_bytes=device_bytes,
            host_bytes=host_bytes,
        )
