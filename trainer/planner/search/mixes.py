"""Chooses an option for each table, so that the predicted step is short and everything fits.

Placing a mix of options costs a pass over all tables and workers, so few mixes are placed. A rough
estimate picks some promising ones, and the one that takes the least memory joins them. The best few
are then changed one table at a time, for as long as the cluster's size allows, and last their
workers are evened out. Nothing depends on a clock, so the outcome is reproducible.
"""

from collections.abc import Iterator
from itertools import islice, product

import numpy as np

from trainer.planner.costs.step_time import CostModel
from trainer.planner.search.balance import Placed
from trainer.planner.search.options import Option
from trainer.planner.search.placement import Capacity, place

# Some kinds of option are best used alone, which no single table's cost shows. Sums travel in bf16
# only without pooled row shards. Direct and hierarchical exchanges, and those of rows, take turns.
_WHOLE_ROWS = {"table_wise", "column_wise"}
_ROW_SHARDS = {"table_row_wise", "row_wise"}
_FLAT = {"row_wise by rows", "data_parallel"}  # these cost a worker the same in any cluster
FAMILIES = (
    _WHOLE_ROWS,
    _WHOLE_ROWS | {"data_parallel"},
    _WHOLE_ROWS | {"row_wise by rows"},
    _WHOLE_ROWS | _FLAT,
    _FLAT,
    _ROW_SHARDS | {"data_parallel"},
    _WHOLE_ROWS | _ROW_SHARDS,
    _WHOLE_ROWS | _ROW_SHARDS | {"data_parallel"},
    _WHOLE_ROWS | _ROW_SHARDS | _FLAT | {"table_wise by rows"},
)
# How much the time of a table's own shards counts, beside the time that it takes from all workers:
# fully where every worker is busy, and hardly at all where many are idle.
CROWDING = (1, 0.25, 0.01, 0)
TIME_LIMITS = 24  # on one shard, that are tried
# Of a device, for one shard; and of all devices' spare memory, for replicas. Smaller shards pack
# more tightly, so each is tried only if nothing fits under the one before.
MEMORY_SHARES = (1, 0.7, 0.5, 0.35, 0.25, 0.15, 0.05, 0)
# Placing a mix takes about as long as tables * (workers + OVERHEAD_WORKERS) units of effort. So
# many units may go to changing single tables, which is a few seconds.
EFFORT = 4_500_000
OVERHEAD_WORKERS = 256
FINALISTS = 3  # the mixes that share that effort


