"""HSTU's projection, u, v, q, k = silu(linear(norm(x))), fused for compiled training in bf16.

Left to torch.compile, silu and its gradient take longer than the product does, as each makes a
pass over [tokens, 4 * width] matrices. Here they are applied to the product's tiles while those are
in registers. The backward pass computes the product again, which is as quick as storing it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.ops.cross import HOPPER

PARTS = 4
# Tile sizes. Two programs then fit on an SM, so one multiplies while the other loads and stores.
ROWS = 128
COLUMNS = 128
DEPTH = 64
WARPS = 4
STAGES = 3


def uvqk(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    """Return the four parts of silu(linear(layer_norm(x))). They and `x` are [tokens, width]."""
    if not _can_fuse(x):
        normed = F.layer_norm(x, x.shape[1:], eps=eps)
        return list(F.silu(F.linear(normed, weight, bias)).chunk(PARTS, dim=1))
    parts: list[Tensor] = fused_uvqk(_NarrowNorm.apply(x, eps), weight.bfloat16(), bias)
    return parts


class _NarrowNorm(torch.autograd.Function):
    """A layer norm to bf16. Its backward pass reads that result, and needs no copy in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        variance, mean = torch.var_mean(x.float(), dim=1, correction=0, keepdim=True)
        scale = (variance + eps).rsqrt()
        normed = ((x - mean) * scale).bfloat16()
        ctx.save_for_backward(normed, scale)
        ctx.dtype = x.dtype
        return normed

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor, None]:
        normed, scale = ctx.saved_tensors
        given = given.float()
        along = (given * normed).mean(dim=1, keepdim=True)
        centred = given - given.mean(dim=1, keepdim=True)
        return (scale * (centred - normed * along)).to(ctx.dtype), None


def _can_fuse(x: Tensor) -> bool:
    if not (torch.compiler.is_compiling() and x.is_cuda and torch.is_autocast_enabled("cuda")):
        return False
    return x.shape[1] % COLUMNS == 0 and torch.cuda.get_device_properties(x.device).major >= HOPPER


@torch.library.custom_op("shardline::uvqk", mutates_args=())
def fused_uvqk(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """`weight` is [4 * width, width], and `bias` [4 * width] in fp32."""
    parts = _new_parts(x)
    _launch(parts, x, weight, bias, None, None)
    return parts


@torch.library.custom_op("shardline::uvqk_backward", mutates_args=())
def _gradients(x: Tensor, weight: Tensor, bias: Tensor, given: list[Tensor]) -> list[Tensor]:
    """Return the gradients of linear(x) and of the bias, `given` those of the parts."""
    linear_grad = x.new_empty(len(x), len(bias))
    bias_grad = bias.new_empty(-(-len(x) // ROWS), len(bias))
    _launch(given, x, weight, bias, linear_grad, bias_grad)
    return [linear_grad, bias_grad.sum(0)]


def _launch(
    parts: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    linear_grad: Tensor | None,
    bias_grad: Tensor | None,
) -> None:
    from triton.tools.tensor_descriptor import TensorDescriptor  # Triton is slow to import

    from trainer.ops.triton.uvqk import project

    def tiles(matrix: Tensor | None, rows: int = ROWS, columns: int = COLUMNS) -> Any:
        if matrix is None:
            return None
        return TensorDescriptor.from_tensor(matrix.contiguous(), [rows, columns])

    tokens, width = x.shape
    factors = tiles(x, ROWS, DEPTH), tiles(weight, COLUMNS, DEPTH), bias
    arguments = *map(tiles, parts), *factors, tiles(linear_grad), bias_grad, width
    programs = -(-tokens // ROWS) * PARTS * width // COLUMNS
    project[(programs,)](*arguments, num_warps=WARPS, num_stages=STAGES)


def _new_parts(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(PARTS)]


@_gradients.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, given: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape[0], bias.shape[0]), torch.empty_like(bias)]


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, given: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, bias = ctx.saved_tensors
    linear_grad, bias_grad = _gradients(x, weight, bias, given)
    return linear_grad @ weight, linear_grad.T @ x, bias_grad


fused_uvqk.register_fake(_new_parts)
fused_uvqk.register_autograd(_backward, setup_context=_setup_context)
