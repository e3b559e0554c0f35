"""The stages of a training step and of an evaluation, each declared above its function.

A function's parameters name the buffers that it reads; `trainer.pipeline.stage.stage` explains the
rest of a declaration. No stage knows about streams: `schedules` says when and where each runs.

The tables' stages call `ShardedEmbeddings`, and most of their buffers are lists with an item for
each of its shardings. Most views arise on a lone worker, whose exchanges hand on what they get.

The workers agree twice on a batch's sizes: on its features' ids before it is copied in, and on its
messages before they are sent. No other shape varies, so graphs can stand in for most stages.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch, BufferLayout
from trainer.embeddings.sharding.collection import (
    AllBags,
    AllIndices,
    Contexts,
    GroupTensors,
    LookedUp,
    Routes,
    ShardedEmbeddings,
)
from trainer.models.towers import Tower
from trainer.ops.jagged import NO_ID, SparseFeatures
from trainer.ops.sequences import SequenceIds
from trainer.pipeline.capacities import Capacities
from trainer.pipeline.stage import Stage, State, stage
from trainer.runtime.comm import Communicator
from trainer.runtime.cuda_graph import to_host
from trainer.training.dense import Dense, DenseBatch
from trainer.training.optimizer import FlatGradient

DATA_READER = State("reader")
FEATURE_CAPACITIES = State("feature_capacities")
MESSAGE_CAPACITIES = State("message_capacities")
DIRTY_ROWS = State("dirty_rows")  # which of the shards' rows the next checkpoint must save
DENSE_STEP = State("dense_step")  # on which dropout depends
# These three include their optimizer's state.
SHARDS = State("shards")
REPLICAS = State("replicas")
DENSE_WEIGHTS = State("weights")

# What the caller gets from each batch.
RESULTS = ("batch", "host_logits")


@dataclass(frozen=True)
class StepContext:
    """What one worker's stages work on."""

    batches: Iterator[Batch]
    tables: ShardedEmbeddings
    dense: Dense
    comm: Communicator
    training: bool
    weighted: list[int]  # the features that have weights
    copied: int  # how many of a batch's features go to the device: the model's, and their times
    target: int | None  # the feature with a retrieval task's item
    # All workers keep these alike.
    feature_capacities: Capacities  # of each feature's ids in a local batch
    message_capacities: Capacities  # of a worker's ids for each target
    key_capacities: Capacities  # of a worker's keys for each worker
    tower: Tower | None = None  # whose vectors an evaluation gives in place of logits

    @property
    def device(self) -> torch.device:
        return self.comm.device

    def shapes(self) -> Hashable:
        """Return what changes, on all workers at once, whenever graphs of the stages go stale."""
        capacities = self.feature_capacities, self.message_capacities, self.key_capacities
        return tuple(each.version for each in capacities)


@stage(
    writes=["batch", "counts"],
    changes=[DATA_READER],
    views={"counts": "batch"},
    loads_data=True,
    eager=True,
)
def read(context: StepContext) -> tuple[Batch, Tensor]:
    batch = next(context.batches)
    return batch, batch.counts[: context.copied]


@stage(writes=["own_counts"], eager=True)
def copy_counts(context: StepContext, counts: Tensor) -> Tensor:
    return counts.to(context.device, non_blocking=True, copy=True)


def most_of_all(context: StepContext, values: Tensor) -> Tensor:
    """Return the largest of all workers' values. They reach the host some ticks later."""
    if context.comm.size > 1 and len(values):
        values = values.clone()
        context.comm.all_reduce_max(values)
    return to_host(values)


@stage(writes=["most_counts"], collective=True)
def agree_on_counts(context: StepContext, own_counts: Tensor) -> Tensor:
    return most_of_all(context, own_counts)


@stage(
    writes=["layout", "capacities"], on_host=["counts"], changes=[FEATURE_CAPACITIES], eager=True
)
def fit_counts(context: StepContext, batch: Batch, counts: Tensor) -> tuple[BufferLayout, Tensor]:
    """Lay out the batch's buffer on the device, with room for `counts` ids of each feature."""
    capacities = context.feature_capacities.fit(counts)
    sizes = capacities.tolist()
    weights = sum(sizes[n] for n in context.weighted)
    return batch.layout.with_room_for(sum(sizes), weights), capacities


