"""The stages of a step: what each declares, and the function that does it.

No stage knows about streams. The shared state is `reader`, `shards`, `replicas` and the dense
`weights`, each with its optimizer's, and the shards' `stamps`. Tiers add the caches' `directories`
and the `host` and `disk` stores.

Bags that their shard sums travel as `pooled`. Unpooled tables send their `distinct` ids and get
`rows`, which the merge lays out by their `places`. A run without such tables leaves those empty.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.embeddings.sharding.collection import ShardedEmbeddings
from trainer.embeddings.storage.disk import Fetched
from trainer.embeddings.storage.slots import Moves
from trainer.pipeline.clock import now
from trainer.pipeline.stage import Stage
from trainer.training.dense import Dense

RESULTS = ("batch", "host_logits")

# Most views arise on a lone worker, whose exchanges hand on what they were given.
# fmt: off
_FORWARD = (
    Stage.of("read", "-> batch counts", changes="reader", views={"counts": "batch"}),
    Stage.of("copy_in", "batch -> dense labels sample_weights lengths ids id_weights"),
    Stage.of("route", "lengths ids id_weights counts -> outgoing_lengths outgoing_ids "
                      "replica_bags divisor distinct places sequence_lengths",
             on_host="counts",
             views={"outgoing_lengths": "lengths", "outgoing_ids": "ids", "places": "id_weights"}),
    Stage.of("exchange_lengths",
             "outgoing_lengths distinct counts -> incoming_lengths sizes row_counts",
             on_host="counts", views={"incoming_lengths": "outgoing_lengths"}, collective=True),
    Stage.of("exchange_ids", "outgoing_ids incoming_lengths sizes distinct row_counts -> bags",
             on_host="sizes row_counts", changes="stamps", views={"bags": "outgoing_ids"},
             collective=True),
    Stage.of("look_up", "bags replica_bags -> pooled rows tapes replicated replica_tapes",
             uses="shards replicas", views={"tapes": "bags", "replica_tapes": "replica_bags"}),
    Stage.of("exchange_embeddings", "pooled rows row_counts -> received received_rows",
             on_host="row_counts", views={"received": "pooled", "received_rows": "rows"},
             collective=True),
    Stage.of("merge", "received received_rows replicated divisor places row_counts -> "
                      "embeddings sequences",
             on_host="row_counts", views={"embeddings": "received"}),
    Stage.of("copy_out", "logits -> host_logits"),
)

_INPUTS = "dense embeddings sequences sequence_lengths"

TRAINING: tuple[Stage, ...] = (
    *_FORWARD,
    Stage.of("dense", f"{_INPUTS} labels sample_weights -> "
                      "logits gradient sequence_gradients weight_gradient",
             uses="weights"),
    Stage.of("exchange_gradients",
             "gradient sequence_gradients divisor places replica_bags row_counts -> "
             "shard_gradient row_gradients replica_gradients",
             on_host="row_counts", views={"shard_gradient": "gradient"}, collective=True),
    Stage.of("sort_ids", "tapes -> sorted_tapes", views={"sorted_tapes": "tapes"}),
    Stage.of("update_shards", "sorted_tapes shard_gradient row_gradients ->", changes="shards"),
    Stage.of("update_replicas", "replica_bags replica_tapes replica_gradients ->",
             changes="replicas", collective=True),
    Stage.of("all_reduce", "weight_gradient -> summed_gradient", changes="weight_gradient",
             views={"summed_gradient": "weight_gradient"}, collective=True),
    Stage.of("update_dense", "summed_gradient ->", changes="weights"),
)

EVALUATION = (*_FORWARD, Stage.of("dense", f"{_INPUTS} -> logits", uses="weights"))
# fmt: on


def with_tier_stages(stages: tuple[Stage, ...], hold: int, disk: bool) -> tuple[Stage, ...]:
    """Look up slots in place of rows. A batch holds its `slots` until its update is done.

    The scratch pad serves two batches at a time. A batch takes `stored_rows` when it needs the
    store to be up to date, which the batch before holds up until its own rows are written back.
    """

    def on_slots(stage: Stage) -> Stage:
        if stage.name == "look_up":
            views = tuple((dict(stage.views) | {"tapes": "slot_bags"}).items())
            stage = replace(stage, reads=("slot_bags", "replica_bags"), views=views)
        touches_shards = "shards" in stage.uses + stage.changes
        return replace(stage, holds=("slots",)) if touches_shards else stage

    # fmt: off
    added = [
        Stage.of("start_clock", "-> idle_at"),
        Stage.of("assign", "bags -> slot_bags moves",
                 changes="directories", views={"slot_bags": "bags"}),
    ]
    added += [
        Stage.of("find", "moves -> found", uses="disk", takes={"scratch_pad": 2}),
        Stage.of("read_ahead", "found -> bytes_read", holds="scratch_pad"),
        Stage.of("fetch", "found bytes_read -> fetched", uses="disk", views={"fetched": "found"},
                 takes={"stored_rows": 1}, holds="scratch_pad"),
        Stage.of("swap", "moves fetched -> ready_at swapped evicted", changes="host",
                 views={"evicted": "fetched"}, takes={"slots": hold}, holds="scratch_pad"),
        Stage.of("write_back", "evicted -> on_disk", changes="disk",
                 holds="scratch_pad stored_rows"),
    ] if disk else [
        Stage.of("swap", "moves -> ready_at swapped", changes="host", takes={"slots": hold}),
    ]
    # fmt: on
    return (*map(on_slots, stages), *added)


def tier_results(disk: bool) -> tuple[str, ...]:
    return (*RESULTS, "idle_at", "ready_at", "swapped", *["on_disk"] * disk)


def stage_functions(
    batches: Iterator[Batch],
    tables: ShardedEmbeddings,
    dense: Dense,
    device: torch.device,
    *,
    training: bool,
) -> dict[str, Callable[..., Any]]:
    def read() -> tuple[Batch, Tensor]:
        batch = next(batches)
        return batch, batch.counts

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True, copy=True)

    def copy_in(batch: Batch) -> list[Tensor | None]:
        samples = map(copy, (batch.dense, batch.labels, batch.sample_weights, batch.lengths))
        id_weights = None if batch.id_weights is None else copy(batch.id_weights)
        return [*samples, copy(batch.ids).long(), id_weights]

    def copy_out(logits: Tensor) -> Tensor:
        return logits.to("cpu", non_blocking=True, copy=True)

    def swap(moves: list[Moves], *fetched: list[Fetched]) -> tuple[Any, ...]:
        swapped = tables.caches.swap(moves, *fetched)
        return now(device), swapped, *fetched

    return {
        "read": read,
        "copy_in": copy_in,
        "route": tables.route,
        "exchange_lengths": tables.exchange_lengths,
        "exchange_ids": partial(tables.exchange_ids, training=training),
        "start_clock": partial(now, device),
        "assign": partial(tables.caches.assign, training=training),
        "find": tables.caches.find,
        "read_ahead": tables.caches.read_ahead,
        "fetch": tables.caches.fetch,
        "swap": swap,
        "write_back": tables.caches.write_back,
        "look_up": tables.look_up,
        "exchange_embeddings": tables.exchange_embeddings,
        "merge": tables.merge,
        "dense": dense.forward_backward if training else dense.score,
        "exchange_gradients": tables.exchange_gradients,
        "sort_ids": tables.sort_ids,
        "update_shards": tables.update_shards,
        "update_replicas": tables.update_replicas,
        "all_reduce": dense.all_reduce,
        "update_dense": dense.update,
        "copy_out": copy_out,
    }
