"""Assembles the workers' pooled sums into the model's input, and splits its gradient back up.

Every backend sum-pools. Mean pooling divides here, by the bag's whole length, because a row shard
sees only part of a bag.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan, padded
from trainer.embeddings.sharding.layout import Layout
from trainer.ops.jagged import joined
from trainer.ops.permute import ColumnPermutation


def dtype_of_sums(spec: EmbeddingSpec, plan: Plan, device: torch.device) -> torch.dtype:
    """Return the dtype of the pooled sums: bf16 if that gives the model the same bits, else fp32.

    It does if the model rounds its input to bf16 anyway, and no arithmetic comes between the lookup
    and the model. That halves the largest buffers of a step, and the all-to-all.
    """
    as_they_are = (
        all(f.pooling == "sum" and not f.is_weighted for f in spec.features.values())
        and all(table.dim == padded(table.dim) for table in spec.tables.values())
        and not any(t.cut_by_rows or t.sharding == "data_parallel" for t in plan.tables.values())
    )
    rounded = device.type == "cuda" and "cuda" in spec.bf16_devices
    return torch.bfloat16 if as_they_are and rounded else torch.float32


class Merge:
    """Puts looked-up columns into config order, drops padding, adds row shards and takes means.

    `batch` is the local batch size. The output's `width` is the total of the pooled features' dims.
    """

    def __init__(
        self,
        spec: EmbeddingSpec,
        layout: Layout,
        local: list[int],
        batch: int,
        device: torch.device,
    ) -> None:
        """`local` has the indices of the features that this worker pools from unpooled rows."""
        features = list(spec.features.values())
        dims = [spec.tables[f.table].dim * (not f.is_sequence) for f in features]
        *starts, self._width = accumulate(dims, initial=0)
        self._batch = batch
        blocks = [*layout.direct, *layout.relayed]
        self._widths = [sum(lookup.width for lookup in lookups) for lookups in blocks]
        self._local_widths = [sum(x.width for x in stack) for stack in layout.replica_stacks]
        self._local_widths += [dims[feature] for feature in local]

        # The output column of each looked-up column. Padding goes to a spare one past the end.
        targets = []
        for lookup in (x for lookups in [*blocks, layout.replicated] for x in lookups):
            targets += [starts[lookup.feature] + column for column in lookup.shard.columns]
            targets += [self._width] * (lookup.width - len(lookup.shard.columns))
        targets += [
            starts[feature] + column for feature in local for column in range(dims[feature])
        ]
        # As is usual with one worker, a single block may already be the model's input.
        self._as_it_comes = self._width in self._widths and targets == list(range(self._width))
        self._targets = torch.tensor(targets, device=device)
        # With no row shards to add up and no padding, the merge only moves columns.
        only_moves = len(targets) == self._width
        self._sources = ColumnPermutation(self._targets.argsort()) if only_moves else None
        self._of_targets = ColumnPermutation(self._targets)

        # A weighted mean needs no divisor, as its weights are already divided by their sum.
        means = torch.tensor([f.pooling == "mean" and not f.is_weighted for f in features])
        self._means = means.to(device)[:, None] if means.any() else None
        self._feature_of_column = torch.repeat_interleave(torch.tensor(dims)).to(device)

    def divisor(self, lengths: Tensor) -> Tensor | None:
        """Given `lengths` [features, batch], return mean pooling's divisors [batch, features].

        A sum's divisor is 1, and so is an empty bag's. If no feature needs one, return None.
        """
        if self._means is None:
            return None
        return (lengths * self._means).clamp(min=1).float().T.contiguous()

    def merge(self, received: Tensor, local: list[Tensor], divisor: Tensor | None) -> Tensor:
        """Return the pooled features [batch, width], in config order.

        `received` comes from `Exchange.embeddings`. `local` has the sums [batch, their width] made
        on this worker: those of each stack of replicas, and then those of the `local` features.
        """
        if self._as_it_comes:
            merged = received.view(self._batch, self._width)
        else:
            blocks = received.split([self._batch * width for width in self._widths])
            parts = [block.view(self._batch, -1) for block in blocks if len(block)] + local
            looked_up = joined(parts, dim=1)
            if self._sources is not None:
                merged = self._sources(looked_up)
            else:
                zeros = looked_up.new_zeros(self._batch, self._width + 1)
                merged = zeros.index_add_(1, self._targets, looked_up)[:, :-1]
        return self._divide(merged, divisor)

    def split(self, gradient: Tensor, divisor: Tensor | None) -> tuple[Tensor, Sequence[Tensor]]:
        """The backward pass of `merge`: return the gradients of `received` and of `local`."""
        gradient = self._divide(gradient, divisor)
        if self._as_it_comes:
            return gradient.flatten(), []
        if self._sources is None:
            gradient = F.pad(gradient, (0, 1))
        gradient = self._of_targets(gradient)
        if len(self._targets) in self._widths:
            return gradient.flatten(), []
        parts = gradient.split(self._widths + self._local_widths, dim=1)
        count = len(self._widths)
        return torch.cat([part.flatten() for part in parts[:count]]), parts[count:]

    def _divide(self, values: Tensor, divisor: Tensor | None) -> Tensor:
        # Expanded to [batch, width] only here, as the divisor stays in memory for several steps.
        if divisor is None:
            return values
        return values / divisor.index_select(1, self._feature_of_column)
