"""DLRM (Naumov et al., 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.models.config import DlrmConfig
from trainer.models.layers import Top, mlp


class Dlrm(nn.Module):
    """An MLP over bottom(dense) and the dot product of every pair of vectors.

    The vectors are the features' embeddings and bottom(dense), each projected to the widest
    table's width if it has another. Without dense columns, the vectors' sum takes the place of
    bottom(dense), so that even a single feature reaches the MLP.
    """

    pairs: Tensor

    def __init__(self, config: DlrmConfig, dense_width: int, dims: Sequence[int]) -> None:
        super().__init__()
        self.dims, width = list(dims), max(dims)
        bottom = [dense_width, *config.bottom]
        self.bottom = (
            nn.Sequential(mlp(bottom), _project(bottom[-1], width)) if dense_width else None
        )
        self.projections = nn.ModuleList(_project(dim, width) for dim in dims)
        vectors = len(dims) + 1
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", first * vectors + second, persistent=False)
        self.top = Top([width + len(self.pairs), *config.top])

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        """[batch, dense_width] and [batch, sum(dims)] -> logits [batch]."""
        parts = zip(self.projections, embeddings.split(self.dims, dim=1), strict=True)
        vectors = torch.stack([project(part) for project, part in parts], dim=1)
        summary = vectors.sum(dim=1) if self.bottom is None else self.bottom(dense)
        vectors = torch.cat([summary[:, None], vectors], dim=1)  # [batch, vectors, width]
        products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([summary, products], dim=1))


def _project(width: int, target: int) -> nn.Module:
    return nn.Identity() if width == target else nn.Linear(width, target, bias=False)
