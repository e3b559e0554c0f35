"""Spreads rows over the places that use them, and adds the places' gradients back into the rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING = -1  # the row of a place that has none


def take_rows(rows: Tensor, at: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return rows[at] * weights, with zeros for padding."""
    if not rows.is_cpu:
        from trainer.ops.triton import gather as kernels  # Triton is slow to import

        return kernels.take_rows(rows, at, weights, dtype)
    taken = F.embedding(at + 1, F.pad(rows, (0, 0, 1, 0)))
    return (taken if weights is None else taken * weights[..., None]).to(dtype)


def add_rows(
    total: Tensor, at: Tensor, weights: Tensor | None, values: Tensor, sources: Tensor | None
) -> None:
    """total[at] += values[sources] * weights, but for padding. `total` may be the wider."""
    if not total.is_cpu:
        from trainer.ops.triton import gather as kernels

        return kernels.add_rows(total, at, weights, values, sources)
    (real,) = (at.flatten() != PADDING).nonzero(as_tuple=True)
    added = values.index_select(0, real if sources is None else sources[real]).float()
    if weights is not None:
        added *= weights.flatten()[real, None]
    total[:, : values.shape[1]].index_add_(0, at.flatten()[real], added)


def is_real(lengths: Tensor, max_length: int) -> Tensor:
    """Return [batch, max_length], false for padding."""
    return torch.arange(max_length, device=lengths.device) < lengths[:, None]