class Search:
    """One search among `options`, which has a list for each table.

    `fixed` is the work [workers, fields] of all other tables.
    """

    def __init__(
        self, options: list[list[Option]], capacity: Capacity, costs: CostModel, fixed: np.ndarray
    ) -> None:
        self._capacity = capacity
        self._room = float(capacity.device_bytes.max()), float(capacity.host_bytes.max())
        self._options = [[x for x in of_table if self._is_within(x, 1)] for of_table in options]
        self._costs = costs
        self._fixed = fixed
        self._workers = len(fixed)
        self._tried = set[tuple[Option, ...]]()

    def best(self) -> Placed | None:
        """Return the best mix that was found, or None if none fits."""
        if not all(self._options):
            return None
        for share in MEMORY_SHARES:
            allowed = self._within_memory(share)
            proposals = [self._proposal(allowed, family) for family in FAMILIES]
            proposals.append([min(of_table, key=lambda x: x.total_bytes) for of_table in allowed])
            if mixes := list(filter(None, map(self._try, filter(None, proposals)))):
                mixes.sort(key=lambda mix: mix.seconds)
                finalists = [self._improved(mix) for mix in mixes[:FINALISTS]]
                for mix in finalists:
                    mix.balance()
                return min(finalists, key=lambda mix: mix.seconds)
        return None

    def _try(self, options: list[Option]) -> Placed | None:
        """Place and price a mix. Return None if it does not fit, or has been tried before."""
        if tuple(options) in self._tried:
            return None
        self._tried.add(tuple(options))
        if sum(option.total_bytes for option in options) > self._capacity.device_bytes.sum():
            return None
        workers = place(options, self._capacity)
        if workers is None:
            return None
        return Placed(options, workers, self._capacity, self._costs, self._fixed)

    def _within_memory(self, share: float) -> list[list[Option]]:
        """Leave out the options that take more than a `share`, but keep one for each table."""
        device_bytes = self._capacity.device_bytes
        least = sum(min(x.total_bytes for x in of_table) for of_table in self._options)
        spare = share * (device_bytes.sum() - least)
        replicas = [
            option
            for of_table in self._options
            for option in of_table
            if option.cut.sharding == "data_parallel"
        ]
        too_large = set()
        for option in sorted(replicas, key=lambda x: x.total_bytes):
            spare -= option.total_bytes
            if spare < 0:
                too_large.add(option)
        return [
            [x for x in of_table if self._is_within(x, share) and x not in too_large]
            or [min(of_table, key=lambda option: option.device_bytes)]
            for of_table in self._options
        ]

    def _is_within(self, option: Option, share: float) -> bool:
        """Whether one shard takes at most a `share` of the most room that any worker has."""
        device_room, host_room = self._room
        is_placed_on_host = option.host_bytes and not option.is_everywhere
        if is_placed_on_host and option.host_bytes > share * host_room:
            return False
        return option.device_bytes <= share * device_room

    def _proposal(self, allowed: list[list[Option]], family: set[str]) -> list[Option] | None:
        """Return the family's mix with the lowest estimate, of those whose total size fits.

        The estimate takes the shards to be balanced perfectly, unless one alone takes longer. Each
        mix has every table's cheapest option under some limit on the time of a shard.
        """
        options = [[x for x in row if x.kind in family] or row for row in allowed]
        # [tables, options], in which a table with fewer options repeats its first.
        width = max(map(len, options))
        grid = [row + row[:1] * (width - len(row)) for row in options]
        shared, own, mean, size = np.array(
            [[self._terms(option) for option in row] for row in grid]
        ).transpose(2, 0, 1)
        tables = np.arange(len(grid))
        limits = np.unique(own)[::-1]
        # The slowest shards matter most, so their times lie closest together among the limits.
        limits = limits[
            np.unique(np.geomspace(1, len(limits), TIME_LIMITS).round()).astype(int) - 1
        ]

        estimates = []
        for limit, crowding in product(limits, CROWDING):
            is_within = own <= np.maximum(limit, own.min(axis=1, keepdims=True))
            choice = np.where(is_within, shared + crowding * mean, np.inf).argmin(axis=1)
            chosen = tables, choice
            if size[chosen].sum() <= self._capacity.device_bytes.sum():
                estimate = shared[chosen].sum() + max(mean[chosen].sum(), own[chosen].max())
                estimates.append((estimate, choice.tolist()))
        if not estimates:
            return None
        return [row[index] for row, index in zip(grid, min(estimates)[1], strict=True)]

    def _terms(self, option: Option) -> tuple[float, float, float, float]:
        """Return the seconds on all workers, on a shard's, and on the mean one; and the bytes."""
        if option.is_everywhere:
            return option.shared_seconds + option.own_seconds, 0, 0, option.total_bytes
        mean = option.own_seconds * option.cut.places / self._workers
        return option.shared_seconds, option.own_seconds, mean, option.total_bytes

    def _improved(self, best: Placed) -> Placed:
        """Keep each change of one table's option that helps, until none does or effort runs out."""
        tries = EFFORT // FINALISTS // (len(self._options) * (self._workers + OVERHEAD_WORKERS))
        previous = None
        while best is not previous:
            previous = best
            for table, option in islice(self._changes(best), tries):
                tries -= 1
                mix = self._try([*best.options[:table], option, *best.options[table + 1 :]])
                if mix and mix.seconds < best.seconds:
                    best = mix
        return best

    def _changes(self, mix: Placed) -> Iterator[tuple[int, Option]]:
        """Yield each table's index with each of its other options, the slowest tables first."""
        seconds = [option.own_seconds + option.shared_seconds for option in mix.options]
        for table in sorted(range(len(seconds)), key=lambda table: -seconds[table]):
            for option in self._options[table]:
                if option is not mix.options[table]:
                    yield table, option
