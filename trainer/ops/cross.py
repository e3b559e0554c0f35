"""DCN-v2's cross layers as one operator, for compiled training in bf16.

Left to the compiler, they take as long to pass over their wide matrices as to multiply. Since

    x[l] = x[0] * (1 + gate[l]),  where  gate[l] = gate[l-1] + U V x[l-1] + b,

each product into the full width can be used up while it is still in registers.
"""

from typing import Any

import torch
from torch import Tensor

# Two or three programs with such tiles share an SM, so some multiply while others load and store.
ROWS = 128
COLUMNS = 64
DEPTH = 64
WARPS = 4
ALIGNMENT = 8  # of widths; the copy engine moves 16 bytes at a time
HOPPER = 9  # the first compute capability with that engine


def can_fuse(first: Tensor, rank: int) -> bool:
    if not (torch.compiler.is_compiling() and first.is_cuda and first.dtype == torch.bfloat16):
        return False
    aligned = first.shape[1] % ALIGNMENT == rank % ALIGNMENT == 0
    return aligned and torch.cuda.get_device_properties(first.device).major >= HOPPER


@torch.library.custom_op("shardline::cross", mutates_args=())
def cross(
    first: Tensor, downs: list[Tensor], ups: list[Tensor], biases: list[Tensor]
) -> list[Tensor]:
    """Return each layer's V x, gate and output. Only the last of all has a gradient."""
    from trainer.ops.triton import cross as kernels  # Triton is slow to import

    first = crossed = first.contiguous()
    gate: Tensor | None = None
    made = []
    for down, up, bias in zip(downs, ups, biases, strict=True):
        narrow = crossed @ down.T
        last_gate = gate
        gate = torch.empty_like(first)
        crossed = torch.empty_like(first)
        wide = map(_tiles, (crossed, gate, first, last_gate))
        factors = _tiles(narrow, (ROWS, DEPTH)), _tiles(up, (COLUMNS, DEPTH))
        _launch(kernels.forward, first, len(down), *wide, *factors, bias)
        made += [narrow, gate, crossed]
    return made


@torch.library.custom_op("shardline::cross_backward", mutates_args=())
def _gradients(
    given: Tensor, first: Tensor, downs: list[Tensor], ups: list[Tensor], made: list[Tensor]
) -> list[Tensor]:
    """Return the gradient of `first`, and then of each layer's V, U and b."""
    from trainer.ops.triton import cross as kernels

    first = first.contiguous()
    of_gate = torch.empty_like(first)
    of_first = torch.empty_like(first)
    of_bias = first.new_empty(-(-len(first) // ROWS), first.shape[1], dtype=torch.float32)
    inputs = [first, *made[2::3]]
    found = list[Tensor]()
    factors = _tiles(given.contiguous()), None
    for layer in reversed(range(len(downs))):
        narrow, gate, _ = made[3 * layer : 3 * layer + 3]
        wide = map(_tiles, (of_gate, of_first, first, gate))
        _launch(kernels.backward, first, narrow.shape[1], *wide, *factors, of_bias)
        of_narrow = of_gate @ ups[layer]
        found[:0] = of_narrow.T @ inputs[layer], of_gate.T @ narrow, of_bias.sum(0)
        factors = _tiles(of_narrow, (ROWS, DEPTH)), _tiles(downs[layer], (DEPTH, COLUMNS))
    return [of_first.addmm_(of_narrow, downs[0]), *found]


def _tiles(matrix: Tensor | None, shape: tuple[int, int] | None = None) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    if matrix is None:
        return None
    return TensorDescriptor.from_tensor(matrix, list(shape or (ROWS, COLUMNS)))


def _launch(kernel: Any, first: Tensor, rank: int, *arguments: Any) -> None:
    batch, width = first.shape
    programs = -(-batch // ROWS) * -(-width // COLUMNS)
    kernel[(programs,)](*arguments, width, rank, ROWS, COLUMNS, DEPTH, num_warps=WARPS)


@cross.register_fake
def _(first: Tensor, downs: list[Tensor], ups: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    widths = (width for down in downs for width in (len(down), first.shape[1], first.shape[1]))
    return [first.new_empty(len(first), width) for width in widths]


@_gradients.register_fake
def _(
    given: Tensor, first: Tensor, downs: list[Tensor], ups: list[Tensor], made: list[Tensor]
) -> list[Tensor]:
    found = [first.new_empty(first.shape)]
    for down, up in zip(downs, ups, strict=True):
        of_bias = up.new_empty(len(up), dtype=torch.float32)
        found += [down.new_empty(down.shape), up.new_empty(up.shape), of_bias]
    return found


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    first, downs, ups, _ = inputs
    ctx.save_for_backward(first, *downs, *ups, *output)
    ctx.layers = len(downs)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, of_made: list[Tensor]) -> tuple[Any, ...]:
    (first, *rest), layers = ctx.saved_tensors, ctx.layers
    downs = rest[:layers]
    ups = rest[layers : 2 * layers]
    made = rest[2 * layers :]
    of_first, *found = _gradients(of_made[-1], first, downs, ups, made)
    return of_first, found[::3], found[1::3], found[2::3]


cross.register_autograd(_backward, setup_context=_keep)
