"""HSTU (Zhai et al., 2024), which predicts a history's next item, or ranks a candidate after it."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.built_in.next_item import INIT_STD, HistoryEncoder, NextItem
from trainer.models.config import HstuConfig
from trainer.models.dropout import Dropout
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import Top, bottom_mlp, projection, wire_bottom
from trainer.models.wiring import Span, Wiring, feature_key
from trainer.ops.attention import POSITION_BUCKETS, TIME_BUCKETS, hstu_attention
from trainer.ops.sequences import Jagged
from trainer.ops.uvqk import uvqk

# The attention's sums are divided by `max_length`, and so are small where a history is short.
NORM_EPS = 1e-6


class HstuBlock(nn.Module):
    """x + out(u * norm(attention(q, k, v))), where u, v, q and k are silu(linear(norm(x)))."""

    def __init__(self, width: int, config: HstuConfig, has_times: bool) -> None:
        super().__init__()
        self.heads = config.heads
        self.uvqk = nn.Linear(width, 4 * width)
        self.position_bias = nn.Parameter(INIT_STD * torch.randn(POSITION_BUCKETS))
        self.time_bias = nn.Parameter(INIT_STD * torch.randn(TIME_BUCKETS)) if has_times else None
        self.dropout = Dropout(config.dropout)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Jagged, seeds: Tensor | None) -> Tensor:
        """Return every token's output [tokens, width]. `seeds` are the tokens'."""
        x = tokens.values
        u, *parts = uvqk(x, self.uvqk.weight, self.uvqk.bias, NORM_EPS)
        v, q, k = (part.unflatten(1, (self.heads, -1)) for part in parts)
        biases = self.position_bias, self.time_bias, tokens.times
        attended = hstu_attention(q, k, v, tokens.offsets, tokens.max_length, *biases)
        normed = F.layer_norm(attended.flatten(1), x.shape[1:], eps=NORM_EPS)
        added = self.out(self.dropout(u * normed, seeds))
        return x.to(added.dtype) + added  # in bf16, the residuals take half the traffic


class CandidateEncoder(HistoryEncoder):
    """Encodes a candidate as one more token after a history: with no action, at its latest time."""

    def __init__(self, shapes: Shapes, history: str, candidate: str, config: HstuConfig) -> None:
        block = partial(HstuBlock, config=config, has_times=history in shapes.times)
        super().__init__(shapes, history, config, block)
        self.candidate = candidate
        self.project_candidate = projection(shapes.features[candidate][-1], self.width)
        self.mark = nn.Parameter(INIT_STD * torch.randn(self.width))  # tells it from the history

    def encode(self, inputs: Inputs) -> Tensor:
        """Return the candidate's output [batch, width]."""
        candidate = self.scale * self.project_candidate(inputs.features[self.candidate])
        tokens = self.tokens(inputs).followed_by(candidate + self.mark)
        return tokens.last(self(tokens, inputs.seeds))


class HstuRanker(nn.Module):
    """An MLP over bottom(dense), the pooled features, and the candidate after each history."""

    def __init__(self, shapes: Shapes, config: HstuConfig) -> None:
        super().__init__()
        self.bottom, bottom_width = bottom_mlp(config, shapes)
        actions = shapes.actions.values()
        tables = {name: table for name, table in shapes.tables.items() if name not in actions}
        pairs = config.pairs(tables, [name for name in shapes.sequences if name not in actions])
        encoders = [CandidateEncoder(shapes, x, str(y), config) for x, y in pairs.items()]
        self.encoders = nn.ModuleList(encoders)
        width = bottom_width + shapes.pooled + sum(encoder.width for encoder in encoders)
        self.top = Top([width, *config.top], shapes.outputs, config.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits [batch, outputs]."""
        encoded = [encoder.encode(inputs) for encoder in self._encoders()]
        x = torch.cat([self.bottom(inputs.dense), inputs.pooled, *encoded], dim=1)
        return self.top(x, inputs.seeds)

    def wire(self, wiring: Wiring) -> None:
        x = wire_bottom(wiring, self.bottom) + wiring.features(pooled_only=True)
        for encoder in self._encoders():
            encoder.wire(wiring)
            wiring.serves(encoder.project_candidate, feature_key(encoder.candidate))
            x.append(Span((feature_key(encoder.history), "candidate"), encoder.width))
        self.top.wire(wiring, x)

    def _encoders(self) -> list[CandidateEncoder]:
        return [x for x in self.encoders if isinstance(x, CandidateEncoder)]


def build_hstu(shapes: Shapes, config: HstuConfig) -> nn.Module:
    """Return the model that does the run's task."""
    if not shapes.history:
        return HstuRanker(shapes, config)
    block = partial(HstuBlock, config=config, has_times=shapes.history in shapes.times)
    return NextItem(shapes, config, block)
