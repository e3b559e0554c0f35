"""The `Sharding` that exchanges by rows: distinct ids go out, and single rows come back.

What a worker sends and gets depends on its own samples alone, however many workers there are. It
serves one stack, with three all-to-alls a step: ids, rows and gradients.

The stack's rows are numbered shard by shard, in the order of the targets. So one sort of these
`keys` finds the distinct ids, and leaves each target's together. A `slot` is a place in the
messages to all targets, and so also a row of the answers.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.all_to_all import AllToAll, Splits
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.sharding.layout import Layout, Stack
from trainer.embeddings.sharding.local_pooling import LocalPooling, RowIndices, StackIds
from trainer.embeddings.sharding.sharding import Embeddings, LocalIds, ShardLookups
from trainer.embeddings.storage.table_group import TableGroup
from trainer.ops.jagged import NO_ID, Bags, index_type, joined, offsets_of, one_bag_per_id
from trainer.ops.pooling import SortedIds, bag_rows
from trainer.runtime.comm import Communicator


class UnpooledRoute(NamedTuple):
    """The local batch's keys in rising order. Padding has the key past the last row."""

    ids: StackIds
    keys: Tensor  # [ids]
    order: Tensor  # [ids]: where each key came from
    distinct: Tensor  # [ids + 1]: how many distinct keys there are before each place
    before: Tensor  # [targets + 1]: the same before each target's keys


class UnpooledSharding(ShardLookups):
    """One stack of model-parallel tables. `Sharding` documents the methods."""

    def __init__(
        self, spec: EmbeddingSpec, layout: Layout, stack: Stack, comm: Communicator, depth: int
    ) -> None:
        """`depth` is the number of batches whose rows a cache must hold at once."""
        self._device = device = comm.device
        self._workers = comm.size
        self._pooling = pooling = LocalPooling(spec, stack.lookups, device)
        self.blocks = pooling.blocks
        self.gradient_dtype = pooling.dtype
        self.sequences = pooling.sequences
        self._width = stack.lookups[0].width
        in_bf16 = layout.travels_in_bf16 and pooling.sorts
        self._row_dtype = torch.bfloat16 if in_bf16 else torch.float32

        all_groups = layout.stacked_groups(stack)
        own_groups = all_groups[comm.rank]
        self.groups = [TableGroup(spec, x, device, self._row_dtype, depth) for x in own_groups]
        self.targets = sum(map(len, all_groups))
        self._all_to_all = AllToAll(comm, list(map(len, all_groups)), spec.exchanges_bf16)

        targets = [group.lookups for of_worker in all_groups for group in of_worker]
        by_target = [shard for shards in targets for shard in shards]
        *starts, self._rows = accumulate((len(shard.rows) for shard in by_target), initial=0)
        first_key = dict(zip(by_target, starts, strict=True))
        bounds = [*(first_key[shards[0]] for shards in targets), self._rows]
        self._bounds = torch.tensor(bounds, dtype=index_type(self._rows), device=device)
        # An id is first numbered with the tables end to end, which tells its shard.
        *starts, _ = accumulate((len(shard.rows) for shard in stack.shards), initial=0)
        first_number = dict(zip(stack.shards, starts, strict=True))
        numbers = [first_number[lookup.shard] for lookup in pooling.lookups]
        shifts = [first_key[shard] - first_number[shard] for shard in stack.shards]
        self._first_numbers = torch.tensor(numbers, device=device)
        self._shard_ends = torch.tensor([*starts[1:], self._rows], device=device)
        self._shifts = torch.tensor([*shifts, 0], device=device) if any(shifts) else None

    def route(self, ids: LocalIds) -> tuple[UnpooledRoute, Tensor]:
        own = self._pooling.select(ids, self._first_numbers, padding=self._rows)
        keys = own.bags.ids
        if self._shifts is not None:
            shards = torch.bucketize(keys, self._shard_ends, out_int32=True, right=True)
            keys = keys + self._shifts.index_select(0, shards)
        keys, order = keys.to(self._bounds.dtype).sort(stable=True)
        is_first = torch.ones_like(keys, dtype=torch.bool)
        torch.ne(keys[1:], keys[:-1], out=is_first[1:])
        distinct = offsets_of(is_first)
        before = distinct.index_select(0, torch.searchsorted(keys, self._bounds))
        return UnpooledRoute(own, keys, order, distinct, before), before.diff()

    def input_dist(self, route: UnpooledRoute, sizes: Tensor) -> tuple[list[Bags], RowIndices]:
        """Each slot is a bag of its own, which is empty if the slot is padding."""
        splits = self._all_to_all.splits(sizes.numpy())
        capacity = sum(splits.send)
        # The padding is one more target, with one spare slot.
        first_slots = offsets_of(sizes.to(self._device, non_blocking=True))
        target = torch.bucketize(route.keys, self._bounds[1:], out_int32=True, right=True)
        slots = route.distinct[1:] + (first_slots - route.before - 1).index_select(0, target)
        rows = route.keys - self._bounds.index_select(0, target)
        outgoing = rows.new_full((capacity + 1,), NO_ID).scatter_(0, slots, rows)[:-1]

        received = self._all_to_all.to_shards(outgoing, splits).long()
        bags = [one_bag_per_id(ids) for ids in self._of_groups(received, sizes, 1)]
        inverse = torch.empty_like(slots).scatter_(0, route.order, slots)
        own = route.ids._replace(bags=Bags(inverse, route.ids.bags.offsets))
        if not self._pooling.sorts:
            return bags, RowIndices(own, None)
        its_bags = bag_rows(own.bags, len(self._pooling.lookups)).gather(0, route.order)
        by_row = SortedIds(torch.where(slots < capacity, slots, NO_ID).int(), its_bags)
        return bags, RowIndices(own, by_row)

    def output_dist(self, embeddings: list[Tensor], sizes: Tensor) -> list[Tensor]:
        """Return the rows [slots, padded width] that this worker asked for."""
        by_worker = [rows.view(self._workers, -1) for rows in embeddings]
        none = torch.empty(0, 0, dtype=self._row_dtype, device=self._device)
        outgoing = joined(by_worker or [none], dim=1).flatten()
        rows = self._all_to_all.from_shards(outgoing, self._float_splits(sizes))
        return [rows.view(-1, self._width)]

    def assemble(self, received: list[Tensor], indices: RowIndices) -> Embeddings:
        return self._pooling.expand(received[0], indices)

    def gradient_dist(
        self, gradients: Embeddings, indices: RowIndices, sizes: Tensor
    ) -> list[Tensor]:
        # No shard reads the gradient of a slot that is padding.
        make = torch.empty if self._pooling.sorts else torch.zeros
        total = make(int(sizes.sum()), self._width, dtype=self._row_dtype, device=self._device)
        self._pooling.add_up(total, gradients, indices)
        received = self._all_to_all.to_shards(total.flatten(), self._float_splits(sizes))
        return [x.view(-1, self._width) for x in self._of_groups(received, sizes, self._width)]

    def _float_splits(self, sizes: Tensor) -> Splits:
        return self._all_to_all.splits(self._width * sizes.numpy())

    def _of_groups(self, received: Tensor, sizes: Tensor, width: int) -> list[Tensor]:
        """Split all workers' messages, with `width` values in a slot, into each group's slots."""
        by_worker = received.view(self._workers, len(received) // self._workers)
        bounds = accumulate((width * sizes[self._all_to_all.own]).tolist(), initial=0)
        return [by_worker[:, start:end].flatten() for start, end in pairwise(bounds)]
