"""Gathers embedding rows for sequences and weighted bags, and scatter-adds their gradients.

CPU tensors take the plain PyTorch path here, and GPU tensors the kernels in `triton/gather.py`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING = -1  # the row index of a padded position


def take_rows(rows: Tensor, indices: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `rows[indices] * weights` as [*indices.shape, dim] in `dtype`, with zeros for padding.

    `rows` is [rows, dim]. `indices` holds row indices or `PADDING`, and `weights` has its shape.
    """
    if not rows.is_cpu:
        from trainer.ops.triton import gather as kernels  # Triton is slow to import

        return kernels.take_rows(rows, indices, weights, dtype)
    taken = F.embedding(indices + 1, F.pad(rows, (0, 0, 1, 0)))
    return (taken if weights is None else taken * weights[..., None]).to(dtype)


def add_rows(
    total: Tensor, indices: Tensor, weights: Tensor | None, values: Tensor, sources: Tensor | None
) -> None:
    """Add `values[sources] * weights` to `total[indices]`: the backward pass of `take_rows`.

    `total` is fp32 [rows, dim or more], and `values` is [n, dim]. `sources` has the row of `values`
    for each element of `indices`. If it is None, the two correspond in order. Padding is skipped.
    """
    if not total.is_cpu:
        from trainer.ops.triton import gather as kernels

        return kernels.add_rows(total, indices, weights, values, sources)
    (real,) = (indices.flatten() != PADDING).nonzero(as_tuple=True)
    added = values.index_select(0, real if sources is None else sources[real]).float()
    if weights is not None:
        added *= weights.flatten()[real, None]
    total[:, : values.shape[1]].index_add_(0, indices.flatten()[real], added)


def pad_sequences(values: Tensor, is_real: Tensor, padding: int) -> Tensor:
    """Spread flat `values` over the true elements of `is_real` [batch, max_length], in order."""
    return values.new_full(is_real.shape, padding).masked_scatter_(is_real, values)


def length_mask(lengths: Tensor, max_length: int) -> Tensor:
    """Given `lengths` [batch], return a mask [batch, max_length] that is false for padding."""
    return torch.arange(max_length, device=lengths.device) < lengths[:, None]
