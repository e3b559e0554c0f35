"""Two towers for retrieval (Yi et al., 2019): one encodes the query, and the other the item."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.models.config import TwoTowerConfig
from trainer.models.dropout import Dropout
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import concat_features, dims, mlp
from trainer.models.wiring import Span, Wiring


class MlpTower(nn.Module):
    """A linear map of one side's inputs, plus an MLP over them. A sequence counts as its mean."""

    def __init__(self, side: Shapes, hidden: Sequence[int], width: int, dropout: float) -> None:
        super().__init__()
        self.names = tuple(side.features)
        inputs = side.dense + sum(dims(side))
        self.dropout = Dropout(dropout)
        self.linear = nn.Linear(inputs, width)
        self.hidden = mlp([inputs, *hidden], dropout)
        self.head = nn.Linear(hidden[-1], width, bias=False) if hidden else None

    def forward(self, inputs: Inputs) -> Tensor:
        """Return the vectors [rows, width]."""
        x = self.dropout(concat_features(inputs.dense, inputs, self.names), inputs.seeds)
        hidden = self.hidden(x, inputs.seeds)
        with torch.autocast(x.device.type, enabled=False):  # in bf16, many scores would tie
            vectors: Tensor = self.linear(x.float())
            return vectors + self.head(hidden.float()) if self.head else vectors

    def wire(self, wiring: Wiring, inputs: list[Span]) -> None:
        wiring.reads(self.linear, inputs)
        if self.head:
            wiring.reads(self.hidden, inputs)


class TwoTower(nn.Module):
    """`trainer.models.towers` says how it is called."""

    def __init__(self, shapes: Shapes, config: TwoTowerConfig) -> None:
        super().__init__()
        assert shapes.query and shapes.item
        width = config.width or shapes.features[str(shapes.target)][-1]
        self.query_tower = MlpTower(shapes.query, config.query, width, config.dropout)
        self.item_tower = MlpTower(shapes.item, config.item, width, dropout=0)

    def wire(self, wiring: Wiring) -> None:
        self.query_tower.wire(wiring, wiring.side(of_items=False))
        self.item_tower.wire(wiring, wiring.side(of_items=True))
