"""A transformer over each history, after the Behavior Sequence Transformer (Chen et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.config import TransformerConfig
from trainer.models.dropout import Dropout, token_seeds
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import Top, bottom_mlp, projection, wire_bottom
from trainer.models.wiring import Span, Wiring, feature_key
from trainer.ops.attention import softmax_attention
from trainer.ops.sequences import Jagged

INIT_STD = 0.01  # about that of a table's rows


class Block(nn.Module):
    """A pre-norm transformer layer: self-attention and then an MLP, each with a residual."""

    def __init__(self, width: int, heads: int, dropout: float, causal: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.drop_attended = Dropout(dropout)
        self.drop_fed = Dropout(dropout)

    def forward(self, tokens: Jagged, seeds: Tensor | None) -> Tensor:
        """Return every token's output [tokens, width]. `seeds` are the tokens'."""
        normed = self.norm(tokens.values)
        key, value = self._keys_and_values(normed)
        query = self._by_head(self.query(normed))
        attended = softmax_attention(
            query, key, value, tokens.offsets, tokens.max_length, self.causal
        )
        return self._outputs(tokens.values, attended, seeds)

    def leading(self, tokens: Jagged, seeds: Tensor | None) -> Tensor:
        """Return only the output [batch, width] of each sample's first token."""
        firsts = tokens.offsets[:-1]
        normed = self.norm(tokens.values)
        key, value = self._keys_and_values(normed)
        query = self._by_head(self.query(normed.index_select(0, firsts)))
        scores = (tokens.spread(query) * key).sum(dim=2) * query.shape[2] ** -0.5
        attended = tokens.sums(tokens.softmax(scores)[:, :, None] * value)
        seeds = None if seeds is None else seeds.index_select(0, firsts)
        return self._outputs(tokens.values.index_select(0, firsts), attended, seeds)

    def _keys_and_values(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        key, value = self.key_value(normed).chunk(2, dim=1)
        return self._by_head(key), self._by_head(value)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, -1))

    def _outputs(self, x: Tensor, attended: Tensor, seeds: Tensor | None) -> Tensor:
        x = x + self.drop_attended(self.out(attended.flatten(1)), seeds)
        return x + self.drop_fed(self.feed_forward(x), seeds)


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
        self.blocks = nn.ModuleList(
            Block(config.width, config.heads, config.dropout) for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.width)

    def forward(self, history: Jagged, candidate: Tensor | None, seeds: Tensor | None) -> Tensor:
        """Given the `candidate` [batch, candidate_dim], return [batch, width]."""
        first = self.first.expand(history.offsets.shape[0] - 1, -1)
        if candidate is not None:
            first = first + self.project_candidate(candidate)
        # Positions count back from the latest item.
        items = self.project_item(history.values) + F.embedding(history.places().ages, self.ages)
        tokens = history._replace(values=items).led_by(first)
        if seeds is not None:
            places = tokens.places()
            seeds = token_seeds(seeds, places.samples, places.positions)
        *earlier, last = self.blocks
        for block in earlier:
            tokens = tokens._replace(values=block(tokens, seeds))
        # Only the leading token's output is used, so the last block computes no other.
        assert isinstance(last, Block)
        return self.norm(last.leading(tokens, seeds))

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
                inputs.jagged[sequence],
                inputs.features[candidate] if candidate else None,
                inputs.seeds,
            )
            for summary, (sequence, candidate) in zip(self.summaries, self.pairs, strict=True)
        ]
        x = torch.cat([self.bottom(inputs.dense), inputs.pooled, *summaries], dim=1)
        return self.top(x, inputs.seeds)

    def wire(self, wiring: Wiring) -> None:
        x = wire_bottom(wiring, self.bottom) + wiring.features(pooled_only=True)
        for summary, pair in zip(self.summaries, self.pairs, strict=True):
            assert isinstance(summary, Summary)
            x.append(summary.wire(wiring, *pair))
        self.top.wire(wiring, x)
