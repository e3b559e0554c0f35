"""Operations on jagged ids, laid out as in TorchRec's `KeyedJaggedTensor`.

`lengths` is [keys, batch], and the flat `ids` are ordered by key and then by sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.ops.fbgemm import ops

# Up to this many keys, `split` and `cat` take less host time than launching FBGEMM's permutation.
MAX_JOINED_KEYS = 64


class SparseFeatures(NamedTuple):
    """Some features' ids for one batch: a `KeyedJaggedTensor` without the keys."""

    lengths: Tensor  # [features, batch]
    ids: Tensor  # [ids], int64
    weights: Tensor | None  # [ids of the weighted features]


class KeyPermutation:
    """`KeyedJaggedTensor.permute` for a fixed list of keys, without a device synchronisation.

    The list may repeat keys and leave some out.
    """

    def __init__(self, keys: Sequence[int], device: torch.device) -> None:
        self._keys = torch.tensor(keys, dtype=torch.int32, device=device)
        self._chosen = [*keys]
        self._is_prefix = list(keys) == list(range(len(keys)))

    def __call__(self, lengths: Tensor, ids: Tensor, counts: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the chosen keys' lengths [chosen, batch] and ids.

        `counts` [keys] is the number of ids of each key.
        """
        if self._is_prefix or max(len(counts), len(self._chosen)) > MAX_JOINED_KEYS:
            return self.by_total(lengths, ids, int(counts[self._chosen].sum()))
        parts = ids.split_with_sizes(counts.tolist())
        return lengths.index_select(0, self._keys), torch.cat([parts[n] for n in self._chosen])

    def by_total(self, lengths: Tensor, ids: Tensor, total: int) -> tuple[Tensor, Tensor]:
        """Like calling the selection, when the host knows only the `total` of the chosen ids."""
        if self._is_prefix:
            count = len(self._chosen)
            return (lengths, ids) if count == lengths.shape[0] else (lengths[:count], ids[:total])
        lengths, ids, _ = ops.permute_2D_sparse_data(self._keys, lengths, ids, None, total)
        return lengths, ids


def offsets_of(lengths: Tensor) -> Tensor:
    """Return the int64 offsets [lengths.numel() + 1] of the bags, starting with 0."""
    return ops.asynchronous_complete_cumsum(lengths.reshape(-1).long())


def joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Like `torch.cat`, but a single part is returned without a copy."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def index_type(largest: int) -> torch.dtype:
    """Return int32 if it holds `largest`. It takes half the memory, and half a sort's passes."""
    return torch.int32 if largest < 2**31 else torch.int64


class Bags(NamedTuple):
    """The input of a table-batched lookup: flat ids, and the offset at which each bag starts."""

    ids: Tensor
    offsets: Tensor  # [features * batch + 1]


def one_bag_per_id(ids: Tensor) -> Bags:
    """Put each id in a bag of its own. Kernels need a bag, so no ids give one empty bag."""
    return Bags(
        ids, torch.arange(len(ids) + 1, device=ids.device) if len(ids) else ids.new_zeros(2)
    )
