"""Adds blocks of looked-up columns up into one matrix, and spreads its gradient back over them.

Each way is one pass, which reads and writes every value once. The blocks [batch, some width] lie
one after another in a flat tensor. Their widths are padded to multiples of 4, and the matrix's not.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.runtime.pointers import kernel

MAX_COLUMNS = 128  # of one piece, so that a GPU's program has a tile of bounded size
MAX_ALIGNMENT = 8  # values; no load is wider than 16 bytes


class Columns(NamedTuple):
    """Some columns of the matrix, and all the places in the blocks that add up to them."""

    start: int
    width: int
    feature: int  # whose divisor applies
    places: list[tuple[int, int]]  # each one's first value in the flat tensor, and its row stride


class ColumnMap:
    """Where some of a matrix's columns lie in one flat tensor of blocks."""

    def __init__(self, columns: Sequence[Columns], device: torch.device) -> None:
        pieces = []
        places: list[tuple[int, int]] = []
        for start, width, feature, its_places in columns:
            for skipped in range(0, width, MAX_COLUMNS):
                first = len(places)
                places += [(offset + skipped, stride) for offset, stride in its_places]
                piece = start + skipped, min(width - skipped, MAX_COLUMNS)
                pieces.append((*piece, feature, first, len(places)))
        self.pieces = torch.tensor(pieces, device=device)
        self.places = torch.tensor(places, device=device)
        self.widest = max(piece[1] for piece in pieces)
        # Every offset, stride and width is a multiple of this.
        numbers = (n for pair in (*places, *(piece[:2] for piece in pieces)) for n in pair)
        self.alignment = math.gcd(MAX_ALIGNMENT, *numbers)

    def gather(self, matrix: Tensor, flat: Tensor, divisor: Tensor | None) -> None:
        """Fill these columns of `matrix` [batch, width]. `divisor` is [batch, features]."""
        self._move(matrix, flat, divisor, spreads=False)

    def spread(self, matrix: Tensor, flat: Tensor, divisor: Tensor | None) -> None:
        """The backward pass: fill `flat` from a gradient `matrix`, with zeros for its padding."""
        self._move(matrix if matrix.stride(1) == 1 else matrix.contiguous(), flat, divisor, True)

    def _move(self, matrix: Tensor, flat: Tensor, divisor: Tensor | None, spreads: bool) -> None:
        if not matrix.is_cpu:
            from trainer.ops.triton.columns import move  # Triton is slow to import

            return move(self, matrix, flat, divisor, spreads)
        divisors = np.ones((0, 0), np.float32) if divisor is None else divisor.numpy()
        arrays = (x.contiguous().numpy() for x in (matrix, flat, self.pieces, self.places))
        _move(*arrays, divisors, spreads)


@kernel
def _move(matrix: Any, flat: Any, pieces: Any, places: Any, divisors: Any, spreads: bool) -> None:
    for row in range(len(matrix)):
        for n in range(len(pieces)):
            width = pieces[n, 1]
            columns = matrix[row, pieces[n, 0] : pieces[n, 0] + width]
            divisor = divisors[row, pieces[n, 2]] if len(divisors) else np.float32(1)
            if not spreads:
                columns[:] = 0
            for place in range(pieces[n, 3], pieces[n, 4]):
                values = flat[places[place, 0] + row * places[place, 1] :]
                if spreads:
                    for column in range(width):
                        values[column] = columns[column] / divisor
                    values[width : (width + 3) // 4 * 4] = 0
                else:
                    for column in range(width):
                        columns[column] += values[column]
            if divisor != 1 and not spreads:
                for column in range(width):
                    columns[column] /= divisor
