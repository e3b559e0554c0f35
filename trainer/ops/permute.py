"""Fast copies and column permutations of [batch, width] matrices, such as pooled embeddings.

torch computes an address for each element of a gather or a strided copy, which on a GPU takes twice
as long as moving the element. So where the layout allows, four adjacent columns are viewed as one
element of a wider dtype, and moved together.
"""

import torch
from torch import Tensor

_PACKED_DTYPE = {2: torch.int64, 4: torch.complex128}  # by element size: a dtype four times as wide


def copied(matrix: Tensor) -> Tensor:
    """Return a contiguous copy."""
    return _packed_view(matrix).clone(memory_format=torch.contiguous_format).view(matrix.dtype)


class ColumnPermutation:
    """`matrix.index_select(1, chosen)` for a fixed list of columns."""

    def __init__(self, chosen: Tensor) -> None:
        self._chosen = chosen
        groups = chosen[::4] // 4
        if_packed = (4 * groups[:, None] + torch.arange(4, device=chosen.device)).flatten()
        self._chosen_packed = groups if torch.equal(if_packed, chosen) else None

    def __call__(self, matrix: Tensor) -> Tensor:
        if self._chosen_packed is not None:
            packed = _packed_view(matrix)
            if packed is not matrix:
                return packed.index_select(1, self._chosen_packed).view(matrix.dtype)
        return matrix.index_select(1, self._chosen)


def _packed_view(matrix: Tensor) -> Tensor:
    """View [batch, width] as [batch, width / 4], or return it as it is if its layout forbids."""
    _, width = matrix.shape
    stride, step = matrix.stride()
    if not width or step != 1 or width % 4 or stride % 4 or matrix.storage_offset() % 4:
        return matrix
    return matrix.view(_PACKED_DTYPE[matrix.element_size()])
