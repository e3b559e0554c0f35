"""The Deep Interest Network (Zhou et al., 2018).

It has ReLUs in place of the paper's Dice, whose batch statistics would differ between workers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.config import DinConfig
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import Top, bottom_mlp, dims, mlp, projection, wire_bottom
from trainer.models.wiring import Span, Wiring, feature_key
from trainer.ops.sequences import Jagged


class Interest(nn.Module):
    """The sum over a history's items k of MLP([q, k, q * k]) * k, for a candidate q."""

    def __init__(self, dim: int, candidate_dim: int, config: DinConfig) -> None:
        super().__init__()
        self.softmax = config.softmax
        self.project = projection(candidate_dim, dim)
        self.first = nn.Linear(3 * dim, config.attention[0])
        self.hidden = mlp(config.attention)
        self.last = nn.Linear(config.attention[-1], 1, bias=not config.softmax)

    def forward(self, history: Jagged, candidate: Tensor) -> Tensor:
        """Given the `candidate` [batch, candidate_dim], return [batch, dim]."""
        items = history.values
        candidate = self.project(candidate)
        # The candidate's part of the first layer is computed once for all its items.
        candidate_weight, rest = self.first.weight.tensor_split([items.shape[1]], dim=1)
        pairs = torch.cat([items, history.spread(candidate) * items], dim=1)
        first = F.linear(pairs, rest)
        first += history.spread(F.linear(candidate, candidate_weight, self.first.bias))
        hidden = self.hidden(first.relu_())
        # As a matrix product of one column, the last layer would not fuse with its neighbours.
        scores = (hidden * self.last.weight.to(hidden.dtype)).sum(dim=1, keepdim=True)
        scores = history.softmax(scores) if self.softmax else scores + self.last.bias
        return history.sums(scores.to(items.dtype) * items).to(items.dtype)

    def wire(self, wiring: Wiring, sequence: str, candidate: str) -> Span:
        """Declare whose history it attends over, and return the span of its output."""
        wiring.serves(self, feature_key(sequence))
        wiring.serves(self.project, feature_key(candidate))
        return Span((feature_key(sequence), "interest"), wiring.shapes.features[sequence][-1])


class Din(nn.Module):
    """An MLP over bottom(dense), the pooled features, and each sequence's interest."""

    def __init__(self, shapes: Shapes, config: DinConfig) -> None:
        super().__init__()
        self.bottom, bottom_width = bottom_mlp(config, shapes)
        candidates = config.pairs(shapes.tables, shapes.sequences)
        self.pairs = [(sequence, str(candidate)) for sequence, candidate in candidates.items()]
        self.interests = nn.ModuleList(
            Interest(shapes.features[sequence][-1], shapes.features[candidate][-1], config)
            for sequence, candidate in self.pairs
        )
        width = bottom_width + sum(dims(shapes))
        self.top = Top([width, *config.top], shapes.outputs, config.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits [batch, outputs]."""
        interests = [
            attend(inputs.jagged[sequence], inputs.features[candidate])
            for attend, (sequence, candidate) in zip(self.interests, self.pairs, strict=True)
        ]
        x = torch.cat([self.bottom(inputs.dense), inputs.pooled, *interests], dim=1)
        return self.top(x, inputs.seeds)

    def wire(self, wiring: Wiring) -> None:
        x = wire_bottom(wiring, self.bottom) + wiring.features(pooled_only=True)
        for attend, pair in zip(self.interests, self.pairs, strict=True):
            assert isinstance(attend, Interest)
            x.append(attend.wire(wiring, *pair))
        self.top.wire(wiring, x)
