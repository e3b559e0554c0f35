"""Moving a matrix's columns four at a time.

torch works out an address for each element that it gathers or copies with a stride, which on a GPU
takes twice as long as moving it.
"""

import torch
from torch import Tensor

_FOUR_OF = {2: torch.int64, 4: torch.complex128}  # by bytes


def copied(matrix: Tensor) -> Tensor:
    """Return a contiguous copy."""
    return _in_fours(matrix).clone(memory_format=torch.contiguous_format).view(matrix.dtype)


class Columns:
    """Picks a matrix's columns, in a fixed order."""

    def __init__(self, chosen: Tensor) -> None:
        self._chosen = chosen
        firsts = chosen[::4] // 4
        whole = (4 * firsts[:, None] + torch.arange(4, device=chosen.device)).flatten()
        self._fours = firsts if torch.equal(whole, chosen) else None

    def __call__(self, matrix: Tensor) -> Tensor:
        if self._fours is None or (fours := _in_fours(matrix)) is matrix:
            return matrix.index_select(1, self._chosen)
        return fours.index_select(1, self._fours).view(matrix.dtype)


def _in_fours(matrix: Tensor) -> Tensor:
    """Return the matrix itself where its layout rules that out."""
    (_, width), (stride, step) = matrix.shape, matrix.stride()
    if not width or step != 1 or width % 4 or stride % 4 or matrix.storage_offset() % 4:
        return matrix
    return matrix.view(_FOUR_OF[matrix.element_size()])
