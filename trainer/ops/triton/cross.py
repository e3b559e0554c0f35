"""Triton kernels for `ops/cross.py`: matrix products with DCN-v2's elementwise work fused in.

Matrices are passed as TMA descriptors, which read zeros past the edge and write nothing there. Each
program computes one [ROWS, COLUMNS] tile.
"""

import triton
import triton.language as tl


@triton.jit
def forward(
    crossed: tl.tensor_descriptor,
    gate: tl.tensor_descriptor,
    first: tl.tensor_descriptor,
    last_gate: tl.tensor_descriptor,
    narrow: tl.tensor_descriptor,
    up: tl.tensor_descriptor,
    bias: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """gate = last_gate + narrow @ up.T + bias;  crossed = first * (1 + gate)

    `narrow` is [batch, RANK], `up` is [WIDTH, RANK], and the other matrices are [batch, WIDTH].
    `last_gate` is None in the first layer.
    """
    across = tl.cdiv(WIDTH, COLUMNS)
    row = tl.program_id(0) // across * ROWS
    column = tl.program_id(0) % across * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for inner in range(0, RANK, DEPTH):
        total = tl.dot(narrow.load([row, inner]), up.load([column, inner]).T, total)
    if last_gate is not None:
        total += last_gate.load([row, column])
    x = first.load([row, column])
    columns = column + tl.arange(0, COLUMNS)
    total += tl.load(bias + columns, columns < WIDTH, 0.0)[None, :]
    gate.store([row, column], total.to(x.dtype))
    crossed.store([row, column], (x + x * total).to(x.dtype))


@triton.jit
def backward(
    gate_grad: tl.tensor_descriptor,
    first_grad: tl.tensor_descriptor,
    first: tl.tensor_descriptor,
    gate: tl.tensor_descriptor,
    given: tl.tensor_descriptor,
    down: tl.tensor_descriptor,
    bias_grad: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """gate_grad += g * first;  first_grad += g * (1 + gate), where g is the gradient of `crossed`.

    For the last layer, `down` is None, g is `given` [batch, WIDTH], and both sums start from zero.
    For the others, g is `given` [batch, RANK] @ `down` [RANK, WIDTH], both of the layer above.
    `bias_grad` [ceil(batch / ROWS), WIDTH] gets the sum of each tile's rows of `gate_grad`.
    """
    across = tl.cdiv(WIDTH, COLUMNS)
    row = tl.program_id(0) // across * ROWS
    column = tl.program_id(0) % across * COLUMNS
    if down is None:
        g = given.load([row, column]).to(tl.float32)
    else:
        g = tl.zeros((ROWS, COLUMNS), tl.float32)
        for inner in range(0, RANK, DEPTH):
            g = tl.dot(given.load([row, inner]), down.load([inner, column]), g)
    total = g + g * gate.load([row, column])
    if down is not None:
        total += first_grad.load([row, column])
    first_grad.store([row, column], total.to(first_grad.dtype))
    total = g * first.load([row, column])
    if down is not None:
        total += gate_grad.load([row, column])
    gate_grad.store([row, column], total.to(gate_grad.dtype))
    columns = column + tl.arange(0, COLUMNS)
    tl.store(bias_grad + row // ROWS * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
