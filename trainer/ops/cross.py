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

# Tile sizes. Three programs then fit on an SM, so some multiply while others load and store.
ROWS = 128
COLUMNS = 64
DEPTH = 64
WARPS = 4
REGISTERS = 168  # of a thread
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
    """Return the gradient of `first`, those of all b [layers, width], and each V's and U's.

    `given` is the gradient of the network's output, and `made` is the list that `cross` returned.
    """
    from trainer.ops.triton import cross as kernels

    first = first.contiguous()
    gate_grad = torch.empty_like(first)
    first_grad = torch.empty_like(first)
    layers = len(downs)
    tiles_down = -(-len(first) // ROWS)
    bias_grads = first.new_empty(layers, tiles_down, first.shape[1], dtype=torch.float32)
    narrows, gates = made[::3], made[1::3]
    inputs = [first, *made[2::3]]
    rank = len(downs[0])
    weight_grads = list[Tensor]()

    def through_factors(layer: int) -> Tensor:
        narrow_grad = gate_grad @ ups[layer]
        weight_grads[:0] = narrow_grad.T @ inputs[layer], gate_grad.T @ narrows[layer]
        return narrow_grad

    given = given.contiguous()
    wide = map(_tiles, (gate_grad, first, given))
    _launch(kernels.last_backward, first, rank, *wide, bias_grads[-1])
    narrow_grad = through_factors(layers - 1)
    for layer in reversed(range(layers - 1)):
        last = (given, gates[-1]) if layer == layers - 2 else (None, None)
        wide = map(_tiles, (gate_grad, first_grad, first, gates[layer], *last))
        factors = _tiles(narrow_grad, (ROWS, DEPTH)), _tiles(downs[layer + 1], (DEPTH, COLUMNS))
        _launch(kernels.backward, first, rank, *wide, *factors, bias_grads[layer])
        narrow_grad = through_factors(layer)
    if layers == 1:
        torch.addcmul(given, given, gates[0], out=first_grad)
    return [first_grad.addmm_(narrow_grad, downs[0]), bias_grads.sum(1), *weight_grads]


def _tiles(matrix: Tensor | None, shape: tuple[int, int] | None = None) -> Any:
    """Return the TMA descriptor through which a kernel reads and writes a matrix's tiles."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    if matrix is None:
        return None
    return TensorDescriptor.from_tensor(matrix, list(shape or (ROWS, COLUMNS)))


def _launch(kernel: Any, first: Tensor, rank: int, *arguments: Any) -> None:
    batch, width = first.shape
    programs = -(-batch // ROWS) * -(-width // COLUMNS)
    sizes = width, rank, ROWS, COLUMNS, DEPTH
    kernel[(programs,)](*arguments, *sizes, num_warps=WARPS, maxnreg=REGISTERS)


@cross.register_fake
def _(first: Tensor, downs: list[Tensor], ups: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    widths = (width for down in downs for width in (len(down), first.shape[1], first.shape[1]))
    return [first.new_empty(len(first), width) for width in widths]


@_gradients.register_fake
def _(
    given: Tensor, first: Tensor, downs: list[Tensor], ups: list[Tensor], made: list[Tensor]
) -> list[Tensor]:
    bias_grads = first.new_empty(len(downs), first.shape[1], dtype=torch.float32)
    weight_grads = (x.new_empty(x.shape) for pair in zip(downs, ups, strict=True) for x in pair)
    return [first.new_empty(first.shape), bias_grads, *weight_grads]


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
    first_grad, bias_grads, *weight_grads = _gradients(output_grads[-1], first, downs, ups, made)
    return first_grad, weight_grads[::2], weight_grads[1::2], list(bias_grads.unbind())


cross.register_autograd(_backward, setup_context=_setup_context)
