"""The `Sharding` of tables that serve sequences or weighted bags: distinct ids out, rows back.

All such tables share four all-to-alls a step: counts, ids, rows and gradients. `UnpooledTable` does
each table's local work. A `row range` is the rows of one row shard, or of all column shards of a
table. Distinct ids are sorted, so those in a row range are a slice of them.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan, padded
from trainer.embeddings.sharding.all_to_all import AllToAll, Splits
from trainer.embeddings.sharding.layout import Layout
from trainer.embeddings.sharding.sharding import Embeddings, ShardLookups
from trainer.embeddings.sharding.unpooled_table import InverseIndices, UniqueIds, UnpooledTable
from trainer.embeddings.storage.table_group import TableGroup
from trainer.ops.jagged import Bags, SparseFeatures, joined, one_bag_per_id
from trainer.runtime.comm import Communicator

MAX_BATCHES_IN_FLIGHT = 8


class UnpooledRoute(NamedTuple):
    """The rows that the local batch needs. Both lists have an item for each table."""

    unique_ids: list[UniqueIds]
    inverse: list[list[InverseIndices]]  # for each of the table's features


class _Sizes(NamedTuple):
    """All sizes of one batch's exchanges, worked out on the host."""

    row_ranges: list[list[int]]  # the rows that this worker wants of each table's row ranges
    wanted_rows: np.ndarray  # [workers, this worker's shards]: what each worker wants of each
    wanted_floats: np.ndarray  # the same in floats
    shard_floats: list[int]  # that this worker wants of every shard
    group_floats: list[int]  # that each of this worker's groups looks up
    id_splits: Splits
    float_splits: Splits