@stage(writes=["inputs"], on_host=["layout"], eager=True)
def copy_in(context: StepContext, batch: Batch, layout: BufferLayout) -> Tensor:
    return batch.copied_to(context.device, layout)


_INPUTS = ("dense", "labels", "sample_weights", "routes")


@stage(
    writes=[*_INPUTS, "needs", "divisor", "sequence_ids", "target_ids"],
    on_host=["layout", "capacities"],
    views=dict.fromkeys(_INPUTS, "inputs"),
)
def route(
    context: StepContext, inputs: Tensor, layout: BufferLayout, capacities: Tensor
) -> tuple[Any, ...]:
    """Unpack the batch, and sort its ids by the worker that holds their rows.

    `target_ids` [batch] has the table row of each item to retrieve, or -1 where there is none.
    """
    dense, labels, sample_weights, lengths, ids, *weights = layout.views(inputs)
    lengths = lengths[: context.copied]
    features = SparseFeatures(lengths, ids.long(), weights[0] if weights else None)
    targets = None if context.target is None else _single_ids(features, context.target)
    return dense, labels, sample_weights, *context.tables.route(features, capacities), targets


def _single_ids(features: SparseFeatures, feature: int) -> Tensor:
    """Return the id [batch] in each of a feature's bags, which have one at most."""
    lengths = features.lengths[feature]
    places = features.lengths[:feature].sum() + lengths.cumsum(0) - 1
    return features.ids.index_select(0, places.clamp(min=0)).where(lengths > 0, NO_ID)


@stage(writes=["most_needs"], collective=True)
def agree_on_sizes(context: StepContext, needs: Tensor) -> Tensor:
    return most_of_all(context, needs)


@stage(writes=["sizes"], on_host=["most_needs"], changes=[MESSAGE_CAPACITIES], eager=True)
def fit_sizes(context: StepContext, most_needs: Tensor) -> Tensor:
    """Return the sizes of the batch's messages, which split all its exchanges."""
    return context.message_capacities.fit(most_needs)


@stage(
    writes=["bags", "indices"],
    on_host=["sizes"],
    changes=[DIRTY_ROWS],
    views={"bags": "routes", "indices": "routes"},
    collective=True,
)
def exchange_ids(context: StepContext, routes: Routes, sizes: Tensor) -> tuple[AllBags, AllIndices]:
    return context.tables.input_dist(routes, sizes, training=context.training)


@stage(writes=["sums", "rows", "lookups"], uses=[SHARDS, REPLICAS], views={"lookups": "bags"})
def look_up(context: StepContext, bags: AllBags, indices: AllIndices) -> LookedUp:
    """Return the pooled tables' sums, the unpooled ones' rows, and what their update will need."""
    return context.tables.lookup(bags, indices)


@stage(
    writes=["received_sums", "received_rows"],
    on_host=["sizes"],
    views={"received_sums": "sums", "received_rows": "rows"},
    collective=True,
)
def exchange_embeddings(
    context: StepContext, sums: GroupTensors, rows: GroupTensors, sizes: Tensor
) -> tuple[GroupTensors, GroupTensors]:
    return context.tables.output_dist(sums, rows, sizes)


