"""Jagged softmax attention in 16 bits on a GPU, by torch's FlashAttention for varying lengths.

That leaves the spare tokens' results and gradients unwritten, so they are zeroed here.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # of head_dim


def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int, causal: bool
) -> Tensor:
    dim = q.shape[2]
    is_real = (torch.arange(q.shape[0], device=q.device) < offsets[-1])[:, None, None]
    q, k, v = (F.pad(x, (0, -dim % ALIGNMENT)) if dim % ALIGNMENT else x for x in (q, k, v))
    result, _ = _forward(q, k, v, offsets.int(), is_real, max_length, causal, dim**-0.5)
    return result[:, :, :dim].where(is_real, 0)


@torch.library.custom_op("shardline::flash_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    is_real: Tensor,
    max_length: int,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return the result, and the logarithm of each softmax's divisor [heads, tokens]."""
    result, divisors, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, offsets, offsets, max_length, max_length, 0.0, causal, False, scale=scale
    )
    return result.contiguous(), divisors


@torch.library.custom_op("shardline::flash_attention_backward", mutates_args=())
def _gradients(
    given: Tensor, saved: list[Tensor], max_length: int, causal: bool, scale: float
) -> list[Tensor]:
    """Return the gradients of q, k and v. `given` is that of the result."""
    *tensors, offsets = saved
    no_dropout = given.new_empty(2, dtype=torch.uint64)
    layout = offsets, offsets, max_length, max_length
    gradients = torch.ops.aten._flash_attention_backward(
        given.contiguous(), *tensors, *layout, 0.0, causal, no_dropout, no_dropout, scale=scale
    )
    return [gradient.contiguous() for gradient in gradients]


@_forward.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


@_gradients.register_fake
def _(given: Tensor, *_: Any) -> list[Tensor]:
    return [given.new_empty(given.shape) for _ in range(3)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, offsets, is_real, *ctx.options = inputs
    ctx.save_for_backward(q, k, v, *output, offsets, is_real)


def _backward(ctx: Any, given: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, is_real = ctx.saved_tensors
    gradients = _gradients(given, saved, *ctx.options)
    return *(gradient.where(is_real, 0) for gradient in gradients), *[None] * 5


_forward.register_autograd(_backward, setup_context=_setup_context)
