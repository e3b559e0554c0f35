"""The `Sharding` of pooled tables: bags go to the shards, and their sums come back.

Table-wise, row-wise and column-wise shards all share the same four all-to-alls a step: lengths,
ids, embeddings and gradients. Row shards on several nodes add those of `HierarchicalReduce`. A
lookup is one feature on one shard, and `batch` is the local batch size.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.core.sections.train import local_batch_size
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharding.all_to_all import AllToAll
from trainer.embeddings.sharding.hierarchical import HierarchicalReduce
from trainer.embeddings.sharding.layout import Layout, column_block
from trainer.embeddings.sharding.router import Router
from trainer.embeddings.sharding.sharding import Embeddings, ShardLookups
from trainer.embeddings.storage.table_group import TableGroup
from trainer.embeddings.tables.backend import LookupContext
from trainer.ops.jagged import Bags, KeyPermutation, SparseFeatures, joined, offsets_of
from trainer.ops.permute import copied
from trainer.runtime.comm import Communicator


class PooledRoute(NamedTuple):
    """The local batch's bags, by the worker and the lookup that they go to."""

    lengths: Tensor  # [all workers' lookups, batch]
    ids: Tensor  # relative to their shard's first row


class PooledSizes(NamedTuple):
    """The sizes of the bags that this worker will get."""

    lengths: Tensor  # [workers * this worker's lookups, batch]
    # On the host: the number of ids in each row of the lengths sent, and then in each row of those
    # received. A lone worker has only the second part.
    counts: Tensor


