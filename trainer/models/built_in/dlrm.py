"""DLRM (Naumov et al., 2019)."""

from itertools import combinations

import torch
from torch import Tensor, nn

from trainer.models.config import DlrmConfig
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import (
    Top,
    bottom_mlp,
    dims,
    projection,
    vectors,
    wire_bottom,
    wire_projections,
)
from trainer.models.wiring import ALL_DENSE, Span, Wiring, feature_key


class Dlrm(nn.Module):
    """An MLP over bottom(dense) and the dot product of every pair of vectors.

    The vectors are the features' embeddings and bottom(dense), each projected to the widest
    table's width if it has another. Without dense columns, the vectors' sum takes the place of
    bottom(dense), so that even a single feature reaches the MLP.
    """

    pairs: Tensor  # indices of the upper triangle in the flattened [vectors, vectors] products

    def __init__(self, shapes: Shapes, config: DlrmConfig) -> None:
        super().__init__()
        self.names = tuple(shapes.features)
        width = max(dims(shapes))
        bottom, bottom_width = bottom_mlp(config, shapes)
        self.bottom = (
            nn.Sequential(bottom, projection(bottom_width, width)) if shapes.dense else None
        )
        self.projections = nn.ModuleList(projection(dim, width) for dim in dims(shapes))
        count = len(shapes.features) + 1
        first, second = torch.triu_indices(count, count, offset=1)
        self.register_buffer("pairs", first * count + second, persistent=False)
        self.top = Top([width + len(self.pairs), *config.top], shapes.outputs, config.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits [batch, outputs]."""
        parts = zip(self.projections, vectors(inputs, self.names), strict=True)
        stack = torch.stack([project(part) for project, part in parts], dim=1)
        summary = stack.sum(dim=1) if self.bottom is None else self.bottom(inputs.dense)
        stack = torch.cat([summary[:, None], stack], dim=1)  # [batch, vectors, width]
        products = (stack @ stack.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([summary, products], dim=1), inputs.seeds)

    def wire(self, wiring: Wiring) -> None:
        wire_projections(wiring, self.projections)
        if self.bottom is None:
            summary_key = "sum of the features"
            summary = [Span((summary_key,), max(dims(wiring.shapes)))]
        else:
            summary_key = ALL_DENSE
            summary = wire_bottom(wiring, self.bottom)
        keys = [summary_key, *map(feature_key, wiring.shapes.features)]
        # Sorted, as a dot product is the same whichever of the two comes first.
        products = [Span(tuple(sorted(pair)), 1) for pair in combinations(keys, 2)]
        self.top.wire(wiring, summary + products)
