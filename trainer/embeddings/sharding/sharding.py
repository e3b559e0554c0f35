"""`Sharding`: one algorithm for getting a batch's embeddings from wherever their rows are.

There are three:

    PooledSharding      bags go to the shards, and their sums come back
    UnpooledSharding    distinct ids go to the shards, and single rows come back
    ReplicatedSharding  every worker has the whole table, and all-reduces its gradient

Each method is one stage of the pipeline, which may run it on another stream than the one before.
So all that a batch needs later is handed on as tensors, in the sharding's two typed contexts.
`batch` in a shape is the local batch size.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from trainer.embeddings.sharding.layout import ColumnBlock
from trainer.embeddings.storage.table_group import TableGroup
from trainer.embeddings.tables.backend import LookupContext
from trainer.ops.jagged import Bags, SparseFeatures

Route = TypeVar("Route")  # what the worker with the samples has worked out from their ids
Sizes = TypeVar("Sizes")  # what the workers have told each other about the batch's size


class Embeddings(NamedTuple):
    """A sharding's part of the model's input, or the gradient of that."""

    blocks: Sequence[Tensor]  # [batch, width] for each of `Sharding.blocks`
    sequences: Sequence[Tensor]  # [batch, max_length, dim] for each of `Sharding.sequences`


class Sharding(Protocol[Route, Sizes]):
    """The stages of a step for some tables. All workers call them in the same order."""

    groups: list[TableGroup]  # this worker's shards, of which it may have none
    blocks: list[ColumnBlock]  # the pooled features that `assemble` returns
    sequences: list[int]  # its sequence features, by their index in the config

    def route(self, features: SparseFeatures, counts: Tensor) -> Route:
        """Arrange the local batch's ids by destination, without any communication.

        `counts` [features] has the number of each feature's ids, on the host.
        """

    def sizes_dist(self, route: Route, counts: Tensor) -> Sizes:
        """Tell each worker how many ids it will get.

        The sizes reach the host asynchronously, so wait for this stage before a later one.
        """

    def input_dist(self, route: Route, sizes: Sizes) -> list[Bags]:
        """Send the ids to their shards. Return the bags that each of `groups` is to look up."""

    def lookup(self, bags: list[Bags]) -> tuple[list[Tensor], list[LookupContext]]:
        """Return matrices [bags of a feature, width] of embeddings, and each group's context."""

    def output_dist(self, embeddings: list[Tensor], sizes: Sizes) -> Tensor:
        """Send the embeddings to the workers that asked for them. Return those received."""

    def assemble(self, received: Tensor, route: Route, sizes: Sizes) -> Embeddings:
        """Lay out what `output_dist` returned by sample."""

    def gradient_dist(self, gradients: Embeddings, route: Route, sizes: Sizes) -> list[Tensor]:
        """The backward pass of the last two. Return the gradient of each group's embeddings."""

    def sort(self, contexts: list[LookupContext]) -> list[LookupContext]:
        """Do the part of `update` that needs no gradient, so that it can run earlier."""

    def update(self, contexts: list[LookupContext], gradients: list[Tensor]) -> None:
        """Apply the optimizer to the rows that were looked up."""


class ShardLookups:
    """A `Sharding`'s local stages, where each row is on one worker: they go to the backends."""

    groups: list[TableGroup]

    def lookup(self, bags: list[Bags]) -> tuple[list[Tensor], list[LookupContext]]:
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
