"""The stages of a training step and of an evaluation, each declared above its function.

A function's parameters name the buffers that it reads; `trainer.pipeline.stage.stage` explains the
rest of a declaration. No stage knows about streams: `schedules` says when and where each runs.

Bags that their shard sums travel as `pooled`. Unpooled tables send their `distinct` ids and get
`rows`, which the merge lays out by their inverse indices, `places`. A run without such tables
leaves those buffers empty. `tapes` are what a lookup keeps for its update. Most views arise on a
lone worker, whose exchanges hand on what they were given.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.embeddings.sharding.collection import ShardedEmbeddings
from trainer.embeddings.sharding.unpooled_table import InverseIndices, UniqueIds
from trainer.embeddings.tables.fbgemm_backend import LookupContext
from trainer.ops.jagged import Bags
from trainer.pipeline.stage import State, stage
from trainer.training.dense import Dense

DATA_READER = State("reader")
DIRTY_ROWS = State("stamps")  # which of the shards' rows the next checkpoint must save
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
    device: torch.device
    training: bool


@stage(
    writes=["batch", "counts"], changes=[DATA_READER], views={"counts": "batch"}, loads_data=True
)
def read(context: StepContext) -> tuple[Batch, Tensor]:
    batch = next(context.batches)
    return batch, batch.counts


@stage(writes=["dense", "labels", "sample_weights", "lengths", "ids", "id_weights"])
def copy_in(context: StepContext, batch: Batch) -> list[Tensor | None]:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(context.device, non_blocking=True, copy=True)

    samples = map(copy, (batch.dense, batch.labels, batch.sample_weights, batch.lengths))
    id_weights = None if batch.id_weights is None else copy(batch.id_weights)
    return [*samples, copy(batch.ids).long(), id_weights]


@stage(
    writes=[
        "outgoing_lengths",
        "outgoing_ids",
        "replica_bags",
        "divisor",
        "distinct",
        "places",
        "sequence_lengths",
    ],
    on_host=["counts"],
    views={"outgoing_lengths": "lengths", "outgoing_ids": "ids", "places": "id_weights"},
)
def route(
    context: StepContext, lengths: Tensor, ids: Tensor, id_weights: Tensor | None, counts: Tensor
) -> tuple[Any, ...]:
    """Sort the batch's ids by the worker that holds their rows."""
    return context.tables.route(lengths, ids, id_weights, counts)


