"""What each worker looks up, and in which order. Every worker derives the same from the plan."""

from typing import NamedTuple

from trainer.config import Config
from trainer.embeddings.kernel import family
from trainer.embeddings.plan import Plan, Shard, padded


class Lookup(NamedTuple):
    """The bags of one feature, on one shard of its table."""

    feature: int  # its place in the config
    shard: Shard

    @property
    def width(self) -> int:
        return padded(len(self.shard.columns))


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

        # Lookups that can share a kernel go next to each other.
        for lookups in self.sharded:
            lookups.sort(key=lambda lookup: family(config.optimizer.sparse, lookup.shard))
        self.replicated.sort(key=lambda lookup: len(lookup.shard.columns))
