"""The `Sharding` of pooled tables: bags go to the shards, and their sums come back.

Table-wise, row-wise and column-wise shards all share the same four all-to-alls a step: lengths,
ids, embeddings and gradients. Row shards on several nodes add those of `HierarchicalReduce`. A
lookup is one feature on one shard, and `batch` is the local batch size.
"""

from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.all_to_all import AllToAll
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharding.assemble import dtype_of_sums
from trainer.embeddings.sharding.hierarchical import HierarchicalReduce
from trainer.embeddings.sharding.layout import Layout, Lookup, column_block
from trainer.embeddings.sharding.router import Router
from trainer.embeddings.sharding.sharding import Embeddings, LocalIds, ShardLookups
from trainer.embeddings.storage.table_group import TableGroup
from trainer.embeddings.tables.backend import LookupContext
from trainer.ops.jagged import Bags, Spans, copy_spans, offsets_of
from trainer.runtime.comm import Communicator


class PooledRoute(NamedTuple):
    """The local batch's bags, by the worker and the lookup that they go to."""

    lengths: Tensor  # [all workers' lookups, batch]
    ids: Tensor  # relative to their shard's first row
    spans: Spans  # of each lookup's ids


class _Messages:
    """The layout of messages to some groups: each has its lookups' ids end to end, then padding."""

    def __init__(self, lookups: list[int], device: torch.device) -> None:
        """`lookups` has each group's number of them."""
        self._bounds = torch.tensor([0, *accumulate(lookups)], device=device)
        # For each lookup: its group, and that group's first lookup.
        self._group = torch.repeat_interleave(self._bounds.diff())
        self._first = self._bounds[self._group]

    def counts(self, sizes: Tensor) -> Tensor:
        """Given each lookup's ids [lookups], return each group's [groups]."""
        return offsets_of(sizes).index_select(0, self._bounds).diff()

    def starts(self, sizes: Tensor, capacities: Tensor) -> Tensor:
        """Given each lookup's ids [..., lookups], return where they begin, in the same shape."""
        packed = sizes.cumsum(-1) - sizes
        of_groups = Spans.end_to_end(capacities).starts.index_select(0, self._group)
        return of_groups + packed - packed.index_select(-1, self._first)


