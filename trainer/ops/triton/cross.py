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
    row, column = _tile(WIDTH, ROWS, COLUMNS)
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
def last_backward(
    gate_grad: tl.tensor_descriptor,
    first: tl.tensor_descriptor,
    given: tl.tensor_descriptor,
    bias_grad: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """gate_grad = given * first, where `given` is the gradient of the last layer's output."""
    row, column = _tile(WIDTH, ROWS, COLUMNS)
    total = given.load([row, column]).to(tl.float32) * first.load([row, column])
    _store_gate_grad(gate_grad, bias_grad, total, row, column, WIDTH)


@triton.jit
def backward(
    gate_grad: tl.tensor_descriptor,
    first_grad: tl.tensor_descriptor,
    first: tl.tensor_descriptor,
    gate: tl.tensor_descriptor,
    given: tl.tensor_descriptor,
    last_gate: tl.tensor_descriptor,
    narrow_grad: tl.tensor_descriptor,
    down: tl.tensor_descriptor,
    bias_grad: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """gate_grad += g * first;  first_grad += g * (1 + gate), where g = narrow_grad @ down.

    Those two factors are of the layer above. If that is the last, it has left no sums to add to:
    working them out from its `given` and `last_gate` moves fewer bytes. Otherwise these are None.
    """
    row, column = _tile(WIDTH, ROWS, COLUMNS)
    g = tl.zeros((ROWS, COLUMNS), tl.float32)
    for inner in range(0, RANK, DEPTH):
        g = tl.dot(narrow_grad.load([row, inner]), down.load([inner, column]), g)
    if given is None:
        total = g + g * gate.load([row, column]) + first_grad.load([row, column])
        first_grad.store([row, column], total.to(first_grad.dtype))
        total = g * first.load([row, column]) + gate_grad.load([row, column])
    else:
        total = g * gate.load([row, column])
        last_g = given.load([row, column])
        g += last_g
        total += g + last_g.to(tl.float32) * last_gate.load([row, column])
        first_grad.store([row, column], total.to(first_grad.dtype))
        total = g * first.load([row, column])
    _store_gate_grad(gate_grad, bias_grad, total, row, column, WIDTH)


@triton.jit
def _tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the first row and column of this program's tile."""
    across = tl.cdiv(WIDTH, COLUMNS)
    return tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS


@triton.jit
def _store_gate_grad(
    gate_grad: tl.tensor_descriptor,
    bias_grad: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """`bias_grad` [ceil(batch / ROWS), WIDTH] gets the sum of the tile's rows."""
    gate_grad.store([row, column], tile.to(gate_grad.dtype))
    columns = column + tl.arange(0, tile.shape[1])
    tl.store(bias_grad + row // tile.shape[0] * WIDTH + columns, tl.sum(tile, 0), columns < WIDTH)
