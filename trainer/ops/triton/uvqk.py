"""The Triton kernel of `ops/uvqk.py`: a matrix product with silu, or its gradient, fused in."""

import triton
import triton.language as tl

from trainer.ops.triton.hstu import tanh_of


@triton.jit
def project(
    u: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    linear_grad: tl.tensor_descriptor,
    bias_grad: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Compute a tile of linear = x @ weight.T + bias, which is [tokens, 4 * WIDTH].

    If `linear_grad` is None, write its silu to u, v, q and k, each [tokens, WIDTH]. Otherwise those
    are gradients, and `bias_grad` [tiles of rows, 4 * WIDTH] gets each tile's sum of `linear_grad`.
    """
    ROWS: tl.constexpr = u.block_shape[0]
    COLUMNS: tl.constexpr = u.block_shape[1]
    across = 4 * WIDTH // COLUMNS
    row = tl.program_id(0) // across * ROWS
    column = tl.program_id(0) % across * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for inner in range(0, WIDTH, x.block_shape[1]):
        total = tl.dot(x.load([row, inner]), weight.load([column, inner]).T, total)
    columns = column + tl.arange(0, COLUMNS)
    half = (total + tl.load(bias + columns)) / 2
    tanh = tanh_of(half, x.dtype == tl.float32)
    silu = half + half * tanh
    part = column // WIDTH
    corner = [row, column % WIDTH]
    if linear_grad is None:
        result = silu.to(x.dtype)
        if part == 0:
            u.store(corner, result)
        elif part == 1:
            v.store(corner, result)
        elif part == 2:
            q.store(corner, result)
        else:
            k.store(corner, result)
    else:
        slope = (1 + tanh + silu * (1 - tanh)) / 2
        if part == 0:
            given = u.load(corner)
        elif part == 1:
            given = v.load(corner)
        elif part == 2:
            given = q.load(corner)
        else:
            given = k.load(corner)
        gradient = slope * given
        linear_grad.store([row, column], gradient.to(x.dtype))
        tl.store(bias_grad + row // ROWS * 4 * WIDTH + columns, tl.sum(gradient, 0))
