"""Data-parallel tables, of which every worker holds a whole replica."""

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.sharding.layout import Lookup
from trainer.embeddings.tables.dirty import Stamp
from trainer.embeddings.tables.fbgemm_backend import detach_tape, sum_bags
from trainer.embeddings.tables.stack import stacked
from trainer.ops.jagged import Bags, KeyPermutation, offsets_of, one_bag_per_id
from trainer.runtime.comm import Communicator


class Replicas:
    """Data-parallel tables of one width and precision, stacked into one.

    A worker looks up its own samples. The tables' dense gradient is then all-reduced, and applied
    by the same fused kernel that trains shards, so the optimizer is exactly the same.
    """

    def __init__(self, spec: EmbeddingSpec, lookups: list[Lookup], peers: Communicator) -> None:
        self._peers = peers
        device = peers.device
        shards = list(dict.fromkeys(lookup.shard for lookup in lookups))
        self.kernel, self.resident = stacked(spec, shards, device)
        self._unpooled = shards[0].table in spec.unpooled
        self._features = [lookup.feature for lookup in lookups]
        self._select = KeyPermutation(self._features, device)
        first_rows = [self.resident.starts[lookup.shard] for lookup in lookups]
        self._first_rows = torch.tensor(first_rows, device=device)

        # The spare row takes the zero gradients of the rows that nobody touched.
        self._weights = self.kernel.padded_weights[0][:-1].detach()
        self._rows = len(self._weights)
        self._numbers = torch.arange(self._rows + 1, device=device)
        # Adding these zeros to fp16 rows makes their sums and their gradient fp32.
        zeros = torch.zeros((), device=device).expand(self._weights.shape)
        self._leaf = (
            self._weights if self._weights.dtype == zeros.dtype else zeros
        ).requires_grad_()

    def bags(self, lengths: Tensor, ids: Tensor, counts: Tensor) -> Bags:
        """Pick these tables' features from the local batch, with ids as rows of the stack."""
        lengths, ids = self._select(lengths, ids, counts.numpy())
        ids = ids + self._first_rows.repeat_interleave(lengths.sum(1), output_size=len(ids))
        return one_bag_per_id(ids) if self._unpooled else Bags(ids, offsets_of(lengths))

    def look_up(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """Return sums [batch, features * padded width], and a context for `update`.

        An unpooled table gives single rows [ids, padded width] instead.
        """
        weights = self._leaf if self._leaf is self._weights else self._leaf + self._weights
        return detach_tape(sum_bags(weights, bags, 1 if self._unpooled else len(self._features)))

    def update(self, bags: Bags, tape: Tensor, gradient: Tensor) -> None:
        """All-reduce the gradient, and apply the optimizer to the rows that any worker touched."""
        (gradient,) = torch.autograd.grad(tape, self._leaf, gradient)
        touched = gradient.new_zeros(self._rows, 1).index_fill_(0, bags.ids, 1)
        summed = torch.cat([gradient, touched], dim=1)
        self._peers.all_reduce(summed)
        # One bag for each row. An untouched row's points to the spare row instead, as Adam would
        # move it even on a zero gradient.
        rows = torch.where(summed[:, -1] > 0, self._numbers[:-1], self._rows)
        self.resident.stamps.set(rows, Stamp.UNSAVED)
        _, of_rows = self.kernel.look_up(Bags(rows, self._numbers))
        self.kernel.update(self.kernel.sort(of_rows), summed[:, :-1])
