"""Layers that the models share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(widths: Sequence[int]) -> nn.Sequential:
    """A linear layer and a ReLU from each width to the next."""
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


class Top(nn.Module):
    """An MLP that ends in one logit: [batch, widths[0]] -> [batch]."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.hidden = mlp(widths)
        self.head = nn.Linear(widths[-1], 1)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.hidden(features)
        # Logits in bf16 would take so few values that ties would cost AUC.
        with torch.autocast(hidden.device.type, enabled=False):
            return self.head(hidden.float()).squeeze(1)
