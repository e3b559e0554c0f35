"""Pools embedding rows into features, in plain PyTorch, for training and scoring alike.

Kernels only ever sum. A mean divides afterwards, by the bag's whole length, because a row shard
sees only a part of each bag.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.ops.jagged import Bags


def sum_bags(rows: Tensor, bags: Bags, weights: Tensor | None = None) -> Tensor:
    """Sum `rows` [rows, width] over each bag, into [bags, width]. `weights` is [ids]."""
    return F.embedding_bag(
        bags.ids,
        rows,
        bags.offsets,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )


def sum_features(rows: Tensor, bags: Bags, features: int) -> Tensor:
    """Sum the bags of several features of one table, into [batch, features * width]."""
    return sum_bags(rows, bags).unflatten(0, (features, -1)).transpose(0, 1).flatten(1)


class MeanPooling:
    """Turns some features' sums into means, in a matrix [batch, the total of `widths`]."""

    def __init__(
        self, is_mean: Sequence[bool], widths: Sequence[int], device: torch.device
    ) -> None:
        """Both lists have an item for each feature."""
        self._is_mean = torch.tensor(is_mean, device=device)[:, None] if any(is_mean) else None
        self._feature_of_column = torch.repeat_interleave(torch.tensor(widths)).to(device)

    def divisor(self, lengths: Tensor) -> Tensor | None:
        """Given `lengths` [features, batch], return the divisors [batch, features].

        A sum's divisor is 1, and so is an empty bag's. If no feature needs one, return None.
        """
        if self._is_mean is None:
            return None
        return (lengths * self._is_mean).clamp(min=1).float().T.contiguous()

    def divide(self, values: Tensor, divisor: Tensor | None) -> Tensor:
        """Divide the sums or, in the backward pass, their gradient."""
        # Expanded to [batch, width] only here, as the divisor stays in memory for several steps.
        if divisor is None:
            return values
        return values / divisor.index_select(1, self._feature_of_column)
