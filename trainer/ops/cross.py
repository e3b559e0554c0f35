"""DCN-v2's low-rank cross layers as one custom operator, for compiled training in bf16.

Left to torch.compile, the layers' elementwise passes over [batch, width] matrices take as long as
their matrix products. Written as

    x[l] = x[0] * (1 + gate[l]),  where  gate[l] = gate[l-1] + U V x[l-1] + b,

that work can be done at the end of each product with U, while the result is still in registers. In
the code, `first` is x[0], `down` is V and `up` is U. The kernels are in `triton/cross.py`.
"""

from typing import Any

import torch
from torch import Tensor

# Tile sizes. Two or three programs then fit on an SM, so some multiply while others load and store.
ROWS = 128
COLUMNS = 64
DEPTH = 64
WARPS = 4
ALIGNMENT = 8  # of widths, in bf16 values: the Tensor Memory Accelerator (TMA) moves 16 bytes
HOPPER = 9  # the first compute capability that has the TMA


def can_fuse(first: Tensor, rank: int) -> bool:
    """Return whether `cross` can take this input [batch, width] and layers of this rank."""
    if not (torch.compiler.is_compiling() and first.is_cuda and first.dtype == torch.bfloat16):
        return False
    aligned = first.shape[1] % ALIGNMENT == rank % ALIGNMENT == 0
    return aligned and torch.cuda.get_device_properties(first.device).major >= HOPPER


@torch.library.custom_op("shardline::cross", mutates_args=())
def cross(
    first: Tensor, downs: list[Tensor], ups: list[Tensor], biases: list[Tensor]
) -> list[Tensor]:
    """Return a flat list with each layer's V x [batch, rank], gate and output [batch, width].

    `first` is [batch, width]. Each layer has a `down` [rank, width], an `up` [width, rank] and a
    bias [width]. The last item is the network's output, and the only one that is differentiable.
    The others are returned so that the backward pass can use them.
    """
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
    """Return the gradient of `first`, and then those of each layer's V, U and b.

    `given` is the gradient of the network's output, and `made` is the list that `cross` returned.
    """
    from trainer.ops.triton import cross as kernels

    first = first.contiguous()
    gate_grad = torch.empty_like(first)
    first_grad = torch.empty_like(first)
    bias_grad = first.new_empty(-(-len(first) // ROWS), first.shape[1], dtype=torch.float32)
    inputs = [first, *made[2::3]]
    layer_grads = list[Tensor]()
    factors = _tiles(given.contiguous()), None
    for layer in reversed(range(len(downs))):
        narrow, gate, _ = made[3 * layer : 3 * layer + 3]
        wide = map(_tiles, (gate_grad, first_grad, first, gate))
        _launch(kernels.backward, first, narrow.shape[1], *wide, *factors, bias_grad)
        narrow_grad = gate_grad @ ups[layer]
        layer_grads[:0] = narrow_grad.T @ inputs[layer], gate_grad.T @ narrow, bias_grad.sum(0)
        factors = _tiles(narrow_grad, (ROWS, DEPTH)), _tiles(downs[layer], (DEPTH, COLUMNS))
    return [first_grad.addmm_(narrow_grad, downs[0]), *layer_grads]


def _tiles(matrix: Tensor | None, shape: tuple[int, int] | None = None) -> Any:
    """Return the TMA descriptor through which a kernel reads and writes a matrix's tiles."""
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
    gradients = [first.new_empty(first.shape)]
    for down, up in zip(downs, ups, strict=True):
        bias_grad = up.new_empty(len(up), dtype=torch.float32)
        gradients += [down.new_empty(down.shape), up.new_empty(up.shape), bias_grad]
    return gradients


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    first, downs, ups, _ = inputs
    ctx.save_for_backward(first, *downs, *ups, *output)
    ctx.layers = len(downs)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, output_grads: list[Tensor]) -> tuple[Any, ...]:
    first, *rest = ctx.saved_tensors
    layers = ctx.layers
    downs = rest[:layers]
    ups = rest[layers : 2 * layers]
    made = rest[2 * layers :]
    first_grad, *layer_grads = _gradients(output_grads[-1], first, downs, ups, made)
    return first_grad, layer_grads[::3], layer_grads[1::3], layer_grads[2::3]


cross.register_autograd(_backward, setup_context=_setup_context)
