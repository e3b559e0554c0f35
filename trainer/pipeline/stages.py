"""The stages of a step, and what each reads and writes. No stage knows about streams."""

from collections.abc import Iterator

import torch
from torch import Tensor

from trainer.data.reader import Batch
from trainer.dense import Dense
from trainer.embeddings.sharded import ShardedEmbeddings
from trainer.pipeline.tasks import Stage


def forward_stages(
    batches: Iterator[Batch], tables: ShardedEmbeddings, device: torch.device
) -> list[Stage]:
    def read() -> tuple[Batch, Tensor]:
        batch = next(batches)
        return batch, batch.counts

    def copy_in(batch: Batch) -> list[Tensor]:
        wanted = (batch.dense, batch.labels, batch.mask, batch.lengths, batch.ids)
        return [tensor.to(device, non_blocking=True) for tensor in wanted]

    def copy_out(logits: Tensor) -> Tensor:
        return logits.to("cpu", non_blocking=True)

    # fmt: off
    return [
        Stage.of("read", read, "-> batch counts", changes="reader"),
        Stage.of("copy_in", copy_in, "batch -> dense labels mask lengths ids"),
        Stage.of("route", tables.route,
                 "lengths ids counts -> outgoing_lengths outgoing_ids replica_bags divisor"),
        Stage.of("exchange_lengths", tables.exchange_lengths,
                 "outgoing_lengths counts -> incoming_lengths sizes"),
        Stage.of("exchange_ids", tables.exchange_ids,
                 "outgoing_ids incoming_lengths sizes -> bags", on_host="sizes"),
        Stage.of("look_up", tables.look_up,
                 "bags replica_bags -> pooled replica_pooled", uses="shards replicas"),
        Stage.of("exchange_embeddings", tables.exchange_embeddings, "pooled -> received"),
        Stage.of("merge", tables.merge, "received replica_pooled divisor -> embeddings"),
        Stage.of("copy_out", copy_out, "logits -> host_logits"),
    ]
    # fmt: on


def training_stages(tables: ShardedEmbeddings, dense: Dense) -> list[Stage]:
    # fmt: off
    return [
        Stage.of("dense", dense.forward_backward, "dense embeddings labels mask -> logits gradient",
                 uses="weights", changes="gradients"),
        Stage.of("exchange_gradients", tables.exchange_gradients,
                 "gradient divisor -> shard_gradient replica_gradient"),
        Stage.of("update_shards", tables.update_shards, "pooled shard_gradient ->",
                 changes="shards"),
        Stage.of("update_replicas", tables.update_replicas,
                 "replica_bags replica_pooled replica_gradient ->", changes="replicas"),
        Stage.of("all_reduce", dense.all_reduce, "->", changes="gradients"),
        Stage.of("update_dense", dense.update, "->", uses="gradients", changes="weights"),
    ]
    # fmt: on


def evaluation_stages(dense: Dense) -> list[Stage]:
    return [Stage.of("dense", dense.forward, "dense embeddings -> logits", uses="weights")]
