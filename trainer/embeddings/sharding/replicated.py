"""The `Sharding` of data-parallel tables, of which every worker holds a whole replica.

A worker looks up its own samples, so no id or embedding is exchanged. The tables' dense gradient is
all-reduced, and applied by the same fused kernel that trains shards, so the optimizer is exactly
the same.
"""

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.sharding.layout import Lookup
from trainer.embeddings.sharding.local_pooling import LocalPooling, RowIndices
from trainer.embeddings.sharding.sharding import Embeddings, LocalIds
from trainer.embeddings.storage.table_group import GroupPlan, TableGroup
from trainer.embeddings.tables.backend import LookupContext
from trainer.ops.jagged import NO_ID, Bags, one_bag_per_id
from trainer.ops.pooling import sort_bags
from trainer.runtime.comm import Communicator


class ReplicatedSharding:
    """One stack of replicas. `Sharding` documents the methods. It has no targets.

    Its route is already the `RowIndices`, and `lookup` makes the features straight from the rows.
    """

    targets = 0

    def __init__(self, spec: EmbeddingSpec, lookups: list[Lookup], comm: Communicator) -> None:
        self._comm = comm
        self._pooling = pooling = LocalPooling(spec, lookups, comm.device)
        self.blocks = pooling.blocks
        self.gradient_dtype = pooling.dtype
        self.sequences = pooling.sequences
        plan = GroupPlan([lookup.shard for lookup in pooling.lookups], is_stacked=True)
        self._group = TableGroup(spec, plan, comm.device)
        self.groups = [self._group]
        self._rows = self._group.index.count
        self._row_numbers = torch.arange(self._rows, device=comm.device)
        self._weights = self._group.backend.buffers.padded_weights(0)

    def route(self, ids: LocalIds) -> tuple[RowIndices, Tensor]:
        pooling = self._pooling
        own = pooling.select(ids, self._group.index.first_keys, padding=self._rows)
        by_row = sort_bags(own.bags, len(pooling.lookups), self._rows) if pooling.sorts else None
        return RowIndices(own, by_row), self._row_numbers.new_empty(0)

    def input_dist(self, route: RowIndices, sizes: Tensor) -> tuple[list[Bags], RowIndices]:
        return [route.ids.bags], route

    def lookup(
        self, bags: list[Bags], indices: RowIndices
    ) -> tuple[list[Tensor], list[LookupContext]]:
        sums, sequences = self._pooling.expand(self._weights.float(), indices)
        return [*sequences] if sums is None else [*sequences, sums], []

    def output_dist(self, embeddings: list[Tensor], sizes: Tensor) -> list[Tensor]:
        return embeddings

    def assemble(self, received: list[Tensor], indices: RowIndices) -> Embeddings:
        return Embeddings(received[-1] if self.blocks else None, received[: len(self.sequences)])

    def gradient_dist(
        self, gradients: Embeddings, indices: RowIndices, sizes: Tensor
    ) -> list[Tensor]:
        """Return one flat tensor: each row's gradient, and then a 1 for each that was looked up."""
        # The padding of the ids marks one spare row.
        size = self._rows * (self._weights.shape[1] + 1) + 1
        flat = torch.zeros(size, device=self._comm.device)
        gradient, touched = self._split(flat)
        self._pooling.add_up(gradient, gradients, indices)
        touched.index_fill_(0, indices.ids.bags.ids, 1)
        return [flat[:-1]]

    def sort(self, contexts: list[LookupContext]) -> list[LookupContext]:
        return contexts  # the rows to update are known only after the all-reduce

    def update(self, contexts: list[LookupContext], gradients: list[Tensor]) -> None:
        """All-reduce the gradient, and apply the optimizer to the rows that any worker touched."""
        if self._group.is_frozen:
            return
        self._comm.all_reduce(gradients[0])
        gradient, touched = self._split(gradients[0])
        # Adam would move an untouched row even on a zero gradient.
        bags = one_bag_per_id(torch.where(touched > 0, self._row_numbers, NO_ID))
        self._group.mark_dirty(bags)
        backend = self._group.backend
        _, context = backend.look_up(bags)
        backend.update(backend.sort(context), gradient)

    def _split(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        floats = self._rows * self._weights.shape[1]
        return flat[:floats].view(self._rows, -1), flat[floats:]