class UnpooledSharding(ShardLookups):
    """All of a run's unpooled, model-parallel tables. `Sharding` documents the methods.

    Its `sizes` are one tensor on the host: this worker's number of distinct ids in each row range,
    and then each worker's number for each shard here.
    """

    def __init__(
        self, spec: EmbeddingSpec, plan: Plan, layout: Layout, comm: Communicator, depth: int
    ) -> None:
        """`depth` is the number of batches whose rows a cache must hold at once."""
        device = comm.device
        self._comm = comm
        self._all_to_all = AllToAll(comm, list(map(len, layout.unpooled)), spec.exchanges_bf16)
        group_plans = layout.unpooled_groups(comm.rank)
        self.groups = [TableGroup(spec, group, device, depth=depth) for group in group_plans]
        names = [name for name in spec.unpooled if plan.tables[name].sharding != "data_parallel"]
        self._plans = [plan.tables[name] for name in names]
        self._tables = [UnpooledTable(spec, name, plan.tables[name], device) for name in names]
        self.blocks = [block for table in self._tables for block in table.blocks]
        self.sequences = [feature for table in self._tables for feature in table.sequences]

        # Row ranges are numbered table by table.
        ranges = [(shard.table, shard.rows) for table in self._plans for shard in table.shards]
        range_numbers = {key: n for n, key in enumerate(dict.fromkeys(ranges))}
        self._range_count = len(range_numbers)
        self._ranges_of_table = [
            [number for (table, _), number in range_numbers.items() if table == name]
            for name in names
        ]
        # Shards are numbered worker by worker, which is the order of every exchange.
        shards = [shard for of_worker in layout.unpooled for shard in of_worker]
        shard_numbers = {shard: n for n, shard in enumerate(shards)}
        self._shards_of_table = [[shard_numbers[x] for x in table.shards] for table in self._plans]
        self._range_of_shard = [range_numbers[shard.table, shard.rows] for shard in shards]
        self._range_of_shard_on_device = torch.tensor(self._range_of_shard, device=device)
        self._widths = [padded(len(shard.columns)) for shard in shards]
        own_widths = [padded(len(shard.columns)) for shard in layout.unpooled[comm.rank]]
        self._own_widths = np.array(own_widths, dtype=int)
        self._group_bounds = np.cumsum([0, *(len(group.lookups) for group in group_plans)])
        # Four stages of a batch need its sizes, and only tensors may be handed between stages.
        self._cached_sizes = lru_cache(MAX_BATCHES_IN_FLIGHT)(self._work_out_sizes)

    def route(self, features: SparseFeatures, counts: Tensor) -> UnpooledRoute:
        route = UnpooledRoute([], [])
        for table in self._tables:
            unique_ids, inverse = table.deduplicate(features, counts.tolist())
            route.unique_ids.append(unique_ids)
            route.inverse.append(inverse)
        return route

    def sizes_dist(self, route: UnpooledRoute, counts: Tensor) -> Tensor:
        of_ranges = joined([table.counts for table in route.unique_ids])
        of_shards = of_ranges.index_select(0, self._range_of_shard_on_device)
        received = self._all_to_all.equal_pieces(of_shards[:, None]).flatten()
        return torch.cat([of_ranges, received]).to("cpu", non_blocking=True)

    def input_dist(self, route: UnpooledRoute, sizes: Tensor) -> list[Bags]:
        """Each id is a bag of its own. They are ordered by shard, and then by asking worker."""
        known = self._sizes(sizes)
        of_ranges = list[Tensor]()
        for table, counts in zip(route.unique_ids, known.row_ranges, strict=True):
            padding = len(table.ids) - sum(counts)
            of_ranges += table.ids.split_with_sizes([*counts, padding])[:-1]
        outgoing = joined([of_ranges[number] for number in self._range_of_shard])
        ids = _transposed(self._all_to_all.to_shards(outgoing, known.id_splits), known.wanted_rows)
        of_shards = iter(ids.split_with_sizes(known.wanted_rows.sum(axis=0).tolist()))
        bags = []
        for group in self.groups:
            keys = [group.index.keys_of(shard, next(of_shards)) for shard in group.index.shards]
            bags.append(one_bag_per_id(joined(keys)))
        return bags

    def output_dist(self, embeddings: list[Tensor], sizes: Tensor) -> Tensor:
        """Return the rows that this worker asked for, flat and shard by shard."""
        known = self._sizes(sizes)
        # A group that got no ids has looked up one empty bag, which is not sent.
        pairs = zip(embeddings, known.group_floats, strict=True)
        flat = [rows.flatten() for rows, floats in pairs if floats]
        by_shard = joined(flat or [torch.empty(0, device=self._comm.device)])
        by_worker = _transposed(by_shard, known.wanted_floats.T)
        return self._all_to_all.from_shards(by_worker, known.float_splits)

    def assemble(self, received: Tensor, route: UnpooledRoute, sizes: Tensor) -> Embeddings:
        of_shards = received.split_with_sizes(self._sizes(sizes).shard_floats)
        blocks = list[Tensor]()
        sequences = list[Tensor]()
        for n, table in enumerate(self._tables):
            pieces = [of_shards[x].view(-1, self._widths[x]) for x in self._shards_of_table[n]]
            rows = joined(pieces, dim=0 if self._plans[n].cut_by_rows else 1)
            expanded = table.expand(rows, route.inverse[n])
            blocks += expanded.blocks
            sequences += expanded.sequences
        return Embeddings(blocks, sequences)

    def gradient_dist(
        self, gradients: Embeddings, route: UnpooledRoute, sizes: Tensor
    ) -> list[Tensor]:
        known = self._sizes(sizes)
        blocks = iter(gradients.blocks)
        sequences = iter(gradients.sequences)
        of_shards: dict[int, Tensor] = {}
        for n, table in enumerate(self._tables):
            own = Embeddings(
                [next(blocks) for _ in table.blocks], [next(sequences) for _ in table.sequences]
            )
            total = table.row_gradient(own, route.inverse[n], rows=sum(known.row_ranges[n]))
            shards = self._shards_of_table[n]
            if self._plans[n].cut_by_rows:
                pieces = total.split_with_sizes(known.row_ranges[n], dim=0)
            else:
                pieces = total.split_with_sizes([self._widths[x] for x in shards], dim=1)
            of_shards.update(zip(shards, pieces, strict=True))
        outgoing = joined([of_shards[n].flatten() for n in range(len(of_shards))])
        by_worker = self._all_to_all.to_shards(outgoing, known.float_splits)
        of_groups = _transposed(by_worker, known.wanted_floats).split_with_sizes(known.group_floats)
        widths = [group.backend.width for group in self.groups]
        # The empty bag of a group that got no ids needs a gradient too.
        return [
            flat.view(-1, width) if len(flat) else flat.new_zeros(1, width)
            for flat, width in zip(of_groups, widths, strict=True)
        ]

    def _sizes(self, sizes: Tensor) -> _Sizes:
        return self._cached_sizes(sizes.numpy().tobytes())

    def _work_out_sizes(self, sizes: bytes) -> _Sizes:
        of_ranges, received = np.split(np.frombuffer(sizes, np.int64), [self._range_count])
        wanted_rows = received.reshape(self._comm.size, len(self._own_widths))
        wanted_floats = wanted_rows * self._own_widths
        shard_rows = of_ranges[self._range_of_shard]
        shard_floats = shard_rows * self._widths
        ends = np.concatenate([[0], wanted_floats.sum(axis=0).cumsum()])
        return _Sizes(
            row_ranges=[of_ranges[numbers].tolist() for numbers in self._ranges_of_table],
            wanted_rows=wanted_rows,
            wanted_floats=wanted_floats,
            shard_floats=shard_floats.tolist(),
            group_floats=np.diff(ends[self._group_bounds]).tolist(),
            id_splits=self._all_to_all.splits(shard_rows, wanted_rows),
            float_splits=self._all_to_all.splits(shard_floats, wanted_floats),
        )


def _transposed(flat: Tensor, sizes: np.ndarray) -> Tensor:
    """Reorder the pieces of `flat`, whose `sizes` form a matrix, from row- to column-major."""
    if min(sizes.shape) <= 1:
        return flat
    pieces = flat.split(sizes.flatten().tolist())
    return torch.cat([pieces[n] for n in np.arange(sizes.size).reshape(sizes.shape).T.flat])
