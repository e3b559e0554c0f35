"""Reordering jagged ids: `lengths` [keys, batch], and `ids` listed by key and then by sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.ops.fbgemm import ops

# The host cuts and joins the ids of so many keys faster than it launches FBGEMM's permutation.
MAX_JOINED_KEYS = 64


class Selection:
    """Picks keys, in a fixed order and with repeats, without waiting for the device."""

    def __init__(self, keys: Sequence[int], device: torch.device) -> None:
        self._keys = torch.tensor(keys, dtype=torch.int32, device=device)
        self._chosen = [*keys]
        self._is_prefix = list(keys) == list(range(len(keys)))

    def __call__(self, lengths: Tensor, ids: Tensor, counts: np.ndarray) -> tuple[Tensor, Tensor]:
        """`counts` has the number of each key's ids."""
        if self._is_prefix or max(len(counts), len(self._chosen)) > MAX_JOINED_KEYS:
            return self.by_total(lengths, ids, int(counts[self._chosen].sum()))
        parts = ids.split_with_sizes(counts.tolist())
        return lengths.index_select(0, self._keys), torch.cat([parts[n] for n in self._chosen])

    def by_total(self, lengths: Tensor, ids: Tensor, total: int) -> tuple[Tensor, Tensor]:
        """The same, where the host knows only how many ids are picked in all."""
        if self._is_prefix:
            count = len(self._chosen)
            return (lengths, ids) if count == lengths.shape[0] else (lengths[:count], ids[:total])
        lengths, ids, _ = ops.permute_2D_sparse_data(self._keys, lengths, ids, None, total)
        return lengths, ids


def offsets_of(lengths: Tensor) -> Tensor:
    return ops.asynchronous_complete_cumsum(lengths.reshape(-1).long())


def joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Like `cat`, but a lone part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def index_type(largest: int) -> torch.dtype:
    """Narrow numbers take half the memory, and half the passes of a sort."""
    return torch.int32 if largest < 2**31 else torch.int64


class Bags(NamedTuple):
    """Jagged ids as a kernel takes them."""

    ids: Tensor
    offsets: Tensor  # [features * batch + 1]


def singly(ids: Tensor) -> Bags:
    """Return a bag for each id. The kernels need a bag, so no ids make one empty one."""
    return Bags(
        ids, torch.arange(len(ids) + 1, device=ids.device) if len(ids) else ids.new_zeros(2)
    )
