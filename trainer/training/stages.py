"""The stages of a training step and of an evaluation, each declared above its function.

A function's parameters name the buffers that it reads; `trainer.pipeline.stage.stage` explains the
rest of a declaration. No stage knows about streams: `schedules` says when and where each runs.

The tables' stages call `ShardedEmbeddings`, and most of their buffers are lists with an item for
each of its shardings. Most views arise on a lone worker, whose exchanges hand on what they get.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.embeddings.sharding.collection import (
    AllBags,
    Contexts,
    GroupTensors,
    LookedUp,
    Routed,
    Routes,
    ShardedEmbeddings,
    Sizes,
)
from trainer.ops.jagged import SparseFeatures
from trainer.pipeline.stage import State, stage
from trainer.training.dense import Dense

DATA_READER = State("reader")
DIRTY_ROWS = State("dirty_rows")  # which of the shards' rows the next checkpoint must save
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


_INPUTS = ("dense", "labels", "sample_weights", "features")


@stage(writes=["inputs", *_INPUTS], views=dict.fromkeys(_INPUTS, "inputs"))
def copy_in(
    context: StepContext, batch: Batch
) -> tuple[Tensor, Tensor, Tensor, Tensor, SparseFeatures]:
    """Bring the batch to the device in one copy, of which the other buffers are views."""
    there = batch.copied_to(context.device)
    features = SparseFeatures(there.lengths, there.ids.long(), there.id_weights)
    return there.buffer, there.dense, there.labels, there.sample_weights, features


@stage(
    writes=["routes", "divisor", "sequence_lengths"],
    on_host=["counts"],
    views={"routes": "features"},
)
def route(context: StepContext, features: SparseFeatures, counts: Tensor) -> Routed:
    """Sort the batch's ids by the worker that holds their rows."""
    return context.tables.route(features, counts)


@stage(writes=["sizes"], on_host=["counts"], views={"sizes": "routes"}, collective=True)
def exchange_lengths(context: StepContext, routes: Routes, counts: Tensor) -> Sizes:
    """Tell each worker how many ids it will get. The sizes split the later exchanges."""
    return context.tables.sizes_dist(routes, counts)


@stage(
    writes=["bags"],
    on_host=["sizes"],
    changes=[DIRTY_ROWS],
    views={"bags": "routes"},
    collective=True,
)
def exchange_ids(context: StepContext, routes: Routes, sizes: Sizes) -> AllBags:
    return context.tables.input_dist(routes, sizes, training=context.training)


@stage(writes=["sums", "rows", "lookups"], uses=[SHARDS, REPLICAS], views={"lookups": "bags"})
def look_up(context: StepContext, bags: AllBags) -> LookedUp:
    """Return the pooled tables' sums, the unpooled ones' rows, and what their update will need."""
    return context.tables.lookup(bags)


@stage(
    writes=["received_sums", "received_rows"],
    on_host=["sizes"],
    views={"received_sums": "sums", "received_rows": "rows"},
    collective=True,
)
def exchange_embeddings(
    context: StepContext, sums: GroupTensors, rows: GroupTensors, sizes: Sizes
) -> tuple[list[Tensor], list[Tensor]]:
    return context.tables.output_dist(sums, rows, sizes)


@stage(writes=["embeddings", "sequences"], on_host=["sizes"], views={"embeddings": "received_sums"})
def merge(
    context: StepContext,
    received_sums: list[Tensor],
    received_rows: list[Tensor],
    routes: Routes,
    sizes: Sizes,
    divisor: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """Return the pooled features [batch, pooled width], and each sequence [batch, length, dim]."""
    return context.tables.merge(received_sums, received_rows, routes, sizes, divisor)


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
    writes=["table_gradients"],
    on_host=["sizes"],
    views={"table_gradients": "gradient"},
    collective=True,
)
def exchange_gradients(
    context: StepContext,
    gradient: Tensor,
    sequence_gradients: list[Tensor],
    routes: Routes,
    sizes: Sizes,
    divisor: Tensor | None,
) -> GroupTensors:
    return context.tables.gradient_dist(gradient, sequence_gradients, routes, sizes, divisor)


@stage(writes=["sorted_lookups"], views={"sorted_lookups": "lookups"})
def sort_ids(context: StepContext, lookups: Contexts) -> Contexts:
    """Order the ids for the update. This needs no gradient, so it overlaps the dense pass."""
    return context.tables.sort(lookups)


@stage(changes=[SHARDS])
def update_shards(
    context: StepContext, sorted_lookups: Contexts, table_gradients: GroupTensors
) -> None:
    context.tables.update_shards(sorted_lookups, table_gradients)


@stage(changes=[REPLICAS], collective=True)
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