@stage(
    writes=["incoming_lengths", "sizes", "row_counts"],
    on_host=["counts"],
    views={"incoming_lengths": "outgoing_lengths"},
    collective=True,
)
def exchange_lengths(
    context: StepContext, outgoing_lengths: Tensor, distinct: list[UniqueIds], counts: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Tell each worker how many ids it will get. The sizes split the later exchanges."""
    return context.tables.exchange_lengths(outgoing_lengths, distinct, counts)


@stage(
    writes=["bags"],
    on_host=["sizes", "row_counts"],
    changes=[DIRTY_ROWS],
    views={"bags": "outgoing_ids"},
    collective=True,
)
def exchange_ids(
    context: StepContext,
    outgoing_ids: Tensor,
    incoming_lengths: Tensor,
    sizes: Tensor,
    distinct: list[UniqueIds],
    row_counts: Tensor | None,
) -> list[Bags]:
    return context.tables.exchange_ids(
        outgoing_ids, incoming_lengths, sizes, distinct, row_counts, training=context.training
    )


@stage(
    writes=["pooled", "rows", "tapes", "replicated", "replica_tapes"],
    uses=[SHARDS, REPLICAS],
    views={"tapes": "bags", "replica_tapes": "replica_bags"},
)
def look_up(context: StepContext, bags: list[Bags], replica_bags: list[Bags]) -> tuple[Any, ...]:
    return context.tables.look_up(bags, replica_bags)


@stage(
    writes=["received", "received_rows"],
    on_host=["row_counts"],
    views={"received": "pooled", "received_rows": "rows"},
    collective=True,
)
def exchange_embeddings(
    context: StepContext, pooled: Tensor, rows: list[Tensor], row_counts: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    return context.tables.exchange_embeddings(pooled, rows, row_counts)


@stage(writes=["embeddings", "sequences"], on_host=["row_counts"], views={"embeddings": "received"})
def merge(
    context: StepContext,
    received: Tensor,
    received_rows: Tensor | None,
    replicated: list[Tensor],
    divisor: Tensor | None,
    places: list[list[InverseIndices]],
    row_counts: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """Return the pooled features [batch, pooled width], and each sequence [batch, length, dim]."""
    return context.tables.merge(received, received_rows, replicated, divisor, places, row_counts)


@stage(
    name="dense",
    writes=["logits", "gradient", "sequence_gradients", "weight_gradient"],
    uses=[DENSE_WEIGHTS],
)
def forward_backward(
    context: StepContext,
    dense: Tensor,
    embeddings: Tensor,
    sequences: list[Tensor],
    sequence_lengths: list[Tensor],
    labels: Tensor,
    sample_weights: Tensor,
) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
    return context.dense.forward_backward(
        dense, embeddings, sequences, sequence_lengths, labels, sample_weights
    )


@stage(name="dense", writes=["logits"], uses=[DENSE_WEIGHTS])
def score(
    context: StepContext,
    dense: Tensor,
    embeddings: Tensor,
    sequences: list[Tensor],
    sequence_lengths: list[Tensor],
) -> Tensor:
    return context.dense.score(dense, embeddings, sequences, sequence_lengths)


@stage(
    writes=["shard_gradient", "row_gradients", "replica_gradients"],
    on_host=["row_counts"],
    views={"shard_gradient": "gradient"},
    collective=True,
)
def exchange_gradients(
    context: StepContext,
    gradient: Tensor,
    sequence_gradients: list[Tensor],
    divisor: Tensor | None,
    places: list[list[InverseIndices]],
    replica_bags: list[Bags],
    row_counts: Tensor | None,
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    return context.tables.exchange_gradients(
        gradient, sequence_gradients, divisor, places, replica_bags, row_counts
    )


@stage(writes=["sorted_tapes"], views={"sorted_tapes": "tapes"})
def sort_ids(context: StepContext, tapes: list[LookupContext]) -> list[LookupContext]:
    """Order the ids for the update. This needs no gradient, so it overlaps the dense pass."""
    return context.tables.sort_ids(tapes)


@stage(changes=[SHARDS])
def update_shards(
    context: StepContext,
    sorted_tapes: list[LookupContext],
    shard_gradient: Tensor,
    row_gradients: list[Tensor],
) -> None:
    context.tables.update_shards(sorted_tapes, shard_gradient, row_gradients)


@stage(changes=[REPLICAS], collective=True)
def update_replicas(
    context: StepContext,
    replica_bags: list[Bags],
    replica_tapes: list[Tensor],
    replica_gradients: list[Tensor],
) -> None:
    context.tables.update_replicas(replica_bags, replica_tapes, replica_gradients)


@stage(
    writes=["summed_gradient"],
    changes=["weight_gradient"],
    views={"summed_gradient": "weight_gradient"},
    collective=True,
)
def all_reduce(context: StepContext, weight_gradient: Tensor) -> Tensor:
    return context.dense.all_reduce(weight_gradient)


@stage(changes=[DENSE_WEIGHTS])
def update_dense(context: StepContext, summed_gradient: Tensor) -> None:
    context.dense.update(summed_gradient)


@stage(writes=["host_logits"])
def copy_out(context: StepContext, logits: Tensor) -> Tensor:
    return logits.to("cpu", non_blocking=True, copy=True)


_FORWARD = (
    read,
    copy_in,
    route,
    exchange_lengths,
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
