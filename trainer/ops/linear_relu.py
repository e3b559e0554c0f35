"""A linear layer and its ReLU as one cuBLAS call, which saves a pass over the output.

torch.compile would leave them apart, so this is a custom operator.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("shardline::linear_relu", mutates_args=())
def linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return relu(x @ weight.T + bias). `x` is [rows, inputs], and all three have one dtype."""
    return torch._addmm_activation(bias, x, weight.T)


@linear_relu.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], output)


def _backward(ctx: Any, given: Tensor) -> tuple[Tensor, ...]:
    x, weight, output = ctx.saved_tensors
    given = given.where(output > 0, 0)
    return given @ weight, given.T @ x, given.sum(0)


linear_relu.register_autograd(_backward, setup_context=_setup_context)