class PooledSharding(ShardLookups):
    """All of a run's pooled, model-parallel tables. `Sharding` documents the methods."""

    def __init__(
        self, spec: EmbeddingSpec, plan: Plan, layout: Layout, comm: Communicator, depth: int
    ) -> None:
        """`depth` is the number of batches whose rows a cache must hold at once."""
        self._device = device = comm.device
        self._workers = workers = comm.size
        self._batch = batch = spec.local_rows(workers)
        all_lookups = [lookup for lookups in layout.pooled for lookup in lookups]
        # Row shards' sums are added up before they are rounded, but their gradient is only copied.
        self.gradient_dtype = dtype_of_sums(spec, device)
        adds_up = any(lookup.shard.rows.start for lookup in all_lookups)
        dtype = torch.float32 if adds_up else self.gradient_dtype
        if layout.travels_in_bf16 and not layout.hierarchical:
            dtype = self.gradient_dtype = torch.bfloat16

        all_groups = [layout.pooled_groups(worker) for worker in range(workers)]
        own_groups = all_groups[comm.rank]
        self.groups = [TableGroup(spec, group, device, dtype, depth) for group in own_groups]
        self._dtype = dtype
        # A block comes from each worker and then, with a hierarchical reduce, from each node.
        senders = [*layout.direct, *layout.hierarchical]
        side_by_side = layout.pooled[comm.rank]
        if workers == 1 and len(self.groups) > 1 and device.type != "cpu":
            # In the model's own order, its sums may need no merge.
            side_by_side = sorted(side_by_side, key=lambda x: (x.feature, x.shard.columns.start))
            senders = [side_by_side]
        self._width, slices = column_block(side_by_side)
        if len(self.groups) > 1:
            first_column = {x: own.start for x, own in zip(side_by_side, slices, strict=True)}
            in_turn = map(first_column.__getitem__, layout.pooled[comm.rank])
            for group, group_plan in zip(self.groups, own_groups, strict=True):
                group.backend.share_matrix(list(islice(in_turn, len(group_plan.lookups))))
        self.blocks = [column_block(lookups) for lookups in senders if lookups]
        self.sequences: list[Lookup] = []

        self._router = Router(spec, plan, all_lookups, device)
        groups = [group for of_worker in all_groups for group in of_worker]
        # A lone worker's only group may take the batch as it is, with no message.
        is_direct = workers == 1 and len(groups) == 1 and self._router.is_identity
        self.targets = 0 if is_direct else len(groups)
        lookups = np.array([len(group.lookups) for group in groups])
        self._all_to_all = AllToAll(comm, list(map(len, all_groups)), spec.exchanges_bf16)
        own_lookups = lookups[self._all_to_all.own].tolist()
        self._sent = _Messages(lookups.tolist(), device)
        self._received = _Messages(own_lookups, device)
        self._lookups_of_groups = [slice(*x) for x in pairwise([0, *accumulate(own_lookups)])]
        self._length_splits = self._all_to_all.splits(batch * lookups)

        widths = [sum(lookup.width for lookup in direct) for direct in layout.direct]
        self._direct_width = widths[comm.rank]
        by_worker = AllToAll(comm, [1] * workers, spec.exchanges_bf16)
        self._sum_splits = by_worker.splits(batch * np.array(widths))
        self._hierarchical = None
        if layout.hierarchical:
            self._hierarchical = HierarchicalReduce(layout, comm, self._all_to_all, batch)

    def route(self, ids: LocalIds) -> tuple[PooledRoute | Bags, Tensor]:
        if not self.targets:
            lengths, own, _ = ids.features
            return Bags(own, offsets_of(lengths)), own.new_empty(0)
        route = PooledRoute(*self._router.route(ids))
        return route, self._sent.counts(route.spans.sizes)

    def input_dist(self, route: PooledRoute | Bags, sizes: Tensor) -> tuple[list[Bags], None]:
        """Each group's bags are ordered by lookup, and then by sample of the global batch."""
        if isinstance(route, Bags):
            return [route], None
        lengths, ids, spans = self._exchange_ids(route, sizes)
        bags = []
        capacities = sizes[self._all_to_all.own].tolist()
        for lookups, capacity in zip(self._lookups_of_groups, capacities, strict=True):
            by_lookup = Spans(*(x[:, lookups].T.flatten() for x in spans))
            its_ids = copy_spans(ids, by_lookup, self._workers * capacity)
            bags.append(Bags(its_ids, offsets_of(lengths[:, lookups].transpose(0, 1))))
        return bags, None

    def lookup(self, bags: list[Bags], indices: object) -> tuple[list[Tensor], list[LookupContext]]:
        """Return all groups' sums as one matrix."""
        if len(self.groups) == 1:
            return super().lookup(bags, indices)
        samples = self._workers * self._batch
        sums = torch.empty(samples, self._width, dtype=self._dtype, device=self._device)
        pairs = zip(self.groups, bags, strict=True)
        return [sums], [group.backend.look_up(its_bags, sums)[1] for group, its_bags in pairs]

    def output_dist(self, embeddings: list[Tensor], sizes: Tensor) -> list[Tensor]:
        (sums,) = embeddings
        if not self._hierarchical:
            return [self._all_to_all.from_shards(sums.flatten(), self._sum_splits)]
        direct, totals = self._hierarchical.forward(sums)
        received = self._all_to_all.from_shards(direct.flatten(), self._sum_splits)
        return [torch.cat([received, totals])]

    def assemble(self, received: list[Tensor], indices: None) -> Embeddings:
        return Embeddings(received[0], [])

    def gradient_dist(self, gradients: Embeddings, indices: None, sizes: Tensor) -> list[Tensor]:
        assert gradients.sums is not None
        if self._workers == 1:
            return [gradients.sums.view(self._batch, self._width)] * len(self.groups)
        flat = gradients.sums.reshape(-1)
        if self._hierarchical:
            flat, totals = flat.tensor_split([sum(self._sum_splits.send)])
        gradient = self._all_to_all.to_shards(flat, self._sum_splits)
        gradient = gradient.view(self._workers * self._batch, self._direct_width)
        if self._hierarchical:
            gradient = self._hierarchical.backward(gradient, totals)
        return [gradient] * len(self.groups)

    def _exchange_ids(self, route: PooledRoute, sizes: Tensor) -> tuple[Tensor, Tensor, Spans]:
        """Return lengths [workers, own lookups, batch], ids, and spans [workers, own lookups]."""
        workers = self._workers
        if workers == 1:
            return route.lengths[None], route.ids, Spans(*(x[None] for x in route.spans))
        capacities = sizes.to(self._device, non_blocking=True)
        splits = self._all_to_all.splits(sizes.numpy())
        targets = self._sent.starts(route.spans.sizes, capacities)
        outgoing = copy_spans(route.ids, route.spans, sum(splits.send), targets)
        lengths = self._all_to_all.to_shards(route.lengths.flatten(), self._length_splits)
        ids = self._all_to_all.to_shards(outgoing, splits)

        lengths = lengths.view(workers, len(lengths) // (workers * self._batch), self._batch)
        counts = lengths.sum(2)
        senders = splits.receive[0] * torch.arange(workers, device=self._device)
        starts = senders[:, None] + self._received.starts(counts, capacities[self._all_to_all.own])
        return lengths, ids, Spans(starts, counts)
