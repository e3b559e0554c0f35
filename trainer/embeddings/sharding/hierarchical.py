"""Reduces row shards' partial sums inside each node, so that only one sum crosses the network.

Partial sums are first added up on the node's worker that has the destination's local rank. That
worker then sends the total to the destination.
"""

from itertools import accumulate

import torch
from torch import Tensor

from trainer.embeddings.all_to_all import AllToAll, Splits
from trainer.embeddings.sharding.layout import Layout, Lookup
from trainer.runtime.comm import Communicator


class HierarchicalReduce:
    """The two all-to-alls of `layout.hierarchical`: one inside each node, and one across nodes."""

    def __init__(
        self, layout: Layout, comm: Communicator, all_to_all: AllToAll, batch: int
    ) -> None:
        self._all_to_all = all_to_all
        self._batch = batch
        self._node_size = layout.node_size
        self._nodes = len(layout.hierarchical)
        widths = [sum(lookup.width for lookup in lookups) for lookups in layout.hierarchical]
        node, local_rank = divmod(comm.rank, self._node_size)
        self._width = widths[node]

        self._inside = Splits([0] * comm.size, [0] * comm.size)
        self._across = Splits([0] * comm.size, [0] * comm.size)
        for worker in range(comm.size):
            its_node, its_local_rank = divmod(worker, self._node_size)
            if its_node == node:
                self._inside.send[worker] = self._nodes * batch * self._width
                self._inside.receive[worker] = self._nodes * batch * self._width
            if its_local_rank == local_rank:
                self._across.send[worker] = batch * widths[its_node]
                self._across.receive[worker] = batch * self._width

        own = layout.pooled[comm.rank]
        direct = layout.direct[comm.rank]
        reduced = [lookup for lookup in own if lookup not in direct]
        totals = layout.hierarchical[node]
        total_of_feature = {lookup.feature: lookup for lookup in totals}
        targets = [total_of_feature[lookup.feature] for lookup in reduced]
        self._direct_columns = _columns_of(own, direct, comm.device)
        self._reduced_columns = _columns_of(own, reduced, comm.device)
        self._columns_in_totals = _columns_of(totals, targets, comm.device)

    def forward(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce the row shards' columns of `sums` [workers * batch, this worker's lookups' width].

        Return the other columns, which are still to be sent, and each node's totals for this
        worker's samples, as flat blocks [batch, that node's width].
        """
        partial = sums.new_zeros(len(sums), self._width)
        partial.index_copy_(1, self._columns_in_totals, sums.index_select(1, self._reduced_columns))
        by_local_rank = self._regroup(partial, self._nodes, self._node_size)
        gathered = self._all_to_all.from_shards(by_local_rank.flatten(), self._inside)
        totals = gathered.view(by_local_rank.shape).sum(dim=0).flatten()
        received = self._all_to_all.from_shards(totals, self._across)
        return sums.index_select(1, self._direct_columns), received

    def backward(self, direct: Tensor, totals: Tensor) -> Tensor:
        """Given the gradients of both results of `forward`, return the gradient of `sums`."""
        returned = self._all_to_all.to_shards(totals, self._across)
        shared = self._all_to_all.to_shards(returned.repeat(self._node_size), self._inside)
        partial = self._regroup(shared, self._node_size, self._nodes).flatten(0, 2)
        reduced = partial.index_select(1, self._columns_in_totals)
        gradient = direct.new_empty(len(direct), direct.shape[1] + reduced.shape[1])
        gradient.index_copy_(1, self._direct_columns, direct)
        return gradient.index_copy_(1, self._reduced_columns, reduced)

    def _regroup(self, sums: Tensor, outer: int, inner: int) -> Tensor:
        """Reorder blocks [batch, width] from (node, local rank) to (local rank, node), or back."""
        return sums.view(outer, inner, self._batch, self._width).transpose(0, 1)


def _columns_of(among: list[Lookup], wanted: list[Lookup], device: torch.device) -> Tensor:
    """Return the columns that `wanted` take when the outputs of `among` lie side by side."""
    starts = accumulate((lookup.width for lookup in among), initial=0)
    start_of = dict(zip(among, starts, strict=False))
    columns = [start_of[lookup] + column for lookup in wanted for column in range(lookup.width)]
    return torch.tensor(columns, dtype=torch.int64, device=device)
