"""`Batch`, the tensors that a step takes."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.pipeline.work import Tensorless

if TYPE_CHECKING:
    from trainer.data.records.id_texts import IdTexts

ALIGNMENT = 64  # bytes, of each tensor within a batch's buffer


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Batch(NamedTuple):
    """One worker's samples for one step: the real ones first, then empty ones as padding.

    `batch` is the same on every worker and step. `lengths` and `ids` are laid out as in TorchRec's
    KeyedJaggedTensor, but the ids are already table rows or, for a keyed table, keys.
    """

    # These lie in `buffer`, one after another.
    dense: Tensor  # [batch, dense width]
    labels: Tensor  # [batch, labels]
    sample_weights: Tensor  # [batch]; 1 unless the data says otherwise, and 0 for padding
    lengths: Tensor  # [features, batch], the size of each bag
    ids: Tensor  # [ids], by feature and then by sample; int32 if all tables allow
    id_weights: Tensor | None  # [ids of the weighted features]
    # These stay on the host.
    counts: Tensor  # [features], the sum of each feature's lengths
    real: Tensor  # [], the number of samples that are not padding
    groups: Tensor | None  # [real], each sample's group for GAUC

    buffer: Tensor  # [bytes]
    id_texts: "IdTexts | None" = None  # unless all ids of keyed tables are integers

    def copied_to(self, device: torch.device, layout: "BufferLayout") -> Tensor:
        """Return the buffer on a device, in a layout that may have room to spare.

        That takes one copy, or two if there are weights. The host does not wait for them.
        """
        there = torch.empty(layout.bytes, dtype=torch.uint8, device=device)
        ids_end = layout.starts[_IDS] + self.ids.nbytes
        there[:ids_end].copy_(self.buffer[:ids_end], non_blocking=True)
        if self.id_weights is not None:
            source = self.buffer[aligned(ids_end) :][: self.id_weights.nbytes]
            there[layout.starts[_IDS + 1] :][: len(source)].copy_(source, non_blocking=True)
        return there

    def texts_of(self, indices: np.ndarray) -> pa.LargeStringArray:
        """Return the text of each of these `ids` of keyed tables, or "" for an integer."""
        assert self.id_texts
        bags = self.lengths.numpy().cumsum().searchsorted(indices, "right")
        return self.id_texts.find(bags % self.lengths.shape[1], self.ids.numpy()[indices])

    def cloned(self) -> Self:
        """Return a copy on the host, which is pinned if this batch is."""
        buffer = torch.empty_like(self.buffer, pin_memory=self.buffer.is_pinned())
        buffer.numpy()[:] = self.buffer.numpy()
        weights = 0 if self.id_weights is None else len(self.id_weights)
        views = self.layout(len(self.ids), weights).views(buffer)
        return self._replace(buffer=buffer, **dict(zip(self._fields, views, strict=False)))

    def layout(self, ids: int, weights: int) -> "BufferLayout":
        """Return that of a buffer for such batches, with room for so many ids and weights."""
        tensors = self.dense, self.labels, self.sample_weights, self.lengths
        parts = [*((x.dtype, x.shape) for x in tensors), (self.ids.dtype, torch.Size([ids]))]
        if self.id_weights is not None:
            parts.append((self.id_weights.dtype, torch.Size([weights])))
        return BufferLayout(parts)


_IDS = Batch._fields.index("ids")


class BufferLayout(Tensorless):
    """Where the tensors of a `Batch` lie in a buffer of so many `bytes`."""

    def __init__(self, parts: list[tuple[torch.dtype, torch.Size]]) -> None:
        self._parts = parts
        sizes = (aligned(dtype.itemsize * shape.numel()) for dtype, shape in parts)
        *self.starts, self.bytes = accumulate(sizes, initial=0)

    def views(self, buffer: Tensor) -> list[Any]:
        """Return them in the order of the batch's fields, up to `id_weights` if there are any."""
        return [
            buffer[start : start + dtype.itemsize * shape.numel()].view(dtype).view(shape)
            for (dtype, shape), start in zip(self._parts, self.starts, strict=True)
        ]
