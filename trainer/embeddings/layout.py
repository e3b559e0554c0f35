"""What each worker looks up, and in which order. Every worker derives the same from the plan."""

from itertools import accumulate, groupby
from typing import NamedTuple

from trainer.config import Config
from trainer.embeddings.kernel import family
from trainer.embeddings.plan import Plan, Shard, node_size, padded


class Lookup(NamedTuple):
    """The bags of one feature, on one shard of its table."""

    feature: int  # its place in the config
    shard: Shard

    @property
    def width(self) -> int:
        return padded(len(self.shard.columns))


def columns_of(among: list[Lookup], wanted: list[Lookup]) -> list[int]:
    """Return the columns of `wanted`, where the lookups `among` lie side by side."""
    starts = dict(zip(among, accumulate((x.width for x in among), initial=0), strict=False))
    return [starts[lookup] + column for lookup in wanted for column in range(lookup.width)]


class Layout:
    def __init__(self, config: Config, plan: Plan, rank: int) -> None:
        features: dict[str, list[int]] = {}
        for index, feature in enumerate(config.features.values()):
            features.setdefault(feature.table, []).append(index)

        # For each worker, what it looks up on behalf of all.
        self.sharded: list[list[Lookup]] = [[] for _ in plan.machines]
        # What this worker looks up for itself, in its replicas of data-parallel tables.
        self.replicated: list[Lookup] = []
        for name, indices in features.items():
            table = plan.tables[name]
            if table.sharding == "data_parallel":
                self.replicated += [Lookup(index, table.shards[rank]) for index in indices]
                continue
            for shard in table.shards:
                self.sharded[shard.worker] += [Lookup(index, shard) for index in indices]

        # Lookups that share a kernel go next to each other. Each cache has its own, and these last.
        caches = {shard: n for n, cache in enumerate(plan.caches) for shard in cache.shards}

        def kernel_of(lookup: Lookup) -> tuple[int, tuple[float, str]]:
            return caches.get(lookup.shard, -1), family(config.optimizer.sparse, lookup.shard)

        for lookups in self.sharded:
            lookups.sort(key=kernel_of)
        # For each of this worker's kernels, its cache if it has one, and the shard of each lookup.
        self.kernels = [
            (None if cache < 0 else plan.caches[cache], [lookup.shard for lookup in lookups])
            for (cache, _), lookups in groupby(self.sharded[rank], kernel_of)
        ]
        self.replicated.sort(key=lambda lookup: len(lookup.shard.columns))

        # Sums go straight to their sample's worker, unless a node can add its own up first.
        self.node_size = node_size(plan.machines)
        self.direct = self.sharded
        self.relayed: list[list[Lookup]] = []  # for each node, one lookup of each such feature
        cut = {name for name, table in plan.tables.items() if table.cut_by_rows}
        if cut and 1 < self.node_size < len(plan.machines):
            self.direct = [[x for x in mine if x.shard.table not in cut] for mine in self.sharded]
            for first in range(0, len(plan.machines), self.node_size):
                node = [x for mine in self.sharded[first : first + self.node_size] for x in mine]
                by_feature = {x.feature: x for x in node if x.shard.table in cut}
                self.relayed.append(list(by_feature.values()))
