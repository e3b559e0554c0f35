"""A scorer's stages and their schedule, for the executor that also runs training.

A source is whatever holds some of the tables: `host`, `disk`, or `device0` onwards. Each has three
stages of its own, which bring it its ids, look them up, and send the embeddings to its columns of
the model's input on the first device.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.inference.dense import DenseModel
from trainer.inference.embeddings.all_to_one import AllToOne
from trainer.inference.embeddings.source import EmbeddingSource
from trainer.models.towers import Tower
from trainer.ops.gather import length_mask, pad_sequences
from trainer.ops.jagged import SparseFeatures
from trainer.pipeline.schedule import HOST, LaneKind, LaneSpec, Row, Schedule
from trainer.pipeline.stage import Stage, State, stage

DENSE_WEIGHTS = State("weights")

# What the caller gets from each batch.
RESULTS = ("batch", "host_logits")

# The merged input is allocated on a lane of its own, so that a source which waits for it waits for
# nothing else.
ALLOCATION = LaneSpec("allocation", LaneKind.STREAM)
COPY = LaneSpec("copy", LaneKind.STREAM)
COMPUTE = LaneSpec("compute", LaneKind.STREAM)


@dataclass(frozen=True)
class ScoringContext:
    """What a scorer's stages work on."""

    batches: deque[Batch]  # those that the pipeline has yet to read
    sources: Mapping[str, EmbeddingSource]
    merge: AllToOne
    dense: DenseModel
    sequence_features: Sequence[int]  # their indices in the config
    times: Mapping[int, int]  # the max_length of each list of times, by its index in a batch
    device: torch.device  # the dense model's
    tower: Tower | None  # whose vectors take the place of the logits


@stage(writes=["batch"], loads_data=True)
def read(context: ScoringContext) -> Batch:
    return context.batches.popleft()


@stage(writes=["dense", "lengths", "labelled"], on_host=["batch"])
def copy_in(context: ScoringContext, batch: Batch) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Return the dense features [batch, dense width], and each sequence's lengths [batch].

    The lengths are followed by any times [batch, max_length]. The labels and the sample weights
    come only if the model's own metrics need them.
    """

    def copied(values: Tensor) -> Tensor:
        return values.to(context.device, non_blocking=True, copy=True)

    lengths = [copied(batch.lengths[n]).long() for n in context.sequence_features]
    for n, max_length in context.times.items():
        sizes, seconds = map(torch.from_numpy, batch.bags(n))
        lengths.append(copied(pad_sequences(seconds, length_mask(sizes, max_length), 0)))
    is_measured = context.dense.own_columns and batch.layout.labels
    labelled = [copied(batch.labels), copied(batch.sample_weights)] if is_measured else []
    return copied(batch.dense), lengths, labelled


@stage(name="dense", writes=["logits"], uses=[DENSE_WEIGHTS])
def score(
    context: ScoringContext,
    dense: Tensor,
    merged: list[Tensor],
    lengths: list[Tensor],
    labelled: list[Tensor],
) -> Tensor:
    return context.dense.logits(dense, merged, lengths, labelled, context.tower)


@stage(writes=["host_logits"])
def copy_out(context: ScoringContext, logits: Tensor) -> Tensor:
    return logits.to("cpu", non_blocking=True, copy=True)


def stages(sources: Sequence[str]) -> tuple[Stage, ...]:
    """Return all stages of a scorer with these sources, which are in the order of its merge."""
    parts = {f"targets_{source}": "merged" for source in sources}

    @stage(writes=["merged", *parts], on_host=["batch"], parts=parts)
    def allocate(context: ScoringContext, batch: Batch) -> tuple[Any, ...]:
        return context.merge.allocate(batch.layout.samples)

    declared = [read, allocate, copy_in, score, copy_out]
    for index, source in enumerate(sources):
        declared += _source_stages(index, source)
    return tuple(declared)


def _source_stages(index: int, source: str) -> list[Stage]:
    ids = f"ids_{source}"
    found = f"found_{source}"
    views = f"targets_{source}"
    tables = State(f"tables_{source}")

    @stage(name=f"copy_in_{source}", writes=[ids], on_host=["batch"], views={ids: "batch"})
    def copy_ids(context: ScoringContext, batch: Batch) -> list[SparseFeatures]:
        return context.sources[source].copy_in(batch)

    @stage(name=f"look_up_{source}", reads=[ids], writes=[found], uses=[tables])
    def look_up(context: ScoringContext, inputs: list[SparseFeatures]) -> list[Tensor]:
        return context.sources[source].look_up(inputs, pinned=context.device.type != "cpu")

    @stage(name=f"send_{source}", reads=[found, views], changes=[views])
    def send(context: ScoringContext, embeddings: list[Tensor], targets: list[Tensor]) -> None:
        context.merge.send(index, embeddings, targets)

    return [copy_ids, look_up, send]


def schedule(sources: Sequence[str]) -> Schedule:
    """Return the schedule in which later batches are looked up and sent during a dense pass.

    Threads look up the tables in RAM and on disk. A stream cannot wait for a thread, so the host
    does that for it. Those threads therefore work a batch further ahead, and what they find is
    sent last, when the host has nothing else left to issue.
    """
    rows = [Row("read", 2, HOST), Row("allocate", 2, ALLOCATION), Row("copy_in", 2, COPY)]
    late_sends = []
    for source in sources:
        on_thread = source in ("host", "disk")
        device = 0 if on_thread else int(source.removeprefix("device"))
        kind = LaneKind.THREAD if on_thread else LaneKind.STREAM
        tables = LaneSpec(f"{source} tables", kind, device)
        copy = LaneSpec(f"{source} copy", LaneKind.STREAM, device)
        if on_thread:
            rows += [Row(f"copy_in_{source}", 2, tables), Row(f"look_up_{source}", 2, tables)]
            late_sends.append(Row(f"send_{source}", 0, copy))
        else:
            rows += [
                Row(f"copy_in_{source}", 2, copy),
                Row(f"look_up_{source}", 1, tables),
                Row(f"send_{source}", 1, tables),
            ]
    return (*rows, *late_sends, Row("dense", 0, COMPUTE), Row("copy_out", 0, COMPUTE))
