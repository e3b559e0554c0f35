"""Reduces row shards' partial sums inside each node, so that only one sum crosses the network.

Partial sums are first added up on the node's worker that has the destination's local rank. That
worker then sends the total to the destination. The code calls such lookups `relayed`, and a local
rank a `place`.
"""

import functools

import torch
from torch import Tensor

from trainer.embeddings.sharding.layout import Layout, Lookup, columns_of
from trainer.runtime.comm import Communicator


class HierarchicalReduce:
    """The two all-to-alls of `layout.relayed`: one within each node, and one across nodes."""

    def __init__(self, layout: Layout, peers: Communicator, batch: int, in_bf16: bool) -> None:
        self._batch = batch
        self._node_size = layout.node_size
        self._exchange = functools.partial(peers.all_to_all, in_bf16=in_bf16)
        self._nodes = len(layout.relayed)
        widths = [sum(lookup.width for lookup in lookups) for lookups in layout.relayed]
        node, place = divmod(peers.rank, self._node_size)
        self._width = widths[node]

        seats = [divmod(worker, self._node_size) for worker in range(peers.size)]
        self._within = [self._nodes * batch * self._width * (n == node) for n, _ in seats]
        self._send = [batch * self._width * (p == place) for _, p in seats]
        self._receive = [batch * widths[n] * (p == place) for n, p in seats]

        def index(among: list[Lookup], wanted: list[Lookup]) -> Tensor:
            return torch.tensor(columns_of(among, wanted), dtype=torch.int64, device=peers.device)

        mine = layout.sharded[peers.rank]
        direct = layout.direct[peers.rank]
        relayed = [lookup for lookup in mine if lookup not in direct]
        totals = {lookup.feature: lookup for lookup in layout.relayed[node]}
        self._direct = index(mine, direct)
        self._relayed = index(mine, relayed)
        self._in_totals = index(layout.relayed[node], [totals[x.feature] for x in relayed])

    def embeddings(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce the relayed columns of `pooled` [workers * batch, this worker's lookups' width].

        Return the other columns, which are still to be sent, and each node's totals for this
        worker's samples, as flat blocks [batch, that node's width].
        """
        partial = pooled.new_zeros(len(pooled), self._width)
        partial.index_copy_(1, self._in_totals, pooled.index_select(1, self._relayed))
        by_place = self._regroup(partial, self._nodes, self._node_size)
        met = self._exchange(by_place.flatten(), self._within, self._within)
        totals = met.view(by_place.shape).sum(dim=0).flatten()
        received = self._exchange(totals, self._send, self._receive)
        return pooled.index_select(1, self._direct), received

    def gradients(self, direct: Tensor, totals: Tensor) -> Tensor:
        """Given the gradients of both results of `embeddings`, return the gradient of `pooled`."""
        returned = self._exchange(totals, self._receive, self._send)
        shared = self._exchange(returned.repeat(self._node_size), self._within, self._within)
        partial = self._regroup(shared, self._node_size, self._nodes).flatten(0, 2)
        gradient = direct.new_empty(len(direct), len(self._direct) + len(self._relayed))
        gradient.index_copy_(1, self._direct, direct)
        return gradient.index_copy_(1, self._relayed, partial.index_select(1, self._in_totals))

    def _regroup(self, sums: Tensor, outer: int, inner: int) -> Tensor:
        """Reorder blocks [batch, width] from (node, local rank) to (local rank, node), or back."""
        return sums.view(outer, inner, self._batch, self._width).transpose(0, 1)
