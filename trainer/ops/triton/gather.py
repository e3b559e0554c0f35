"""`take_rows` and `add_rows` of `ops/gather.py` on a GPU, each in one pass that skips padding.

torch's gather spends a thread block on every row, and takes 1 ms for a batch of long histories. Its
`index_add_` would need their gradient in fp32, and all padding would contend for one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

FLOATS_PER_PROGRAM = 2048


def take_rows(rows: Tensor, indices: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    taken = rows.new_empty(*indices.shape, rows.shape[1], dtype=dtype)
    grid, *shapes = _shapes(indices, rows.shape[1])
    _take_rows[grid](rows, indices, weights, taken, indices.numel(), rows.stride(0), *shapes)
    return taken


def add_rows(
    total: Tensor, indices: Tensor, weights: Tensor | None, values: Tensor, sources: Tensor | None
) -> None:
    if indices.numel():
        assert values.stride(1) == 1 or values.shape[1] == 1
        strides = total.stride(0), values.stride(0)
        grid, *shapes = _shapes(indices, values.shape[1])
        _add_rows[grid](
            total, indices, weights, values, sources, indices.numel(), *strides, *shapes
        )


def _shapes(indices: Tensor, width: int) -> tuple[tuple[int], int, int, int]:
    """Return the grid, and then the kernels' WIDTH, COLUMNS and BLOCK."""
    columns = 1 << (width - 1).bit_length()
    block = min(max(FLOATS_PER_PROGRAM // columns, 1), 256)
    return (-(-indices.numel() // block),), width, columns, block


@triton.jit(do_not_specialize=["count"])
def _take_rows(
    rows: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    taken: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = tl.load(indices + position, position < count, -1)
    columns = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(rows + row * STRIDE + columns, (row >= 0) & (columns < WIDTH), 0)
    if weights is not None:
        values *= tl.load(weights + position, position < count, 0)
    tl.store(taken + position * WIDTH + columns, values, (position < count) & (columns < WIDTH))


@triton.jit(do_not_specialize=["count"])
def _add_rows(
    total: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    sources: tl.tensor,
    count: tl.tensor,
    TOTAL_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = tl.load(indices + position, position < count, -1)
    columns = tl.arange(0, COLUMNS)[None, :]
    source = position
    real = (row >= 0) & (columns < WIDTH)
    if sources is not None:
        source = tl.load(sources + position, position < count, 0)
    added = tl.load(values + source * STRIDE + columns, real, 0).to(tl.float32)
    if weights is not None:
        added *= tl.load(weights + position, position < count, 0)
    tl.atomic_add(total + row * TOTAL_STRIDE + columns, added, real, sem="relaxed")