@stage(
    writes=["embeddings", "sequences"],
    views={"embeddings": "received_sums", "sequences": "received_sums"},
)
def merge(
    context: StepContext,
    received_sums: GroupTensors,
    received_rows: GroupTensors,
    indices: AllIndices,
    divisor: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """Return the pooled features [batch, pooled width], and each sequence [tokens, dim]."""
    return context.tables.merge(received_sums, received_rows, indices, divisor)


@stage(
    name="dense",
    writes=["logits", "gradient", "sequence_gradients", "weight_gradient"],
    uses=[DENSE_WEIGHTS],
    changes=[DENSE_STEP],
)
def forward_backward(
    context: StepContext,
    dense: Tensor,
    embeddings: Tensor,
    sequences: list[Tensor],
    sequence_ids: list[SequenceIds],
    target_ids: Tensor | None,
    labels: Tensor,
    sample_weights: Tensor,
) -> tuple[Tensor, Tensor, list[Tensor], FlatGradient]:
    logits, gradient, sequence_gradients, pieces = context.dense.forward_backward(
        DenseBatch(dense, embeddings, sequences, sequence_ids, target_ids, labels, sample_weights)
    )
    weight_gradient = context.dense.flat(pieces) if context.comm.size > 1 else pieces
    return logits, gradient, sequence_gradients, weight_gradient


@stage(name="dense", writes=["logits"], uses=[DENSE_WEIGHTS])
def score(
    context: StepContext,
    dense: Tensor,
    embeddings: Tensor,
    sequences: list[Tensor],
    sequence_ids: list[SequenceIds],
    target_ids: Tensor | None,
    labels: Tensor,
    sample_weights: Tensor,
) -> Tensor:
    return context.dense.score(
        DenseBatch(dense, embeddings, sequences, sequence_ids, target_ids, labels, sample_weights),
        context.tower,
    )


@stage(
    writes=["table_gradients"],
    on_host=["sizes"],
    views={"table_gradients": "gradient"},
    collective=True,
)
def exchange_gradients(
    context: StepContext,
    gradient: Tensor,
    sequence_gradients: list[Tensor],
    indices: AllIndices,
    sizes: Tensor,
    divisor: Tensor | None,
) -> GroupTensors:
    return context.tables.gradient_dist(gradient, sequence_gradients, indices, sizes, divisor)


@stage(writes=["sorted_lookups"], views={"sorted_lookups": "lookups"})
def sort_ids(context: StepContext, lookups: Contexts) -> Contexts:
    """Order the ids for the update. This needs no gradient, so it overlaps the dense pass."""
    return context.tables.sort(lookups)


@stage(changes=[SHARDS])
def update_shards(
    context: StepContext, sorted_lookups: Contexts, table_gradients: GroupTensors
) -> None:
    context.tables.update_shards(sorted_lookups, table_gradients)


@stage(changes=[REPLICAS, "table_gradients"], collective=True)
def update_replicas(
    context: StepContext, sorted_lookups: Contexts, table_gradients: GroupTensors
) -> None:
    context.tables.update_replicas(sorted_lookups, table_gradients)


@stage(
    writes=["summed_gradient"],
    changes=["weight_gradient"],
    views={"summed_gradient": "weight_gradient"},
    collective=True,
)
def all_reduce(context: StepContext, weight_gradient: FlatGradient) -> FlatGradient:
    if isinstance(weight_gradient, Tensor):  # a lone worker's is in pieces
        context.comm.all_reduce(weight_gradient)
    return weight_gradient


@stage(changes=[DENSE_WEIGHTS])
def update_dense(context: StepContext, summed_gradient: FlatGradient) -> None:
    context.dense.update(summed_gradient)


@stage(writes=["host_logits"])
def copy_out(context: StepContext, logits: Tensor) -> Tensor:
    return to_host(logits)


_FORWARD = (
    read,
    fit_counts,
    copy_in,
    route,
    agree_on_sizes,
    fit_sizes,
    exchange_ids,
    look_up,
    exchange_embeddings,
    merge,
    copy_out,
)
EVALUATION = (*_FORWARD, score)
TRAINING = (
    *_FORWARD,
    forward_backward,
    exchange_gradients,
    sort_ids,
    update_shards,
    update_replicas,
    all_reduce,
    update_dense,
)


def with_peer_stages(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    """Have each of several workers leave room for the batch of any."""
    for_all = replace(fit_counts, reads=("batch", "most_counts"), on_host=("most_counts",))
    return (*(for_all if x == fit_counts else x for x in stages), copy_counts, agree_on_counts)


def with_shared_negatives(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    """Declare that the dense pass exchanges the vectors of a retrieval task's negatives."""
    return tuple(replace(x, collective=True) if x.name == "dense" else x for x in stages)


def made_eager(stages: tuple[Stage, ...], *names: str) -> tuple[Stage, ...]:
    """Keep these stages out of graphs."""
    return tuple(replace(x, eager=True) if x.name in names else x for x in stages)
