"""Layers that the built-in models share."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.config import BuiltInConfig
from trainer.models.dropout import Dropout
from trainer.models.interface import Inputs, Shapes
from trainer.models.wiring import ALL_DENSE, Span, Wiring, feature_key
from trainer.ops.linear_relu import linear_relu
from trainer.ops.sequences import Jagged


class AutocastLinear(nn.Linear):
    """A layer that never runs outside autocast, so training may keep its weight in bf16."""


class Mlp(nn.Sequential):
    """Linear layers, each with a ReLU and any dropout: [rows, widths[0]] -> [rows, widths[-1]]."""

    def forward(self, input: Tensor, seeds: Tensor | None = None) -> Tensor:
        """Dropout needs the rows' `seeds` in training."""
        layers: list[Any] = list(self)
        for linear, activation in zip(layers[::2], layers[1::2], strict=True):
            if isinstance(activation, Dropout):
                input = activation(linear(input), seeds)
            elif linear.weight.dtype == torch.bfloat16 and _is_compiled_for_gpu(input):
                input = linear_relu(input.bfloat16(), linear.weight, linear.bias.bfloat16())
            else:
                input = activation(linear(input))
        return input


def _is_compiled_for_gpu(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.is_cuda


class _ReluDropout(Dropout):
    """The two are one module, so that dropout renames no saved weight."""

    def forward(self, x: Tensor, seeds: Tensor | None) -> Tensor:
        return super().forward(x.relu(), seeds)


def mlp(widths: Sequence[int], dropout: float = 0) -> Mlp:
    """A linear layer and a ReLU from each width to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [AutocastLinear(inputs, outputs), _ReluDropout(dropout) if dropout else nn.ReLU()]
    return Mlp(*layers)


def bottom_mlp(config: BuiltInConfig, shapes: Shapes) -> tuple[nn.Sequential, int]:
    """Return the MLP over the dense columns, and the width of its output."""
    widths = [shapes.dense, *config.bottom] if shapes.dense else [0]
    return mlp(widths), widths[-1]


def wire_bottom(wiring: Wiring, bottom: nn.Module) -> list[Span]:
    """Declare the layers over the dense columns, if there are any. Return their output's spans."""
    widths = [layer.out_features for layer in bottom.modules() if isinstance(layer, nn.Linear)]
    if not widths:
        return list(wiring.dense)
    wiring.serves(bottom, ALL_DENSE)
    wiring.reads(bottom, wiring.dense)
    # With other layers, even an output of the same width means something else.
    return [Span((ALL_DENSE, f"through {widths}"), widths[-1])]


def projection(width: int, target: int) -> nn.Module:
    """A linear map from `width` to `target`, or the identity if they are equal."""
    return nn.Identity() if width == target else nn.Linear(width, target, bias=False)


def wire_projections(wiring: Wiring, projections: nn.ModuleList) -> None:
    """Declare a list that has a projection for each feature."""
    for name, project in zip(wiring.shapes.features, projections, strict=True):
        wiring.serves(project, feature_key(name))


def dims(shapes: Shapes) -> list[int]:
    """Return each feature's embedding dim, in config order."""
    return [shape[-1] for shape in shapes.features.values()]


def vectors(inputs: Inputs, names: Iterable[str]) -> list[Tensor]:
    """Return [batch, dim] for each of these features. A sequence counts as its mean."""
    return [_mean(inputs.jagged[x]) if x in inputs.jagged else inputs.features[x] for x in names]


def _mean(sequence: Jagged) -> Tensor:
    means = sequence.sums(sequence.values) / sequence.lengths.clamp(min=1)[:, None]
    return means.to(sequence.values.dtype)


def concat_features(bottom: Tensor, inputs: Inputs, names: Iterable[str]) -> Tensor:
    """Return the bottom MLP's output and then the vectors of all features, [batch, width]."""
    embeddings = vectors(inputs, names) if inputs.jagged else [inputs.pooled]
    return torch.cat([bottom.to(inputs.pooled.dtype), *embeddings], dim=1)


class Top(nn.Module):
    """An MLP that ends in a head for each label: [batch, widths[0]] -> [batch, outputs]."""

    def __init__(self, widths: Sequence[int], outputs: int, dropout: float) -> None:
        super().__init__()
        self.hidden = mlp(widths, dropout)
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, features: Tensor, seeds: Tensor | None = None) -> Tensor:
        hidden = self.hidden(features, seeds)
        # Logits in bf16 would take so few values that ties would cost AUC.
        with torch.autocast(hidden.device.type, enabled=False):
            return self.head(hidden.float())

    def wire(self, wiring: Wiring, features: Sequence[Span]) -> None:
        """Declare that it reads `features`, and has all the labels' heads."""
        wiring.reads(self, features)
        wiring.writes(self.head, wiring.outputs())
