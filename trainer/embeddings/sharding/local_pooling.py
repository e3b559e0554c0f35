"""Makes features of single rows, on the worker that has the samples, and sums their gradients.

All features of a stack share one lookup of rows, so a row still gets one update a step. The rows
are those that `UnpooledSharding` has fetched, or a whole replica.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.sharding.assemble import dtype_of_sums
from trainer.embeddings.sharding.layout import Lookup, column_block
from trainer.embeddings.sharding.sharding import Embeddings, LocalIds
from trainer.ops.gather import PADDING, add_rows, length_mask, take_rows
from trainer.ops.jagged import Bags, Spans, copy_spans, offsets_of
from trainer.ops.pooling import SortedIds, bag_rows, sum_features, sum_gradients


class StackIds(NamedTuple):
    """A batch's ids for a stack's features: first those of the bags, and then of the sequences."""

    bags: Bags  # a sequence is a bag here too
    weights: Tensor | None  # of each id
    tokens: list[int]  # the capacity of each sequence


class RowIndices(NamedTuple):
    """Which of the rows each of a batch's ids takes, as the inverse indices of `torch.unique`."""

    ids: StackIds  # with rows for ids
    by_row: SortedIds | None  # the same in the order of the rows, if `LocalPooling.sorts`


class LocalPooling:
    """The local work for one stack. It holds no rows and does not communicate.

    Attributes:
        lookups: The stack's, in the order of `StackIds`.
        sorts: Whether it has only bags without weights, whose gradients are summed by row.
        blocks, sequences: What `expand` returns, as described by those of a `Sharding`.
        dtype: That of the sums and of their gradient.
    """

    def __init__(
        self, spec: EmbeddingSpec, lookups: Sequence[Lookup], device: torch.device
    ) -> None:
        features = list(spec.features.values())
        bags = [lookup for lookup in lookups if not features[lookup.feature].is_sequence]
        self.sequences = [lookup for lookup in lookups if features[lookup.feature].is_sequence]
        self.lookups = [*bags, *self.sequences]
        self.blocks = [column_block(bags)] if bags else []
        self.dtype = dtype_of_sums(spec, device)
        self._bag_features = len(bags)
        self._sequence_dtype = torch.bfloat16 if device.type in spec.bf16_devices else torch.float32
        self._features = [lookup.feature for lookup in self.lookups]
        self._features_on_device = torch.tensor(self._features, device=device)
        is_weighted = [feature.is_weighted for feature in features]
        self._is_weighted = None  # of all the config's features
        if any(is_weighted[n] for n in self._features):
            self._is_weighted = torch.tensor(is_weighted, device=device)
        self.sorts = not self.sequences and self._is_weighted is None

    def select(self, local: LocalIds, first_keys: Tensor, padding: int) -> StackIds:
        """Return the stack's ids, each plus its lookup's `first_keys`, and then `padding`."""
        lengths, ids, weights = local.features
        chosen = self._features_on_device
        capacity = int(local.capacities[self._features].sum())
        spans = local.spans.chosen(chosen)
        targets = Spans.end_to_end(spans.sizes).starts
        keys = copy_spans(ids, spans, capacity, targets, padding, first_keys)
        bags = Bags(keys, offsets_of(lengths.index_select(0, chosen)))
        tokens = [local.tokens(lookup.feature) for lookup in self.sequences]
        if self._is_weighted is None or weights is None:
            return StackIds(bags, None, tokens)
        of_weights = Spans.end_to_end(local.spans.sizes * self._is_weighted).chosen(chosen)
        return StackIds(bags, copy_spans(weights, of_weights, capacity, targets, fill=1.0), tokens)

    def expand(self, rows: Tensor, indices: RowIndices) -> Embeddings:
        """Expand `rows` [rows, padded width] into each of the stack's features."""
        ids = indices.ids
        sums = None
        if self._bag_features:
            bags = self._pooled_bags(ids)
            sums = sum_features(rows, bags, self._bag_features, ids.weights, self.dtype).flatten()
        sequences = [
            take_rows(rows[:, : len(x.shard.columns)], *self._tokens(ids, n), self._sequence_dtype)
            for n, x in enumerate(self.sequences)
        ]
        return Embeddings(sums, sequences)

    def add_up(self, total: Tensor, gradients: Embeddings, indices: RowIndices) -> None:
        """Given the gradients of `expand`'s results, put that of its rows into `total`.

        If the stack `sorts`, the rows without an id are left as they are. Otherwise `total` must be
        zeros in fp32.
        """
        ids = indices.ids
        if gradients.sums is not None:
            gradient = gradients.sums.view(-1, self.blocks[0].width)
            if indices.by_row:
                return sum_gradients(total, indices.by_row, gradient)
            bags = self._pooled_bags(ids)
            is_pooled = length_mask(bags.offsets[-1:], len(bags.ids))[0]
            rows = torch.where(is_pooled, bags.ids, PADDING)
            sources = bag_rows(bags, self._bag_features).long()
            add_rows(total, rows, ids.weights, gradient.reshape(-1, total.shape[1]), sources)
        for n, gradient in enumerate(gradients.sequences):
            add_rows(total, *self._tokens(ids, n), gradient, None)

    def _pooled_bags(self, ids: StackIds) -> Bags:
        """The sequences' ids count as padding."""
        batch = (len(ids.bags.offsets) - 1) // len(self.lookups)
        return Bags(ids.bags.ids, ids.bags.offsets[: self._bag_features * batch + 1])

    def _tokens(self, ids: StackIds, sequence: int) -> tuple[Tensor, Tensor | None]:
        """Return one sequence's rows [tokens], with `PADDING` if spare, and their weights."""
        batch = (len(ids.bags.offsets) - 1) // len(self.lookups)
        first = (self._bag_features + sequence) * batch
        start = ids.bags.offsets[first : first + 1]
        span = Spans(start, ids.bags.offsets[first + batch] - start)
        target = torch.zeros_like(start)

        def own(values: Tensor, fill: float) -> Tensor:
            return copy_spans(values, span, ids.tokens[sequence], target, fill)

        return own(ids.bags.ids, PADDING), None if ids.weights is None else own(ids.weights, 0.0)
