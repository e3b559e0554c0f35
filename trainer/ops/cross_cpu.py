"""DCN-v2's low-rank cross layers, for training on a CPU: x[l+1] = x[0] * (U V x[l] + b) + x[l].

Autograd would make a new [batch, width] matrix for every product and every sum. Written by hand,
the backward pass adds into three such matrices, and moves two thirds of the bytes. In the code,
`first` is x[0], `down` is V and `up` is U. `cross.py` has the same layers for a GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_on_cpu(
    first: Tensor, downs: list[Tensor], ups: list[Tensor], biases: list[Tensor]
) -> Tensor:
    """Return the last layer's output [batch, width], in autocast's dtype if that is on.

    `first` is [batch, width]. Each layer has a `down` [rank, width], an `up` [width, rank] and a
    bias [width].
    """
    if torch.is_autocast_enabled("cpu"):
        first = first.to(torch.get_autocast_dtype("cpu"))
    weights = (x for layer in zip(downs, ups, biases, strict=True) for x in layer)
    crossed: Tensor = _Cross.apply(first, *weights)
    return crossed


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, *weights: Tensor) -> Tensor:
        crossed = first
        saved = []
        for start in range(0, len(weights), 3):
            down, up, bias = (x.to(first.dtype) for x in weights[start : start + 3])
            narrow = F.linear(crossed, down)
            gate = F.linear(narrow, up, bias)
            saved += [down, up, crossed, narrow, gate]
            crossed = torch.addcmul(crossed, first, gate)
        ctx.save_for_backward(first, *saved)
        return crossed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor, ...]:
        first, *saved = ctx.saved_tensors
        crossed_grad = given.clone()
        first_grad = torch.zeros_like(first)
        gate_grad = torch.empty_like(first)
        weight_grads = list[Tensor]()
        for start in reversed(range(0, len(saved), 5)):
            down, up, crossed, narrow, gate = saved[start : start + 5]
            first_grad.addcmul_(crossed_grad, gate)
            torch.mul(crossed_grad, first, out=gate_grad)
            narrow_grad = gate_grad @ up
            weight_grads[:0] = narrow_grad.T @ crossed, gate_grad.T @ narrow, gate_grad.sum(0)
            crossed_grad.addmm_(narrow_grad, down)
        return first_grad.add_(crossed_grad), *weight_grads
