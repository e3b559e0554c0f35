"""What each worker looks up, and in which order, which is also the order of the all-to-alls.

Every worker derives the same order from the plan, so none has to be communicated.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan, Shard, node_size, padded
from trainer.embeddings.storage.table_group import GroupPlan
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.embeddings.tables.selection import GroupKey, group_key


class Lookup(NamedTuple):
    """The bags of one feature, on one shard of its table."""

    feature: int  # its index in the config
    shard: Shard

    @property
    def width(self) -> int:
        return padded(len(self.shard.columns))


class ColumnSlice(NamedTuple):
    """Some of a feature's columns, and where they lie in a `ColumnBlock`."""

    feature: int  # its index in the config
    columns: range  # of the feature's embedding
    start: int  # the first of them in the block


class ColumnBlock(NamedTuple):
    """Describes a matrix [batch, width] of embeddings. Columns that no slice covers are padding."""

    width: int
    slices: list[ColumnSlice]


def column_block(lookups: Sequence[Lookup]) -> ColumnBlock:
    """Describe the outputs of these lookups, side by side."""
    *starts, width = accumulate((lookup.width for lookup in lookups), initial=0)
    slices = [
        ColumnSlice(lookup.feature, lookup.shard.columns, start)
        for lookup, start in zip(lookups, starts, strict=True)
    ]
    return ColumnBlock(width, slices)


class Stack(NamedTuple):
    """Tables that are looked up row by row, as one. Each block of columns counts as a table.

    Those of one width form a stack, except that one which serves a sequence or weights is alone.
    """

    lookups: list[Lookup]  # each has its table's first row shard
    shards: list[Shard]  # by table, and then by row


class Layout:
    """A plan as lists of lookups. It is the same on every worker.

    Attributes:
        pooled: Each worker's pooled lookups, which serve the global batch.
        direct: Those of `pooled` whose sums go straight to their sample's worker.
        hierarchical: For each node, a lookup of each feature whose row shards' sums are first added
            up inside it. It is empty unless there are several nodes of several workers.
        stacks: The model-parallel tables that are exchanged by rows.
        travels_in_bf16: Whether kernels may round what they send at once, as the exchange would.
    """

    def __init__(self, spec: EmbeddingSpec, plan: Plan) -> None:
        self._spec = spec
        self._plan = plan
        self._alone = set(spec.unpooled)
        self._by_rows = self._alone | {name for name, x in plan.tables.items() if x.by_rows}
        self._cache_of = {shard: n for n, cache in enumerate(plan.caches) for shard in cache.shards}
        self._features: dict[str, list[int]] = {}  # by table
        for index, feature in enumerate(spec.features.values()):
            self._features.setdefault(feature.table, []).append(index)
        on_gpus = len(plan.machines) > 1 and plan.machines[0].device == "cuda"
        self.travels_in_bf16 = spec.exchanges_bf16 and on_gpus

        self.pooled: list[list[Lookup]] = [[] for _ in plan.machines]
        stacks: dict[Hashable, Stack] = {}
        for name, features in self._features.items():
            if plan.tables[name].sharding == "data_parallel":
                continue
            for shard in plan.tables[name].shards:
                lookups = [Lookup(index, shard) for index in features]
                if name not in self._by_rows:
                    self.pooled[shard.worker] += lookups
                    continue
                stack = stacks.setdefault(self._stack_of(shard), Stack([], []))
                stack.shards.append(shard)
                if not shard.rows.start:
                    stack.lookups.extend(lookups)
        self.stacks = list(stacks.values())
        # Shards that share a backend go next to each other.
        for lookups in self.pooled:
            lookups.sort(key=lambda lookup: self._group_of(lookup.shard))

        self.node_size = node_size(plan.machines)
        self.direct = self.pooled
        self.hierarchical: list[list[Lookup]] = []
        if 1 < self.node_size < len(plan.machines):
            self._reduce_inside_nodes()

    def pooled_groups(self, rank: int) -> list[GroupPlan]:
        return self._groups([lookup.shard for lookup in self.pooled[rank]], is_stacked=False)

    def stacked_groups(self, stack: Stack) -> list[list[GroupPlan]]:
        """Return each worker's groups of a stack's shards."""
        by_worker: list[list[Shard]] = [[] for _ in self._plan.machines]
        for shard in sorted(stack.shards, key=self._group_of):
            by_worker[shard.worker].append(shard)
        return [self._groups(shards, is_stacked=True) for shards in by_worker]

    def replicas(self, rank: int) -> list[list[Lookup]]:
        """Return a worker's lookups in data-parallel tables, stack by stack."""
        stacks: dict[Hashable, list[Lookup]] = {}
        for name, features in self._features.items():
            table = self._plan.tables[name]
            if table.sharding == "data_parallel":
                shard = table.shards[rank]
                rate = self._spec.optimizer_of(name).lr
                key = self._stack_of(shard), self._spec.tables[name].precision, rate
                stacks.setdefault(key, []).extend(Lookup(index, shard) for index in features)
        return list(stacks.values())

    def _stack_of(self, shard: Shard) -> Hashable:
        return (shard.table, shard.columns) if shard.table in self._alone else len(shard.columns)

    def _groups(self, shards: list[Shard], is_stacked: bool) -> list[GroupPlan]:
        groups = []
        for (cache, *_), members in groupby(shards, self._group_of):
            cache_plan = None if cache < 0 else self._plan.caches[cache]
            groups.append(GroupPlan(list(members), cache_plan, is_stacked))
        return groups

    def _group_of(self, shard: Shard) -> tuple[int, int, GroupKey, float, str]:
        """Return what shards must share to share a backend. The first item is -1 for no cache."""
        stack_width = len(shard.columns) if shard.table in self._by_rows else 0
        layout = RowLayout.of(self._spec, shard)
        rate = self._spec.optimizer_of(shard.table).lr
        # Keyed shards of one width become one table, but an unpooled one stays alone.
        keyed = ""
        if self._spec.tables[shard.table].is_keyed:
            keyed = shard.table if stack_width else str(layout.width)
        key = group_key(layout, shard, self._plan.machines[0].device)
        return self._cache_of.get(shard, -1), stack_width, key, rate, keyed

    def _reduce_inside_nodes(self) -> None:
        """Move the lookups of pooled row shards from `direct` to `hierarchical`."""
        tables = self._plan.tables
        row_sharded = {name for name in tables if tables[name].cut_by_rows} - self._by_rows
        if not row_sharded:
            return
        self.direct = [
            [lookup for lookup in lookups if lookup.shard.table not in row_sharded]
            for lookups in self.pooled
        ]
        for first in range(0, len(self.pooled), self.node_size):
            by_feature = {
                lookup.feature: lookup
                for lookups in self.pooled[first : first + self.node_size]
                for lookup in lookups
                if lookup.shard.table in row_sharded
            }
            self.hierarchical.append(list(by_feature.values()))
