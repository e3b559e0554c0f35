"""Data-parallel tables, of which every worker holds a whole replica."""

from itertools import accumulate

import torch
from torch import Tensor

from trainer.embeddings.config import SparseOptimizerConfig
from trainer.embeddings.holder import Resident
from trainer.embeddings.jagged import Selection, offsets_of
from trainer.embeddings.kernel import Bags, Kernel, detach_tape, sum_bags
from trainer.embeddings.layout import Lookup
from trainer.embeddings.stamps import Stamp
from trainer.peers import Peers


class Replicas:
    """The data-parallel tables of one width, stacked into one.

    A worker looks up its own samples. The tables' whole gradient is then summed over the workers
    and applied by the same fused kernel that trains shards, so the optimizer is exactly the same.
    """

    def __init__(
        self, lookups: list[Lookup], optimizer: SparseOptimizerConfig, peers: Peers
    ) -> None:
        self._peers, device = peers, peers.device
        shards = list(dict.fromkeys(lookup.shard for lookup in lookups))
        *starts, self._rows = accumulate((len(shard.rows) for shard in shards), initial=0)
        start_of = dict(zip(shards, starts, strict=True))
        self._features = [lookup.feature for lookup in lookups]
        self._select = Selection(self._features, device)
        self._first_rows = torch.tensor([start_of[x.shard] for x in lookups], device=device)

        # One spare row, at the end, takes the zero gradients of the rows that nobody touched.
        self.kernel = Kernel([(self._rows + 1, len(shards[0].columns))], [0], optimizer, device)
        self._weights = self.kernel.padded_weights[0][:-1].detach().requires_grad_()
        self._numbers = torch.arange(self._rows + 1, device=device)
        stacked = self.kernel.tensors(0).items()
        tensors = {
            s: {n: t[at : at + len(s.rows)] for n, t in stacked} for s, at in start_of.items()
        }
        self.resident = Resident(tensors, device)

    def bags(self, lengths: Tensor, ids: Tensor, counts: Tensor) -> Bags:
        total = int(counts.numpy()[self._features].sum())
        lengths, ids = self._select(lengths, ids, total)
        first_rows = self._first_rows.repeat_interleave(lengths.sum(1), output_size=total)
        return Bags(ids + first_rows, offsets_of(lengths))

    def look_up(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """Return summed bags [batch, features * padded width], and their tape."""
        return detach_tape(sum_bags(self._weights, bags, len(self._features)))

    def update(self, bags: Bags, tape: Tensor, gradient: Tensor) -> None:
        (gradient,) = torch.autograd.grad(tape, self._weights, gradient)
        touched = gradient.new_zeros(self._rows, 1).index_fill_(0, bags.ids, 1)
        summed = torch.cat([gradient, touched], dim=1)
        self._peers.all_reduce(summed)
        # One bag for each row. Adam would move an untouched row even on a zero gradient.
        rows = torch.where(summed[:, -1] > 0, self._numbers[:-1], self._rows)
        self.resident.stamps.set(rows, Stamp.UNSAVED)
        self.kernel.update(self.kernel.look_up(Bags(rows, self._numbers)), summed[:, :-1])
