"""DeepFM (Guo et al., 2017)."""

import torch
from torch import Tensor, nn

from trainer.models.config import DeepFmConfig
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import (
    Top,
    bottom_mlp,
    concat_features,
    dims,
    projection,
    vectors,
    wire_bottom,
    wire_projections,
)
from trainer.models.wiring import Wiring


class DeepFm(nn.Module):
    """logit = w x + a * (the sum of every pair of features' dot product) + MLP(x).

    x is [bottom(dense), embeddings], so an id's first-order weight is a linear function of its
    row and needs no table of its own. Each logit has its own w and a. For the products, narrower
    tables are projected to the widest one's width.
    """

    def __init__(self, shapes: Shapes, config: DeepFmConfig) -> None:
        super().__init__()
        self.names = tuple(shapes.features)
        self.bottom, bottom_width = bottom_mlp(config, shapes)
        widths = dims(shapes)
        outputs = shapes.outputs
        self.projections = nn.ModuleList(projection(dim, max(widths)) for dim in widths)
        self.linear = nn.Linear(bottom_width + sum(widths), outputs, bias=False)
        self.pair_weights = nn.Parameter(torch.ones(outputs))
        self.top = Top([bottom_width + sum(widths), *config.top], outputs, config.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits [batch, outputs]."""
        x = concat_features(self.bottom(inputs.dense), inputs, self.names)
        parts = zip(self.projections, vectors(inputs, self.names), strict=True)
        # In fp32, as the difference of two sums of squares would lose most of bf16's digits.
        stack = torch.stack([project(part) for project, part in parts], dim=1).float()
        # Over all pairs, the sum of dot products is ((sum of x)^2 - sum of x^2) / 2: [batch, 1].
        pairs = (stack.sum(dim=1).square() - stack.square().sum(dim=1)).sum(dim=1, keepdim=True) / 2
        return self.top(x, inputs.seeds) + self.linear(x) + self.pair_weights * pairs

    def wire(self, wiring: Wiring) -> None:
        x = wire_bottom(wiring, self.bottom) + wiring.features()
        wire_projections(wiring, self.projections)
        wiring.reads(self.linear, x)
        wiring.writes(self.linear, wiring.outputs())
        wiring.writes(self.pair_weights, wiring.outputs())
        self.top.wire(wiring, x)
