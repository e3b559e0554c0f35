"""`Batch`, the tensors that a step takes."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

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

    def copied_to(self, device: torch.device) -> Self:
        """Return the batch on a device, in one copy that the host does not wait for."""
        return self._viewing(self.buffer.to(device, non_blocking=True, copy=True))

    def texts_of(self, indices: np.ndarray) -> pa.LargeStringArray:
        """Return the text of each of these `ids` of keyed tables, or "" for an integer."""
        assert self.id_texts
        bags = self.lengths.numpy().cumsum().searchsorted(indices, "right")
        return self.id_texts.find(bags % self.lengths.shape[1], self.ids.numpy()[indices])

    def cloned(self) -> Self:
        """Return a copy on the host, which is pinned if this batch is."""
        buffer = torch.empty_like(self.buffer, pin_memory=self.buffer.is_pinned())
        buffer.numpy()[:] = self.buffer.numpy()
        return self._viewing(buffer)

    def _viewing(self, buffer: Tensor) -> Self:
        typed: dict[torch.dtype, Tensor] = {}
        views: dict[str, Any] = {}
        start = 0
        for name, tensor in zip(self._fields[: self._fields.index("counts")], self, strict=False):
            if isinstance(tensor, Tensor):
                if tensor.dtype not in typed:
                    typed[tensor.dtype] = buffer.view(tensor.dtype)
                strides = (*tensor.shape[1:], 1)
                first = start // tensor.itemsize
                views[name] = typed[tensor.dtype].as_strided(tensor.shape, strides, first)
                start += aligned(tensor.nbytes)
        return self._replace(buffer=buffer, **views)
