"""A transformer over each history, after the Behavior Sequence Transformer (Chen et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.config import TransformerConfig
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import Top, bottom_mlp, projection, wire_bottom
from trainer.models.wiring import Span, Wiring, feature_key
from trainer.ops.gather import length_mask

INIT_STD = 0.01  # about that of a table's rows


class Block(nn.Module):
    """A pre-norm transformer layer: self-attention and then an MLP, each with a residual."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads = config.heads
        width = config.width
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, real: Tensor, wanted: int) -> Tensor:
        """`tokens` [batch, length, width] -> the first `wanted` of them [batch, wanted, width].

        `real` [batch, length] is False for padding, which no token attends to.
        """
        normed = self.norm(tokens)
        parts = self.query(normed[:, :wanted]), *self.key_value(normed).chunk(2, dim=2)
        query, key, value = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in parts)
        attended = F.scaled_dot_product_attention(query, key, value, real[:, None, None])
        tokens = tokens[:, :wanted] + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.feed_forward(tokens))


class Summary(nn.Module):
    """Encodes a history as the output of a leading token, like BERT's [CLS].

    That token carries the candidate, if there is one. It is never padding, so attention has
    something to look at even in an empty history.
    """

    def __init__(
        self, shape: tuple[int, ...], candidate_dim: int, config: TransformerConfig
    ) -> None:
        super().__init__()
        length, dim = shape
        self.project_item = projection(dim, config.width)
        self.project_candidate = projection(candidate_dim or config.width, config.width)
        self.first = nn.Parameter(INIT_STD * torch.randn(config.width))
        self.ages = nn.Parameter(INIT_STD * torch.randn(length, config.width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, history: Tensor, lengths: Tensor, candidate: Tensor | None) -> Tensor:
        """[batch, length, dim], [batch] and [batch, candidate_dim] -> [batch, width]."""
        batch, length, _ = history.shape
        first = self.first.expand(batch, -1)
        if candidate is not None:
            first = first + self.project_candidate(candidate)
        # Positions count back from the latest item.
        ages = (lengths[:, None] - 1 - torch.arange(length, device=lengths.device)) % length
        items = self.project_item(history) + F.embedding(ages, self.ages)
        tokens = torch.cat([first[:, None], items], dim=1)
        real = length_mask(lengths + 1, length + 1)
        # Only the leading token's output is used, so the last block computes no other.
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens, real, 1 if number == len(self.blocks) else length + 1)
        return self.norm(tokens[:, 0])

    def wire(self, wiring: Wiring, sequence: str, candidate: str | None) -> Span:
        """Declare whose history it encodes, and return the span of its output."""
        wiring.serves(self, feature_key(sequence))
        if candidate:
            wiring.serves(self.project_candidate, feature_key(candidate))
        # Each position has a span of its own, so that `max_length` may change.
        wiring.writes(self.ages, [Span((f"age {age}",), 1) for age in range(len(self.ages))])
        return Span((feature_key(sequence), "summary"), len(self.first))


class Transformer(nn.Module):
    """An MLP over bottom(dense), the pooled features, and each sequence's summary."""

    def __init__(self, shapes: Shapes, config: TransformerConfig) -> None:
        super().__init__()
        self.bottom, bottom_width = bottom_mlp(config, shapes)
        self.pairs = list(config.pairs(shapes.tables, shapes.sequences).items())
        self.summaries = nn.ModuleList(
            Summary(
                shapes.features[sequence], shapes.features[candidate][0] if candidate else 0, config
            )
            for sequence, candidate in self.pairs
        )
        width = bottom_width + shapes.pooled + len(self.pairs) * config.width
        self.top = Top([width, *config.top], shapes.outputs, config.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits [batch, outputs]."""
        summaries = [
            summary(
                inputs.features[sequence],
                inputs.lengths[sequence],
                inputs.features[candidate] if candidate else None,
            )
            for summary, (sequence, candidate) in zip(self.summaries, self.pairs, strict=True)
        ]
        return self.top(torch.cat([self.bottom(inputs.dense), inputs.pooled, *summaries], dim=1))

    def wire(self, wiring: Wiring) -> None:
        x = wire_bottom(wiring, self.bottom) + wiring.features(pooled_only=True)
        for summary, pair in zip(self.summaries, self.pairs, strict=True):
            assert isinstance(summary, Summary)
            x.append(summary.wire(wiring, *pair))
        self.top.wire(wiring, x)
