"""What `sasrec` and `hstu` share: a history as tokens, and the prediction of each next item."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.config import SequenceModelConfig
from trainer.models.dropout import Dropout, token_seeds
from trainer.models.interface import Inputs, Shapes
from trainer.models.layers import concat_features, projection
from trainer.models.wiring import Span, Wiring, feature_key
from trainer.ops.sequences import Jagged

INIT_STD = 0.02

# Makes a causal block of a width. The block maps a `Jagged` and its tokens' seeds to their outputs.
MakeBlock = Callable[[int], nn.Module]


class HistoryEncoder(nn.Module):
    """Causal blocks over a history, in which a token is an item, its action and its position."""

    def __init__(
        self, shapes: Shapes, history: str, config: SequenceModelConfig, block: MakeBlock
    ) -> None:
        super().__init__()
        length, dim = shapes.features[history]
        self.history = history
        self.actions = shapes.actions.get(history)
        self.width = config.width or dim
        self.scale = dim**0.5  # a table's rows are short, as their products are the scores
        self.project_item = projection(dim, self.width)
        if self.actions:
            self.project_action = nn.Linear(shapes.features[self.actions][-1], self.width, False)
        # There is one more for a candidate.
        self.positions = nn.Parameter(INIT_STD * torch.randn(length + 1, self.width))
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(block(self.width) for _ in range(config.layers))
        self.norm = nn.LayerNorm(self.width)

    def tokens(self, inputs: Inputs) -> Jagged:
        """Return the history as tokens [tokens, width], still without their positions."""
        history = inputs.jagged[self.history]
        values = self.project_item(history.values)
        if self.actions:
            values = values + self.project_action(inputs.jagged[self.actions].values)
        return history._replace(values=self.scale * values)

    def forward(self, tokens: Jagged, seeds: Tensor | None) -> Tensor:
        """Return each token's output [tokens, width]. `seeds` are the samples'."""
        places = tokens.places()
        seeds = token_seeds(seeds, places.samples, places.positions)
        x = self.dropout(tokens.values + F.embedding(places.positions, self.positions), seeds)
        for block in self.blocks:
            x = block(tokens._replace(values=x), seeds)
        return self.norm(x)

    def wire(self, wiring: Wiring) -> None:
        wiring.serves(self, feature_key(self.history))
        if self.actions:
            wiring.serves(self.project_action, feature_key(self.actions))
            wiring.adds(self.project_action)
        for block in self.blocks:
            if (bias := getattr(block, "time_bias", None)) is not None:
                wiring.adds(bias)
        # Each position has a span of its own, so that `max_length` may change.
        spans = [Span((f"position {n}",), 1) for n in range(len(self.positions))]
        wiring.writes(self.positions, spans)


class NextItem(nn.Module):
    """A retrieval model whose query is a history's last output, and whose items are their rows.

    The query's other inputs are added to every token. A learnt query predicts a history's first
    item, and so also serves a user who has none.
    """

    def __init__(self, shapes: Shapes, config: SequenceModelConfig, block: MakeBlock) -> None:
        super().__init__()
        assert shapes.query and shapes.history
        self.encoder = encoder = HistoryEncoder(shapes, shapes.history, config, block)
        self.others = [
            x for x in shapes.query.features if x not in (encoder.history, encoder.actions)
        ]
        others = shapes.query.dense + sum(shapes.features[name][-1] for name in self.others)
        self.context = nn.Linear(others, encoder.width) if others else None
        self.start = nn.Parameter(INIT_STD * torch.randn(encoder.width))
        self.out = projection(encoder.width, shapes.features[shapes.history][-1])

    def query_tower(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the query [batch, dim] after each history, and [tokens, dim] before each token."""
        tokens = self.encoder.tokens(inputs)
        start = self.start.expand(inputs.dense.shape[0], -1)
        if self.context:
            context = self.context(concat_features(inputs.dense, inputs, self.others))
            tokens = tokens._replace(values=tokens.values + tokens.spread(context))
            start = start + context
        outputs = self.out(self.encoder(tokens, inputs.seeds))
        start = self.out(start).to(outputs.dtype)
        queries = tokens.last(outputs).where((tokens.lengths > 0)[:, None], start)
        places = tokens.places()
        before = F.pad(outputs, (0, 0, 1, -1))
        firsts = tokens.spread(start) if self.context else start[:1]  # a broadcast costs less
        return queries, before.where((places.positions > 0)[:, None], firsts)

    def item_tower(self, inputs: Inputs) -> Tensor:
        return inputs.pooled

    def wire(self, wiring: Wiring) -> None:
        self.encoder.wire(wiring)
        if self.context:
            own = {feature_key(str(name)) for name in (self.encoder.history, self.encoder.actions)}
            spans = [span for span in wiring.side(of_items=False) if span.key[0] not in own]
            wiring.reads(self.context, spans)
            wiring.adds(self.context)
