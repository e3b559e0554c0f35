"""The input and output distribution of unpooled tables: distinct ids go out, and rows come back.

All such tables share four all-to-alls a step: counts, ids, rows and gradients. A `block` is a range
of a table's rows, which one row shard or all its column shards hold. Distinct ids are sorted, so
those of a block are a slice of them.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.plan import Plan, Shard, padded
from trainer.embeddings.sharding.layout import Layout
from trainer.embeddings.sharding.unpooled_table import UniqueIds
from trainer.ops.jagged import joined
from trainer.runtime.comm import Communicator

BATCHES_IN_FLIGHT = 8  # at most


class _Sizes(NamedTuple):
    """The split sizes of one batch's exchanges, worked out on the host from its `counts`."""

    blocks: list[list[int]]  # the rows that this worker wants of each table's blocks
    wanted: np.ndarray  # [workers, this worker's shards]: the rows that each worker wants of each
    floats: np.ndarray  # the same in floats
    shard_floats: list[int]  # that this worker wants of every shard
    kernel_floats: list[int]  # that each of this worker's backends looks up
    # (Sent to each worker, received from each). The rows' exchange reverses `gradients`.
    ids: tuple[list[int], list[int]]
    gradients: tuple[list[int], list[int]]


class RowExchange:
    """The all-to-alls of the sharded, unpooled `tables`. Later steps take what `counts` returns."""

    def __init__(
        self, tables: Sequence[str], plan: Plan, layout: Layout, peers: Communicator, in_bf16: bool
    ) -> None:
        self._peers = peers
        self._in_bf16 = in_bf16
        self._tables = [plan.tables[name] for name in tables]
        blocks = [(shard.table, shard.rows) for table in self._tables for shard in table.shards]
        numbers = {block: n for n, block in enumerate(dict.fromkeys(blocks))}
        self._blocks = [[n for (t, _), n in numbers.items() if t == name] for name in tables]

        # All shards, worker by worker, which is the order of every exchange.
        shards = [shard for of_worker in layout.unpooled for shard in of_worker]
        places = {shard: n for n, shard in enumerate(shards)}
        self._places = [[places[shard] for shard in table.shards] for table in self._tables]
        self._block_of = [numbers[shard.table, shard.rows] for shard in shards]
        self._pick = torch.tensor(self._block_of, device=peers.device)
        self._owners = [shard.worker for shard in shards]
        self._widths = list(map(_width, shards))
        self._shard_counts = list(map(len, layout.unpooled))
        self._my_widths = list(map(_width, layout.unpooled[peers.rank]))
        kernels = [served.shards for served in layout.kernels if served.unpooled]
        self._kernel_widths = [_width(of_kernel[0]) for of_kernel in kernels]
        self._kernel_of = [n for n, of_kernel in enumerate(kernels) for _ in of_kernel]
        self._worked_out = lru_cache(BATCHES_IN_FLIGHT)(self._work_out)

    def counts(self, distinct: list[UniqueIds]) -> Tensor:
        """Exchange the numbers of distinct ids, which set the sizes of the other three exchanges.

        Return this worker's count for each block, and then each worker's count for each shard here.
        They are copied to the host asynchronously.
        """
        blocks = joined([table.counts for table in distinct])
        peers = self._peers
        receive = [len(self._my_widths)] * peers.size
        received = peers.all_to_all(blocks.index_select(0, self._pick), self._shard_counts, receive)
        return torch.cat([blocks, received]).to("cpu", non_blocking=True)

    def ids(self, distinct: list[UniqueIds], counts: Tensor) -> Sequence[Tensor]:
        """Send the distinct ids. For each shard here, return those that all workers want of it."""
        sizes = self._sizes(counts)
        pieces = list[Tensor]()
        for table, blocks in zip(distinct, sizes.blocks, strict=True):
            pieces += table.ids.split_with_sizes([*blocks, len(table.ids) - sum(blocks)])[:-1]
        ids = self._peers.all_to_all(joined([pieces[n] for n in self._block_of]), *sizes.ids)
        return _transposed(ids, sizes.wanted).split_with_sizes(sizes.wanted.sum(axis=0).tolist())

    def rows(self, looked_up: list[Tensor], counts: Tensor) -> Tensor:
        """Send each backend's rows [ids, padded width] to the workers that asked for them.

        Return the rows that this worker asked for, flat and shard by shard.
        """
        sizes = self._sizes(counts)
        flat = [x.flatten() for x, size in zip(looked_up, sizes.kernel_floats, strict=True) if size]
        outgoing = joined(flat or [torch.empty(0, device=self._peers.device)])
        receive, send = sizes.gradients
        outgoing = _transposed(outgoing, sizes.floats.T)
        return self._peers.all_to_all(outgoing, send, receive, self._in_bf16)

    def by_table(self, received: Tensor, counts: Tensor) -> list[Tensor]:
        """Assemble what `rows` returned into each table's rows [distinct ids, padded width]."""
        pieces = received.split_with_sizes(self._sizes(counts).shard_floats)
        return [
            joined([pieces[n].view(-1, self._widths[n]) for n in places], 1 - table.cut_by_rows)
            for table, places in zip(self._tables, self._places, strict=True)
        ]

    def distinct(self, counts: Tensor) -> list[int]:
        """Return how many rows this worker wants of each table."""
        return list(map(sum, self._sizes(counts).blocks))

    def gradients(self, of_tables: list[Tensor], counts: Tensor) -> list[Tensor]:
        """Send each table's gradient [distinct ids, padded width] to the shards that own the rows.

        Return the gradient [ids, padded width] of what each backend here looked up.
        """
        sizes = self._sizes(counts)
        pieces = dict[int, Tensor]()
        for n, (table, places) in enumerate(zip(self._tables, self._places, strict=True)):
            cuts = sizes.blocks[n] if table.cut_by_rows else [self._widths[at] for at in places]
            parts = of_tables[n].split_with_sizes(cuts, 1 - table.cut_by_rows)
            pieces.update(zip(places, parts, strict=True))
        outgoing = joined([pieces[n].flatten() for n in range(len(pieces))])
        flat = self._peers.all_to_all(outgoing, *sizes.gradients, self._in_bf16)
        parts = _transposed(flat, sizes.floats).split_with_sizes(sizes.kernel_floats)
        # A backend that got no ids has looked up one empty bag.
        pairs = zip(parts, self._kernel_widths, strict=True)
        return [x.view(-1, width) if len(x) else x.new_zeros(1, width) for x, width in pairs]

    def _sizes(self, counts: Tensor) -> _Sizes:
        return self._worked_out(counts.numpy().tobytes())

    def _work_out(self, counts: bytes) -> _Sizes:
        numbers = np.frombuffer(counts, np.int64)
        first = sum(map(len, self._blocks))
        wanted = numbers[first:].reshape(self._peers.size, len(self._my_widths))
        floats = wanted * np.array(self._my_widths, int)
        mine = numbers[self._block_of]

        def summed(groups: Sequence[int], values: np.ndarray, count: int = 0) -> list[int]:
            return np.bincount(np.array(groups, int), values, count).astype(int).tolist()

        def both_ways(sent: np.ndarray, received: np.ndarray) -> tuple[list[int], list[int]]:
            return summed(self._owners, sent, self._peers.size), received.sum(axis=1).tolist()

        return _Sizes(
            [numbers[blocks].tolist() for blocks in self._blocks],
            wanted,
            floats,
            (mine * self._widths).tolist(),
            summed(self._kernel_of, floats.sum(axis=0)),
            both_ways(mine, wanted),
            both_ways(mine * self._widths, floats),
        )


def _width(shard: Shard) -> int:
    return padded(len(shard.columns))


def _transposed(flat: Tensor, sizes: np.ndarray) -> Tensor:
    """Reorder the pieces of `flat`, whose `sizes` form a matrix, from row- to column-major."""
    if min(sizes.shape) <= 1:
        return flat
    pieces = flat.split(sizes.flatten().tolist())
    return torch.cat([pieces[n] for n in np.arange(sizes.size).reshape(sizes.shape).T.flat])
