"""The `Sharding` of data-parallel tables, of which every worker holds a whole replica.

A worker looks up its own samples, so no id or embedding is exchanged. The tables' dense gradient is
all-reduced, and applied by the same fused kernel that trains shards, so the optimizer is exactly
the same.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharding.layout import Lookup, column_block
from trainer.embeddings.sharding.sharding import Embeddings
from trainer.embeddings.sharding.unpooled_table import InverseIndices, UnpooledTable
from trainer.embeddings.storage.table_group import GroupPlan, TableGroup
from trainer.embeddings.tables.backend import LookupContext
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.embeddings.tables.fbgemm_backend import detach_graph
from trainer.ops.jagged import Bags, KeyPermutation, SparseFeatures, offsets_of, one_bag_per_id
from trainer.ops.pooling import sum_features
from trainer.runtime.comm import Communicator


class ReplicatedRoute(NamedTuple):
    """The local batch's ids for a stack of replicas."""

    bags: Bags  # with keys for ids
    inverse: list[InverseIndices]  # for each feature of an unpooled table


class _ReplicaContext(NamedTuple):
    """What a lookup leaves for its update."""

    graph: Tensor  # from `detach_graph`
    keys: Tensor  # [ids]


class ReplicatedSharding:
    """Pooled tables of one width, precision and rate, stacked into one, or one unpooled table.

    `Sharding` documents the methods. There are no sizes to tell.
    """

    def __init__(
        self, spec: EmbeddingSpec, plan: Plan, lookups: list[Lookup], comm: Communicator
    ) -> None:
        device = comm.device
        self._comm = comm
        self._group = TableGroup(
            spec, GroupPlan([lookup.shard for lookup in lookups], is_stacked=True), device
        )
        self.groups = [self._group]
        self._select = KeyPermutation([lookup.feature for lookup in lookups], device)
        name = lookups[0].shard.table
        self._unpooled = None
        if name in spec.unpooled:
            self._unpooled = UnpooledTable(spec, name, plan.tables[name], device)
        self.blocks = self._unpooled.blocks if self._unpooled else [column_block(lookups)]
        self.sequences = self._unpooled.sequences if self._unpooled else []
        self._bag_features = 1 if self._unpooled else len(lookups)

        # The stack's spare row takes the zero gradients of the rows that nobody touched.
        self._spare_row = self._group.index.count
        self._weights = self._group.backend.buffers.padded_weights(0)[: self._spare_row].detach()
        self._row_numbers = torch.arange(self._spare_row + 1, device=device)
        # The tensor that the gradient is taken for. Adding zeros to fp16 rows makes their sums and
        # their gradient fp32.
        self._leaf = self._weights
        if self._weights.dtype != torch.float32:
            self._leaf = torch.zeros((), device=device).expand(self._weights.shape)
        self._leaf.requires_grad_()

    def route(self, features: SparseFeatures, counts: Tensor) -> ReplicatedRoute:
        lengths, ids = self._select(features.lengths, features.ids, counts.numpy())
        first_keys = self._group.index.first_keys
        keys = ids + first_keys.repeat_interleave(lengths.sum(1), output_size=len(ids))
        if self._unpooled:
            inverse = self._unpooled.in_order(features, counts.tolist())
            return ReplicatedRoute(one_bag_per_id(keys), inverse)
        return ReplicatedRoute(Bags(keys, offsets_of(lengths)), [])

    def sizes_dist(self, route: ReplicatedRoute, counts: Tensor) -> None:
        return None

    def input_dist(self, route: ReplicatedRoute, sizes: None) -> list[Bags]:
        return [route.bags]

    def lookup(self, bags: list[Bags]) -> tuple[list[Tensor], list[LookupContext]]:
        """PyTorch does the lookup, as its backward pass gives a dense gradient to all-reduce."""
        (own,) = bags
        weights = self._leaf if self._leaf is self._weights else self._leaf + self._weights
        embeddings, graph = detach_graph(sum_features(weights, own, self._bag_features))
        return [embeddings], [_ReplicaContext(graph, own.ids)]

    def output_dist(self, embeddings: list[Tensor], sizes: None) -> Tensor:
        return embeddings[0]

    def assemble(self, received: Tensor, route: ReplicatedRoute, sizes: None) -> Embeddings:
        if self._unpooled:
            return self._unpooled.expand(received, route.inverse)
        return Embeddings([received], [])

    def gradient_dist(
        self, gradients: Embeddings, route: ReplicatedRoute, sizes: None
    ) -> list[Tensor]:
        if self._unpooled:
            rows = len(route.bags.offsets) - 1
            return [self._unpooled.row_gradient(gradients, route.inverse, rows)]
        return list(gradients.blocks)

    def sort(self, contexts: list[LookupContext]) -> list[LookupContext]:
        return contexts  # the rows to update are known only after the all-reduce

    def update(self, contexts: list[LookupContext], gradients: list[Tensor]) -> None:
        """All-reduce the gradient, and apply the optimizer to the rows that any worker touched."""
        if self._group.is_frozen:
            return
        (context,) = contexts
        assert isinstance(context, _ReplicaContext)
        (gradient,) = torch.autograd.grad(context.graph, self._leaf, gradients[0])
        touched = gradient.new_zeros(len(gradient), 1).index_fill_(0, context.keys, 1)
        summed = torch.cat([gradient, touched], dim=1)
        self._comm.all_reduce(summed)
        # One bag for each row. An untouched row's points to the spare row instead, as Adam would
        # move it even on a zero gradient.
        rows = torch.where(summed[:, -1] > 0, self._row_numbers[:-1], self._spare_row)
        assert self._group.resident
        self._group.resident.dirty.set(rows, DirtyLevel.UNSAVED)
        backend = self._group.backend
        _, row_context = backend.look_up(Bags(rows, self._row_numbers))
        backend.update(backend.sort(row_context), summed[:, :-1])
