"""What each worker looks up, and in which order, which is also the order of the all-to-alls.

Every worker derives the same order from the plan, so none has to be communicated.
"""

from itertools import accumulate, groupby
from typing import Any, NamedTuple

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import CachePlan, Plan, Shard, node_size, padded
from trainer.embeddings.tables.fbgemm_backend import family
from trainer.embeddings.tables.row_layout import RowLayout


class Lookup(NamedTuple):
    """The bags of one feature, on one shard of its table."""

    feature: int  # its index in the config
    shard: Shard

    @property
    def width(self) -> int:
        return padded(len(self.shard.columns))


def columns_of(among: list[Lookup], wanted: list[Lookup]) -> list[int]:
    """Return the columns that `wanted` take when the outputs of `among` are concatenated."""
    starts = dict(zip(among, accumulate((x.width for x in among), initial=0), strict=False))
    return [starts[lookup] + column for lookup in wanted for column in range(lookup.width)]


def features_by_table(spec: EmbeddingSpec) -> dict[str, list[int]]:
    """Return the indices in the config of each table's features."""
    features: dict[str, list[int]] = {}
    for index, feature in enumerate(spec.features.values()):
        features.setdefault(feature.table, []).append(index)
    return features


class Served(NamedTuple):
    """What one of this worker's backends looks up."""

    cache: CachePlan | None  # None if the shards are resident
    shards: list[Shard]  # the shard of each lookup, so one may repeat
    unpooled: bool


class Layout:
    """A plan as lists of lookups.

    `sharded`, `unpooled` and `direct` are indexed by rank, and `relayed` by node. `kernels` and the
    replicas' lists describe only the worker `rank`.
    """

    def __init__(self, spec: EmbeddingSpec, plan: Plan, rank: int) -> None:
        # Each worker's pooled lookups, which serve the global batch, and its unpooled shards.
        self.sharded: list[list[Lookup]] = [[] for _ in plan.machines]
        self.unpooled: list[list[Shard]] = [[] for _ in plan.machines]
        # This worker's lookups in data-parallel tables, which serve only its own batch: those of
        # pooled tables, and those of each unpooled table.
        self.replicated: list[Lookup] = []
        self.unpooled_replicas: dict[str, list[Lookup]] = {}
        unpooled = spec.unpooled
        for name, indices in features_by_table(spec).items():
            table = plan.tables[name]
            if table.sharding == "data_parallel":
                lookups = [Lookup(index, table.shards[rank]) for index in indices]
                if name in unpooled:
                    self.unpooled_replicas[name] = lookups
                else:
                    self.replicated += lookups
                continue
            for shard in table.shards:
                if name in unpooled:
                    self.unpooled[shard.worker].append(shard)
                else:
                    self.sharded[shard.worker] += [Lookup(index, shard) for index in indices]

        # Shards that share a backend go next to each other. Each cache has its own backend.
        caches = {shard: n for n, cache in enumerate(plan.caches) for shard in cache.shards}

        def kernel_of(shard: Shard) -> tuple[Any, ...]:
            stack = len(shard.columns) * (shard.table in unpooled)
            return caches.get(shard, -1), stack, family(RowLayout.of(spec, shard), shard)

        for lookups, shards in zip(self.sharded, self.unpooled, strict=True):
            lookups.sort(key=lambda lookup: kernel_of(lookup.shard))
            shards.sort(key=kernel_of)
        mine = [*(lookup.shard for lookup in self.sharded[rank]), *self.unpooled[rank]]
        self.kernels = [
            Served(None if cache < 0 else plan.caches[cache], list(shards), stack > 0)
            for (cache, stack, _), shards in groupby(mine, kernel_of)
        ]

        def stack_of(lookup: Lookup) -> tuple[int, str]:
            return len(lookup.shard.columns), spec.tables[lookup.shard.table].precision

        self.replicated.sort(key=stack_of)
        self.replica_stacks = [list(lookups) for _, lookups in groupby(self.replicated, stack_of)]

        # Sums go directly to their sample's worker. With several nodes of several workers, those
        # of row shards are relayed through `HierarchicalReduce` instead.
        self.node_size = node_size(plan.machines)
        self.direct = self.sharded
        self.relayed: list[list[Lookup]] = []  # for each node, one lookup of each relayed feature
        cut = {name for name, table in plan.tables.items() if table.cut_by_rows} - {*unpooled}
        if cut and 1 < self.node_size < len(plan.machines):
            self.direct = [[x for x in mine if x.shard.table not in cut] for mine in self.sharded]
            for first in range(0, len(plan.machines), self.node_size):
                node = [x for mine in self.sharded[first : first + self.node_size] for x in mine]
                by_feature = {x.feature: x for x in node if x.shard.table in cut}
                self.relayed.append(list(by_feature.values()))
