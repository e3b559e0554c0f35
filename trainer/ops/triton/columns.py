"""The kernel of `ColumnMap` in `ops/columns.py`. A program moves some rows of one piece."""

import triton
import triton.language as tl
from torch import Tensor

from trainer.ops.columns import ColumnMap

VALUES_PER_PROGRAM = 4096


def move(
    column_map: ColumnMap, matrix: Tensor, flat: Tensor, divisor: Tensor | None, spreads: bool
) -> None:
    columns = triton.next_power_of_2(max(column_map.widest, 4))
    rows = VALUES_PER_PROGRAM // columns
    pieces = len(column_map.pieces)
    _move[pieces * triton.cdiv(len(matrix), rows),](
        matrix, flat, divisor, column_map.pieces, column_map.places, pieces, len(matrix),
        STRIDE=matrix.stride(0),
        FEATURES=0 if divisor is None else divisor.shape[1],
        ALIGNMENT=column_map.alignment,
        ROWS=rows,
        COLUMNS=columns,
        SPREADS=spreads,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "batch"])
def _move(
    matrix: tl.tensor,
    flat: tl.tensor,
    divisor: tl.tensor,
    pieces: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    batch: tl.tensor,
    STRIDE: tl.constexpr,
    FEATURES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPREADS: tl.constexpr,
) -> None:
    piece = pieces + 5 * (tl.program_id(0) % count)
    row = (tl.program_id(0) // count).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    width = _aligned(piece + 1, ALIGNMENT)
    real = (row < batch) & (column < width)
    in_matrix = matrix + row * STRIDE + _aligned(piece, ALIGNMENT) + column
    values = tl.zeros((ROWS, COLUMNS), tl.float32)
    if SPREADS:
        values += tl.load(in_matrix, real, 0.0)
        if divisor is not None:
            values /= tl.load(divisor + row * FEATURES + tl.load(piece + 2), row < batch, 1.0)
        if ALIGNMENT < 4:
            real = (row < batch) & (column < (width + 3) // 4 * 4)
    place = tl.load(piece + 3)
    end = tl.load(piece + 4)
    while place < end:
        offset = _aligned(places + 2 * place, ALIGNMENT)
        in_flat = flat + offset + row * _aligned(places + 2 * place + 1, ALIGNMENT) + column
        if SPREADS:
            tl.store(in_flat, values, real)
        else:
            values += tl.load(in_flat, real, 0.0)
        place += 1
    if not SPREADS:
        if divisor is not None:
            values /= tl.load(divisor + row * FEATURES + tl.load(piece + 2), row < batch, 1.0)
        tl.store(in_matrix, values, real)


@triton.jit
def _aligned(pointer: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Load a multiple of `ALIGNMENT`. Knowing that, the compiler moves several values at once."""
    return tl.load(pointer) // ALIGNMENT * ALIGNMENT
