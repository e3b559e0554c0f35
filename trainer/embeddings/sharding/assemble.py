"""Merges the shardings' blocks of sums into the model's input, and splits its gradient back up."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan, padded
from trainer.embeddings.sharding.layout import ColumnBlock
from trainer.ops.jagged import joined
from trainer.ops.permute import ColumnPermutation
from trainer.ops.pooling import MeanPooling


def dtype_of_sums(spec: EmbeddingSpec, plan: Plan, device: torch.device) -> torch.dtype:
    """Return the dtype of the pooled sums: bf16 if that gives the model the same bits, else fp32.

    It does if the model rounds its input to bf16 anyway, and no arithmetic comes between the lookup
    and the model. That halves the largest buffers of a step, and the all-to-all.
    """
    adds_up = any(t.cut_by_rows or t.sharding == "data_parallel" for t in plan.tables.values())
    return torch.bfloat16 if allows_bf16_sums(spec, device.type) and not adds_up else torch.float32


def allows_bf16_sums(spec: EmbeddingSpec, device_type: str) -> bool:
    """Return whether the sums are in bf16 under a plan with no row shards and no replicas."""
    return (
        device_type == "cuda"
        and "cuda" in spec.bf16_devices
        and all(f.pooling == "sum" and not f.is_weighted for f in spec.features.values())
        and all(table.dim == padded(table.dim) for table in spec.tables.values())
    )


class Merge:
    """Puts looked-up columns into config order, drops padding, adds row shards and takes means.

    `batch` is the local batch size. The output's `width` is the total of the pooled features' dims.
    """

    def __init__(
        self, spec: EmbeddingSpec, blocks: Sequence[ColumnBlock], batch: int, device: torch.device
    ) -> None:
        features = list(spec.features.values())
        dims = [0 if f.is_sequence else spec.tables[f.table].dim for f in features]
        *starts, self._width = accumulate(dims, initial=0)
        self._batch = batch
        self._device = device
        self._block_widths = [block.width for block in blocks]
        self.means = MeanPooling([feature.needs_divisor for feature in features], dims, device)

        # The output column of each looked-up column. Padding goes to a spare one past the end.
        targets = []
        for block in blocks:
            of_block = [self._width] * block.width
            for feature, columns, start in block.slices:
                of_block[start : start + len(columns)] = [starts[feature] + n for n in columns]
            targets += of_block
        # As is usual with one worker, a single block may already be the model's input.
        self._is_identity = len(blocks) == 1 and targets == list(range(self._width))
        self._targets = torch.tensor(targets, dtype=torch.int64, device=device)
        # With no row shards to add up and no padding, the merge only moves columns.
        only_moves = len(targets) == self._width
        self._to_output = ColumnPermutation(self._targets.argsort()) if only_moves else None
        self._from_output = ColumnPermutation(self._targets)

    def forward(self, blocks: list[Tensor], divisor: Tensor | None) -> Tensor:
        """Return the pooled features [batch, width], given each block [batch, its width]."""
        if not blocks:  # every feature is a sequence
            return torch.empty(self._batch, 0, device=self._device)
        looked_up = joined(blocks, dim=1)
        if self._is_identity:
            merged = looked_up
        elif self._to_output:
            merged = self._to_output(looked_up)
        else:
            zeros = looked_up.new_zeros(self._batch, self._width + 1)
            merged = zeros.index_add_(1, self._targets, looked_up)[:, :-1]
        return self.means.divide(merged, divisor)

    def backward(self, gradient: Tensor, divisor: Tensor | None) -> Sequence[Tensor]:
        """Given the gradient of the pooled features, return that of each block."""
        if not self._block_widths:
            return []
        gradient = self.means.divide(gradient, divisor)
        if self._is_identity:
            return [gradient.contiguous()]
        if not self._to_output:
            gradient = F.pad(gradient, (0, 1))
        return self._from_output(gradient).split_with_sizes(self._block_widths, dim=1)
