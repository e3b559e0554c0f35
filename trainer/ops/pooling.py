"""Pools embedding rows into features, and sums their gradients, for training and scoring alike.

Kernels only ever sum. A mean divides afterwards, by the bag's whole length, because a row shard
sees only a part of each bag.

Bags are ordered by feature and then by sample. Their ids may go on past the last offset. That rest
is padding, which may hold any values and is never read as a row. On a GPU, the functions that take
padded bags run Triton kernels, and never wait for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.ops.jagged import Bags, index_type

NO_KEY = -1  # marks padding among sorted keys


class SortedIds(NamedTuple):
    """A batch's ids, in an order in which equal keys are adjacent. Keys may have gaps.

    Padding has the key `NO_KEY` and any bag, and may be at either end. At the far end, its length
    does not change how the sums are rounded.
    """

    keys: Tensor  # [ids], int32 or int64: each id's row
    bags: Tensor  # [ids], int32 or int64: its row of the gradient, as [batch * features, width]


def without_padding(bags: Bags) -> Bags:
    """Cut the ids off at the last offset. On a GPU, this would wait for the device."""
    return Bags(bags.ids[: int(bags.offsets[-1])], bags.offsets)


def sum_bags(rows: Tensor, bags: Bags, weights: Tensor | None = None) -> Tensor:
    """Sum `rows` [rows, width] over unpadded bags, into [bags, width]. `weights` is [ids]."""
    return F.embedding_bag(
        bags.ids,
        rows,
        bags.offsets,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )


def sum_features(
    rows: Tensor,
    bags: Bags,
    features: int,
    weights: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Sum the bags of several features of one table in fp32, into [batch, features * width].

    `rows` is contiguous [rows, width], in fp32, fp16 or bf16. `weights` is fp32 [ids].
    """
    if not rows.is_cpu:
        from trainer.ops.triton import embedding_bag  # Triton is slow to import

        return embedding_bag.sum_features(rows, bags, features, weights, dtype)
    bags = without_padding(bags)
    sums = sum_bags(rows.float(), bags, None if weights is None else weights[: len(bags.ids)])
    return sums.unflatten(0, (features, -1)).transpose(0, 1).flatten(1).to(dtype).contiguous()


def bag_rows(bags: Bags, features: int) -> Tensor:
    """Return each id's row of the gradient [batch * features, width], as int32. Padding has 0."""
    if not bags.ids.is_cpu:
        from trainer.ops.triton import embedding_bag

        return embedding_bag.bag_rows(bags, features)
    lengths = bags.offsets.diff()
    of_bag = torch.arange(len(lengths), dtype=torch.int32).view(-1, features).T.flatten()
    real = of_bag.repeat_interleave(lengths)
    return F.pad(real, (0, len(bags.ids) - len(real)))


def sort_bags(bags: Bags, features: int, rows: int) -> SortedIds:
    """Sort the ids of a table of `rows`, for `sum_gradients`.

    On a CPU the keys rise, and the padding is cut off. On a GPU they fall, and it comes last.
    """
    if not bags.ids.is_cpu:
        from trainer.ops.triton import embedding_bag

        return embedding_bag.sort_bags(bags, features, rows)
    bags = without_padding(bags)
    keys, order = bags.ids.to(index_type(rows - 1)).sort(stable=True)
    return SortedIds(keys, bag_rows(bags, features)[order])


def sum_gradients(total: Tensor, sorted_ids: SortedIds, gradient: Tensor) -> None:
    """Set `total[key]` to the fp32 sum of the key's gradients. Other rows stay as they are.

    `total` is contiguous [rows, width], and `gradient` is [batch, features * width]. Each may be
    fp32 or bf16.
    """
    if not total.is_cpu:
        from trainer.ops.triton.row_update import update_rows

        return update_rows([total], sorted_ids, gradient, None)
    is_real = sorted_ids.keys != NO_KEY
    keys, counts = sorted_ids.keys[is_real].unique_consecutive(return_counts=True)
    by_key = Bags(sorted_ids.bags[is_real].long(), F.pad(counts.cumsum(0), (1, 0)))
    sums = sum_bags(gradient.reshape(-1, total.shape[1]).float(), by_key)
    total.index_copy_(0, keys.long(), sums.to(total.dtype))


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
