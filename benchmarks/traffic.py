"""The bytes that a step sends between workers, worked out from the plan alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from trainer.config import Config
from trainer.core.ranges import local_batch_size
from trainer.embeddings.plan import Plan, Shard, padded
from trainer.embeddings.sharding.assemble import dtype_of_sums
from trainer.embeddings.sharding.layout import Layout, Lookup
from trainer.models.build import build_model
from trainer.training.optimizer import DenseOptimizer

LENGTH_BYTES = 4
ID_BYTES = 8


@dataclass(frozen=True)
class Traffic:
    """Each array is [sender, receiver], with what a worker keeps for itself on the diagonal."""

    lengths: np.ndarray
    ids: np.ndarray
    gradients: np.ndarray  # the embeddings take the same ways back
    summed: int  # the size of all that is all-reduced

    @classmethod
    def of(
        cls, config: Config, plan: Plan, ids: Mapping[str, float], distinct: Mapping[str, float]
    ) -> Self:
        """A worker's batch has so many `ids` of each feature, and `distinct` ones of each table.

        They are taken to spread evenly over a table's rows, as hashed ones do but for hot ids.
        """
        layout = Layout(config.embedding_spec, plan, 0)
        workers = len(plan.machines)
        batch = local_batch_size(config.train.batch_size, workers)
        of_feature = [ids[name] for name in config.features]

        def share(shard: Shard) -> float:
            return len(shard.rows) / config.tables[shard.table].rows

        lengths, sent_ids, floats = np.zeros((3, workers, workers))
        for to, (lookups, shards) in enumerate(zip(layout.sharded, layout.unpooled, strict=True)):
            lengths[:, to] = LENGTH_BYTES * batch * len(lookups) + ID_BYTES * len(shards)
            sent_ids[:, to] = sum(of_feature[x.feature] * share(x.shard) for x in lookups)
            floats[:, to] = batch * _width(layout.direct[to])
            for shard in shards:
                sent_ids[:, to] += (rows := distinct[shard.table] * share(shard))
                floats[:, to] += rows * padded(len(shard.columns))
        if layout.relayed:
            node, place = np.divmod(np.arange(workers), layout.node_size)
            totals = batch * np.array(list(map(_width, layout.relayed)))[node]
            floats += totals * (place[:, None] == place)
            floats += totals * len(layout.relayed) * (node[:, None] == node)

        sums = dtype_of_sums(config.embedding_spec, plan, torch.device(plan.machines[0].device))
        size = 2 if config.train.exchange == "bf16" else sums.itemsize
        return cls(lengths, ID_BYTES * sent_ids, size * floats, 4 * _summed_floats(config, plan))

    @property
    def all_to_all(self) -> np.ndarray:
        return self.lengths + self.ids + self.gradients + self.gradients.T

    @property
    def all_reduce(self) -> float:
        """What a ring has all workers send together."""
        return 2 * (len(self.ids) - 1) * self.summed


def between_workers(sent: np.ndarray) -> float:
    return float(sent.sum() - sent.trace())


def _width(lookups: list[Lookup]) -> int:
    return sum(lookup.width for lookup in lookups)


def _summed_floats(config: Config, plan: Plan) -> int:
    """A replica's rows have one more column, which says whether any worker has touched them."""
    trained = {
        n: p for n, p in build_model(config.model_spec).named_parameters() if p.requires_grad
    }
    optimizer = DenseOptimizer(config.optimizer.dense, trained, iter(()), torch.device("cpu"))
    dense = sum(map(len, optimizer.pieces(list(trained.values()))))
    replicas = (config.tables[n] for n, t in plan.tables.items() if t.sharding == "data_parallel")
    return dense + sum(table.rows * (padded(table.dim) + 1) for table in replicas)
