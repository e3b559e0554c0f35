"""`Sharding`: one algorithm for getting a batch's embeddings from wherever their rows are.

There are three:

    PooledSharding      bags go to the shards, and their sums come back
    UnpooledSharding    distinct ids go to the shards, and single rows come back
    ReplicatedSharding  every worker has the whole table, and all-reduces its gradient

Each method is one stage of the pipeline, which may run it on another stream than the one before.
So all that a batch needs later is handed on as tensors, in the sharding's two typed contexts.

Every shape follows from capacities that all workers have agreed on, and none from a batch's own
ids, so that a step can be captured in a graph. `batch` in a shape is the local batch size, and
`tokens` a sequence's capacity. Its samples' tokens lie end to end, and zeros fill the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.sharding.layout import ColumnBlock, Lookup
from trainer.embeddings.storage.table_group import TableGroup
from trainer.embeddings.tables.backend import LookupContext
from trainer.ops.jagged import Bags, Spans, SparseFeatures, copy_spans
from trainer.ops.sequences import LEAST_TOKENS

Route = TypeVar("Route")  # what the worker with the samples has worked out from their ids
Indices = TypeVar("Indices")  # what it keeps once they are sent, to make use of the answer


@dataclass(frozen=True)
class LocalIds:
    """The ids of one worker's samples."""

    features: SparseFeatures
    capacities: np.ndarray  # [features]: no feature has more ids

    @cached_property
    def spans(self) -> Spans:
        """Those of each feature's ids."""
        return Spans.end_to_end(self.features.lengths.sum(1))

    def tokens(self, feature: int) -> int:
        """Return how many tokens a sequence's buffers hold."""
        return max(int(self.capacities[feature]), LEAST_TOKENS)

    def of(self, feature: int, fill: int) -> Tensor:
        """Return one feature's ids [tokens], followed by `fill`."""
        span = Spans(*(x[feature : feature + 1] for x in self.spans))
        return copy_spans(self.features.ids, span, self.tokens(feature), fill=fill)

    def first(self, count: int) -> "LocalIds":
        """Return those of the first features alone. The others' ids may follow, as padding."""
        if count == len(self.capacities):
            return self
        lengths, ids, weights = self.features
        capacities = self.capacities[:count]
        features = SparseFeatures(lengths[:count], ids[: capacities.sum()], weights)
        return LocalIds(features, capacities)


class Embeddings(NamedTuple):
    """A sharding's part of the model's input, or the gradient of that."""

    # Flat: [batch, width] for each of `Sharding.blocks`, if it has any. A lone block's gradient may
    # be a matrix instead.
    sums: Tensor | None
    sequences: Sequence[Tensor]  # [tokens, columns] for each of `Sharding.sequences`


class Sharding(Protocol[Route, Indices]):
    """The stages of a step for some tables. All workers call them in the same order.

    `sizes` [targets] is on the host, and has the capacity of a worker's message to each target.
    """

    groups: list[TableGroup]  # this worker's shards, of which it may have none
    targets: int  # how many groups of all workers together get ids from each
    blocks: list[ColumnBlock]  # the pooled features that `assemble` returns
    gradient_dtype: torch.dtype  # in which it takes their gradient
    sequences: list[Lookup]  # the columns of sequence features that it returns

    def route(self, ids: LocalIds) -> tuple[Route, Tensor]:
        """Arrange the ids by destination, without any communication.

        Also return how many [targets] each target will get.
        """

    def input_dist(self, route: Route, sizes: Tensor) -> tuple[list[Bags], Indices]:
        """Send the ids to their shards. Return the bags that each of `groups` is to look up."""

    def lookup(
        self, bags: list[Bags], indices: Indices
    ) -> tuple[list[Tensor], list[LookupContext]]:
        """Return the embeddings, and each group's context."""

    def output_dist(self, embeddings: list[Tensor], sizes: Tensor) -> list[Tensor]:
        """Send the embeddings to the workers that asked for them. Return those received."""

    def assemble(self, received: list[Tensor], indices: Indices) -> Embeddings:
        """Lay out what `output_dist` returned by sample."""

    def gradient_dist(self, gradients: Embeddings, indices: Indices, sizes: Tensor) -> list[Tensor]:
        """The backward pass of the last two. Return the gradient of each group's embeddings."""

    def sort(self, contexts: list[LookupContext]) -> list[LookupContext]:
        """Do the part of `update` that needs no gradient, so that it can run earlier."""

    def update(self, contexts: list[LookupContext], gradients: list[Tensor]) -> None:
        """Apply the optimizer to the rows that were looked up."""


class ShardLookups:
    """A `Sharding`'s local stages, where each row is on one worker: they go to the backends."""

    groups: list[TableGroup]

    def lookup(self, bags: list[Bags], indices: object) -> tuple[list[Tensor], list[LookupContext]]:
        pairs = zip(self.groups, bags, strict=True)
        found = [group.backend.look_up(its_bags) for group, its_bags in pairs]
        return [embeddings for embeddings, _ in found], [context for _, context in found]

    def sort(self, contexts: list[LookupContext]) -> list[LookupContext]:
        pairs = zip(self.groups, contexts, strict=True)
        return [x if group.is_frozen else group.backend.sort(x) for group, x in pairs]

    def update(self, contexts: list[LookupContext], gradients: list[Tensor]) -> None:
        for group, context, gradient in zip(self.groups, contexts, gradients, strict=True):
            if not group.is_frozen:
                group.backend.update(context, gradient)
