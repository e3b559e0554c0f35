"""The input and output distribution of pooled tables: ids go to the shards, and sums come back.

All sharding types share the same four all-to-alls a step: lengths, ids, embeddings and gradients.
Row shards on several nodes add those of `HierarchicalReduce`. A lookup is one feature on one shard,
and `batch` is the local batch size.
"""

from collections import Counter
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharding.hierarchical import HierarchicalReduce
from trainer.embeddings.sharding.layout import Layout
from trainer.ops.fbgemm import ops
from trainer.ops.jagged import KeyPermutation
from trainer.runtime.comm import Communicator


class Router:
    """Arranges a batch's bags by the worker and the lookup that they go to.

    A feature's ids are bucketized over row shards, and copied to each column shard.
    """

    def __init__(
        self, spec: EmbeddingSpec, plan: Plan, layout: Layout, device: torch.device
    ) -> None:
        tables = [plan.tables[feature.table] for feature in spec.features.values()]
        # A table's row shards all have the same size, except for the last.
        blocks = [len(table.shards[0].rows) for table in tables]
        pooled = {lookup.feature for lookups in layout.sharded for lookup in lookups}
        self._cut = [i for i, table in enumerate(tables) if table.cut_by_rows and i in pooled]
        self._buckets = max((len(tables[i].shards) for i in self._cut), default=0)
        self._block_sizes = torch.tensor([blocks[i] for i in self._cut], device=device)
        self._select_cut = KeyPermutation(self._cut, device)

        # The keys to pick from are the features, and then each bucket of the features cut by rows.
        keys = []
        copies = Counter(self._cut)
        for feature, shard in (lookup for lookups in layout.sharded for lookup in lookups):
            if feature in self._cut:
                bucket = shard.rows.start // blocks[feature]
                keys.append(len(tables) + bucket * len(self._cut) + self._cut.index(feature))
            else:
                keys.append(feature)
                copies[feature] += 1
        self._select = KeyPermutation(keys, device)
        self._copies = np.array([copies[feature] for feature in range(len(tables))])

    def route(self, lengths: Tensor, ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return lengths [all workers' lookups, batch], and ids relative to their shard's start.

        `lengths` is [features, batch], and `counts` [features] has its sums, on the host.
        """
        known = counts.numpy()
        if not self._cut:
            return self._select(lengths, ids, known)
        if known[self._cut].any():
            cut_lengths, cut_ids = self._select_cut(lengths, ids, known)
            cut_lengths, cut_ids, *_ = ops.block_bucketize_sparse_features(
                cut_lengths.flatten(), cut_ids, False, False, self._block_sizes, self._buckets
            )
            lengths = torch.cat([lengths, cut_lengths.view(-1, lengths.shape[1])])
            ids = torch.cat([ids, cut_ids])
        else:
            lengths = torch.nn.functional.pad(lengths, (0, 0, 0, self._buckets * len(self._cut)))
        return self._select.by_total(lengths, ids, int(known @ self._copies))


class Exchange:
    """The four all-to-alls. With `in_bf16`, embeddings and gradients travel as bf16."""

    def __init__(self, layout: Layout, peers: Communicator, batch: int, in_bf16: bool) -> None:
        self._peers = peers
        self._batch = batch
        self._floats = partial(peers.all_to_all, in_bf16=in_bf16)
        self._lookups = [len(lookups) for lookups in layout.sharded]
        self._mine = mine = self._lookups[peers.rank]
        self._features = np.array([x.feature for x in layout.sharded[peers.rank]], dtype=int)
        self._pooled = [batch * sum(x.width for x in lookups) for lookups in layout.direct]
        self._relay = HierarchicalReduce(layout, peers, batch, in_bf16) if layout.relayed else None
        self._pooled_here = [self._pooled[peers.rank]] * peers.size
        by_lookup = [worker * mine + i for i in range(mine) for worker in range(peers.size)]
        self._by_lookup = KeyPermutation(by_lookup, peers.device)

    def lengths(self, outgoing: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return lengths [workers * this worker's lookups, batch], and the `sizes` for `ids`.

        `sizes` has the number of ids in each row of lengths sent, and then in each row received. It
        is copied to the host asynchronously. A single worker gets only the second part.
        """
        peers = self._peers
        batch = self._batch
        if peers.size == 1:
            return outgoing, torch.from_numpy(counts.numpy()[self._features])
        send = [lookups * batch for lookups in self._lookups]
        incoming = peers.all_to_all(outgoing.flatten(), send, [self._mine * batch] * peers.size)
        incoming = incoming.view(peers.size * self._mine, batch)
        return incoming, torch.cat([outgoing, incoming]).sum(1).to("cpu", non_blocking=True)

    def ids(
        self, outgoing: Tensor, lengths: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Exchange the ids, and order them by lookup and then by sample of the global batch.

        Return lengths [this worker's lookups, workers * batch], the ids, and each lookup's number
        of ids, on the host.
        """
        workers = self._peers.size
        if workers == 1:
            return lengths, outgoing, sizes
        *sent, received = np.split(sizes.numpy(), np.cumsum(self._lookups))
        received = received.reshape(workers, self._mine)
        ids = self._peers.all_to_all(
            outgoing, [int(sizes.sum()) for sizes in sent], received.sum(axis=1).tolist()
        )
        lengths, ids = self._by_lookup(lengths, ids, received.ravel())
        counts = torch.from_numpy(received.sum(axis=0))
        return lengths.view(self._mine, workers * self._batch), ids, counts

    def embeddings(self, pooled: Tensor) -> Tensor:
        """Send the sums [workers * batch, this worker's width] to their samples' workers.

        Return one flat tensor of blocks [batch, the sender's width]: a block from each worker, and
        then, with a hierarchical reduce, one from each node.
        """
        totals = None
        if self._relay:
            pooled, totals = self._relay.embeddings(pooled)
        received = self._floats(pooled.flatten(), self._pooled_here, self._pooled)
        return received if totals is None else torch.cat([received, totals])

    def gradients(self, gradient: Tensor) -> Tensor:
        """Send the flat gradient of what `embeddings` returned back to the shards.

        Return the gradient of this worker's sums, [workers * batch, its width].
        """
        if self._peers.size == 1:
            return gradient.view(self._batch, self._pooled[0] // self._batch)
        direct, totals = gradient.tensor_split([sum(self._pooled)])
        returned = self._floats(direct, self._pooled, self._pooled_here)
        returned = returned.view(
            self._peers.size * self._batch, self._pooled_here[0] // self._batch
        )
        return self._relay.gradients(returned, totals) if self._relay else returned
