"""DCN-v2 (Wang et al., 2021), stacked and with low-rank cross layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.models.config import DcnV2Config
from trainer.models.layers import Top, mlp


class DcnV2(nn.Module):
    """x[0] = [bottom(dense), embeddings];  x[l+1] = x[0] * (U V x[l] + b) + x[l];  then an MLP."""

    def __init__(self, config: DcnV2Config, dense_width: int, dims: Sequence[int]) -> None:
        super().__init__()
        bottom = [dense_width, *config.bottom] if dense_width else [0]
        width, rank = bottom[-1] + sum(dims), config.cross_rank
        self.bottom = mlp(bottom)
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(config.cross_layers)
        )
        self.top = Top([width, *config.top])

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        """[batch, dense_width] and [batch, sum(dims)] -> logits [batch]."""
        crossed = first = torch.cat([self.bottom(dense).to(embeddings.dtype), embeddings], dim=1)
        for layer in self.cross:
            crossed = first * layer(crossed) + crossed
        return self.top(crossed)
