"""`Batch`, the tensors that a step takes."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

ALIGNMENT = 64  # bytes, of each tensor within a batch's buffer


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Batch(NamedTuple):
    """One worker's samples for one step: the real ones first, then empty ones as padding.

    `batch` is the same on every worker and step. `lengths` and `ids` are laid out as in TorchRec's
    KeyedJaggedTensor, but the ids are already table rows.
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

    def copied_to(self, device: torch.device) -> Self:
        """Return the batch on a device, in one copy that the host does not wait for."""
        buffer = self.buffer.to(device, non_blocking=True, copy=True)
        typed: dict[torch.dtype, Tensor] = {}
        views = {}
        start = 0
        for name, tensor in zip(self._fields[: self._fields.index("counts")], self, strict=False):
            if tensor is not None:
                if tensor.dtype not in typed:
                    typed[tensor.dtype] = buffer.view(tensor.dtype)
                strides = (*tensor.shape[1:], 1)
                first = start // tensor.itemsize
                views[name] = typed[tensor.dtype].as_strided(tensor.shape, strides, first)
                start += aligned(tensor.nbytes)
        return self._replace(buffer=buffer, **views)