class PooledSharding(ShardLookups):
    """All of a run's pooled, model-parallel tables. `Sharding` documents the methods."""

    def __init__(
        self,
        spec: EmbeddingSpec,
        plan: Plan,
        layout: Layout,
        comm: Communicator,
        dtype: torch.dtype,
        depth: int,
    ) -> None:
        """`dtype` is that of the sums, and `depth` the number of batches that a cache holds."""
        device = comm.device
        self._workers = workers = comm.size
        self._batch = batch = local_batch_size(spec.batch_size, workers)
        group_plans = layout.pooled_groups(comm.rank)
        self.groups = [TableGroup(spec, group, device, dtype, depth) for group in group_plans]
        self._group_lookups = [len(group.lookups) for group in group_plans]
        self._no_sums = torch.empty(workers * batch, 0, device=device, dtype=dtype)
        # A block comes from each worker and then, with a hierarchical reduce, from each node.
        senders = [*layout.direct, *layout.hierarchical]
        self.blocks = [column_block(lookups) for lookups in senders if lookups]
        self.sequences: list[int] = []

        all_lookups = [lookup for lookups in layout.pooled for lookup in lookups]
        own = layout.pooled[comm.rank]
        self._router = Router(spec, plan, all_lookups, device)
        self._lookups = len(all_lookups)
        self._own_features = np.array([lookup.feature for lookup in own], dtype=int)
        by_lookup = [worker * len(own) + n for n in range(len(own)) for worker in range(workers)]
        self._by_lookup = KeyPermutation(by_lookup, device)

        self._all_to_all = AllToAll(comm, list(map(len, layout.pooled)), spec.exchanges_bf16)
        direct = {lookup for lookups in layout.direct for lookup in lookups}
        widths = np.array([lookup.width * (lookup in direct) for lookup in all_lookups], dtype=int)
        own_widths = np.array([lookup.width * (lookup in direct) for lookup in own], dtype=int)
        self._direct_width = int(own_widths.sum())
        self._sum_splits = self._all_to_all.splits(
            batch * widths, np.tile(batch * own_widths, (workers, 1))
        )
        self._hierarchical = None
        if layout.hierarchical:
            self._hierarchical = HierarchicalReduce(layout, comm, self._all_to_all, batch)

    def route(self, features: SparseFeatures, counts: Tensor) -> PooledRoute:
        return PooledRoute(*self._router.route(features.lengths, features.ids, counts.numpy()))

    def sizes_dist(self, route: PooledRoute, counts: Tensor) -> PooledSizes:
        if self._workers == 1:
            return PooledSizes(route.lengths, torch.from_numpy(counts.numpy()[self._own_features]))
        lengths = self._all_to_all.equal_pieces(route.lengths)
        totals = torch.cat([route.lengths, lengths]).sum(1)
        return PooledSizes(lengths, totals.to("cpu", non_blocking=True))

    def input_dist(self, route: PooledRoute, sizes: PooledSizes) -> list[Bags]:
        """Each group's bags are ordered by lookup, and then by sample of the global batch."""
        if self._workers == 1:
            return self._by_group(sizes.lengths, route.ids, sizes.counts.numpy())
        own_lookups = len(self._own_features)
        sent, received = np.split(sizes.counts.numpy(), [self._lookups])
        received = received.reshape(self._workers, own_lookups)
        ids = self._all_to_all.to_shards(route.ids, self._all_to_all.splits(sent, received))
        lengths, ids = self._by_lookup(sizes.lengths, ids, received.ravel())
        lengths = lengths.view(own_lookups, self._workers * self._batch)
        return self._by_group(lengths, ids, received.sum(axis=0))

    def lookup(self, bags: list[Bags]) -> tuple[list[Tensor], list[LookupContext]]:
        """Return all groups' sums as one matrix. Joining them here frees the parts at once."""
        sums, contexts = super().lookup(bags)
        return [joined(sums or [self._no_sums], dim=1)], contexts

    def output_dist(self, embeddings: list[Tensor], sizes: PooledSizes) -> Tensor:
        """Return the `blocks` one after another, in one flat tensor."""
        (sums,) = embeddings
        if not self._hierarchical:
            return self._all_to_all.from_shards(sums.flatten(), self._sum_splits)
        direct, totals = self._hierarchical.forward(sums)
        return torch.cat([self._all_to_all.from_shards(direct.flatten(), self._sum_splits), totals])

    def assemble(self, received: Tensor, route: PooledRoute, sizes: PooledSizes) -> Embeddings:
        pieces = received.split_with_sizes([self._batch * block.width for block in self.blocks])
        return Embeddings([piece.view(self._batch, -1) for piece in pieces], [])

    def gradient_dist(
        self, gradients: Embeddings, route: PooledRoute, sizes: PooledSizes
    ) -> list[Tensor]:
        flat = joined([block.flatten() for block in gradients.blocks])
        if self._hierarchical:
            flat, totals = flat.tensor_split([sum(self._sum_splits.send)])
        gradient = self._all_to_all.to_shards(flat, self._sum_splits)
        gradient = gradient.view(self._workers * self._batch, self._direct_width)
        if self._hierarchical:
            gradient = self._hierarchical.backward(gradient, totals)
        if len(self.groups) <= 1:
            return [gradient] * len(self.groups)
        return list(gradient.split([group.backend.width for group in self.groups], dim=1))

    def update(self, contexts: list[LookupContext], gradients: list[Tensor]) -> None:
        # Several groups' gradients are columns of one matrix. `copied` beats a backend's own copy.
        super().update(contexts, list(map(copied, gradients)) if gradients[1:] else gradients)

    def _by_group(self, lengths: Tensor, ids: Tensor, counts: np.ndarray) -> list[Bags]:
        """Split this worker's bags. `lengths` is [lookups, samples], and `counts` has its sums."""
        if len(self.groups) <= 1:
            return [Bags(ids, offsets_of(lengths)) for _ in self.groups]
        of_groups = np.split(counts, np.cumsum(self._group_lookups[:-1]))
        ids_of_groups = ids.split([int(part.sum()) for part in of_groups])
        pairs = zip(ids_of_groups, lengths.split(self._group_lookups), strict=True)
        return [Bags(its_ids, offsets_of(its_lengths)) for its_ids, its_lengths in pairs]
