"""Operations on jagged ids, laid out as in TorchRec's `KeyedJaggedTensor`.

`lengths` is [keys, batch], and the flat `ids` are ordered by key and then by sample. Only the
device knows how many ids there are. The host gives each result a capacity, and what lies beyond the
last id is padding. So no operation waits for the device, and all can be captured in a graph.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.runtime.pointers import kernel

NO_ID = -1  # pads a list of ids that has no lengths


class SparseFeatures(NamedTuple):
    """Some features' ids for one batch: a `KeyedJaggedTensor` without the keys."""

    lengths: Tensor  # [features, batch]
    ids: Tensor  # [ids], int64
    weights: Tensor | None  # [ids of the weighted features]


class Bags(NamedTuple):
    """The input of a table-batched lookup: flat ids, and the offset at which each bag starts.

    The ids from `offsets[-1]` on are padding, and may have any value.
    """

    ids: Tensor
    offsets: Tensor  # [features * batch + 1]
    # [ids]: where a GPU's update finds each id in turn, in place of sorting them. Equal ids must be
    # adjacent in this order, and the padding last.
    order: Tensor | None = None


class Spans(NamedTuple):
    """Stretches of a flat tensor, such as each feature's ids. Both are int64 [spans]."""

    starts: Tensor
    sizes: Tensor

    @classmethod
    def end_to_end(cls, sizes: Tensor) -> "Spans":
        return cls(sizes.cumsum(0) - sizes, sizes)

    def chosen(self, indices: Tensor) -> "Spans":
        return Spans(self.starts.index_select(0, indices), self.sizes.index_select(0, indices))


def copy_spans(
    values: Tensor,
    spans: Spans,
    capacity: int,
    targets: Tensor | None = None,
    fill: float = 0,
    added: Tensor | None = None,
) -> Tensor:
    """Return a tensor [capacity] with each span of `values` at its target, and `fill` elsewhere.

    `targets` [spans] must rise, and by default put the spans end to end. `added` [spans] is added
    to each span's values.
    """
    if targets is None:
        targets = Spans.end_to_end(spans.sizes).starts
    if not values.is_cpu:
        from trainer.ops.triton import jagged as kernels  # Triton is slow to import

        return kernels.copy_spans(values, spans, capacity, targets, fill, added)
    copied = values.new_full((capacity,), fill)
    shifts = torch.zeros_like(targets) if added is None else added
    arrays = (x.contiguous().numpy() for x in (values, *spans, targets, shifts))
    _copy_spans(copied.numpy(), *arrays)
    return copied


@kernel
def _copy_spans(
    copied: np.ndarray, values: np.ndarray, starts: Any, sizes: Any, targets: Any, added: Any
) -> None:
    for n in range(len(starts)):
        source = values[starts[n] : starts[n] + sizes[n]]
        target = copied[targets[n] : targets[n] + sizes[n]]
        assert len(source) == len(target) == sizes[n]
        for index in range(len(source)):
            target[index] = source[index] + added[n]


def offsets_of(lengths: Tensor) -> Tensor:
    """Return the int64 offsets [lengths.numel() + 1] of the bags, starting with 0."""
    from trainer.ops.fbgemm import ops  # FBGEMM is slow to import

    return ops.asynchronous_complete_cumsum(lengths.long().reshape(-1))


def one_bag_per_id(ids: Tensor) -> Bags:
    """Put each of `ids` [n] in a bag of its own. That of a `NO_ID` is empty."""
    is_real = ids != NO_ID
    offsets = offsets_of(is_real)
    # Every `NO_ID` goes to one spare place at the end.
    places = torch.where(is_real, offsets[:-1], len(ids))
    return Bags(ids.new_zeros(len(ids) + 1).scatter_(0, places, ids)[:-1], offsets)


def joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Like `torch.cat`, but a single part is returned without a copy."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def index_type(largest: int) -> torch.dtype:
    """Return int32 if it holds `largest`. It takes half the memory, and half a sort's passes."""
    return torch.int32 if largest < 2**31 else torch.int64
