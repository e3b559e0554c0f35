"""Feeds a scorer from records, and returns its predictions or its metrics.

`samples` are always those of an encoder that packs. Threads collate them ahead of the scorer.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from trainer.core.errors import UserError
from trainer.data.batch import Batch
from trainer.data.config import DataConfig
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.loader.collate import Uncollated, collate_ahead
from trainer.data.records.collation import Collator
from trainer.data.records.records import RecordReader
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.keyed.stats import IdCounts
from trainer.inference.inputs.columns import output_schema
from trainer.inference.scorer import Scorer
from trainer.inference.slices import SliceMeter, Slices, Slicing
from trainer.models.towers import Tower
from trainer.monitoring.meter import Meter, Report
from trainer.tasks.build import build_task

# A user's model may squeeze a batch of one into another shape.
MIN_BATCH = 2

Samples = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class Evaluation:
    """The outcome of scoring labelled samples. Those of an input's shares add up with `+`."""

    report: Report
    slices: Slices | None

    def __add__(self, other: "Evaluation") -> "Evaluation":
        slices = self.slices + other.slices if self.slices and other.slices else None
        return Evaluation(self.report + other.report, slices)

    def metrics(self, data: DataConfig) -> dict[str, Any]:
        whole = checked_metrics(self.report, data)
        return whole | (self.slices.metrics(data.label) if self.slices else {})


def predict(
    scorer: Scorer, encoder: Encoder, samples: Samples, counts: IdCounts | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the kept columns and the scores of each batch, in the samples' order.

    The ids of keyed tables are added to the `counts`.
    """
    task = build_task(scorer.saved.config)
    schema = output_schema(encoder, task.score_fields)
    for batch, logits, kept in score_with_columns(scorer, encoder, samples, counts or IdCounts()):
        yield pa.record_batch([*kept, *task.scores(logits[: batch.real])], schema=schema)


def checked_metrics(report: Report, data: DataConfig) -> dict[str, Any]:
    """Return a report's metrics, unless some logit was not finite."""
    if report.diverged_at is not None:
        raise UserError(
            "Some logits are not finite, so there are no metrics. Look for huge or infinite dense "
            "values."
        )
    return report.evaluated(data.label)


def evaluate(
    scorer: Scorer,
    data: DataConfig,
    encoder: Encoder,
    samples: Samples,
    slicing: Slicing | None = None,
) -> Evaluation:
    """Score labelled samples. With `slicing`, the encoder reads the columns to slice by."""
    meter = new_meter(scorer, data)
    step = scorer.saved.manifest.step
    measure = partial(meter.measure, step)
    sliced = slicing and SliceMeter(slicing, [name for name, _ in encoder.by], scorer, measure)
    for batch, logits, kept in score_with_columns(scorer, encoder, samples, meter.ids):
        scored = meter.add(step, batch, logits)
        if sliced:
            sliced.add(batch, scored, kept)
    return Evaluation(meter.report(step).result(), sliced.slices() if sliced else None)


def new_meter(scorer: Scorer, data: DataConfig) -> Meter:
    task = build_task(scorer.saved.config)
    return Meter(
        task,
        torch.device("cpu"),
        training=False,
        weighted=bool(data.sample_weight),
        own_columns=scorer.dense.own_columns,
    )


def batches(scorer: Scorer, encoder: Encoder, samples: Samples) -> Iterator[Batch]:
    """Collate the samples, padded to the size of the scorer's graph if it has one."""
    reader = RecordReader(samples)
    parts = iter(lambda: reader.read(scorer.batch_size) or None, None)
    uncollated = (Uncollated(records, [len(records)]) for records in parts)
    pinned = scorer.device.type != "cpu"
    collator = Collator(encoder.layout, scorer.saved.manifest.scaling, pinned)
    return collate_ahead(uncollated, collator, scorer.dense.batch_size or MIN_BATCH)


def score(
    scorer: Scorer, collated: Iterable[Batch], counts: IdCounts, tower: Tower | None = None
) -> Iterator[tuple[Batch, Tensor]]:
    """Yield each batch, now with rows for keys, and its logits. Its ids are added to `counts`."""
    return scorer.logits((scorer.keys.translate(batch, counts) for batch in collated), tower)


def score_with_columns(
    scorer: Scorer, encoder: Encoder, samples: Samples, counts: IdCounts, tower: Tower | None = None
) -> Iterator[tuple[Batch, Tensor, list[pa.Array]]]:
    """Score the samples, and yield each batch with its logits and its other columns."""
    has_columns = bool(encoder.kept or encoder.by)
    unscored = deque[pa.RecordBatch]()  # the kept columns of the samples in flight

    def keep(piece: pa.RecordBatch) -> pa.RecordBatch:
        if has_columns:
            unscored.append(piece.remove_column(0))
        return piece

    # It is advanced only for rows that were read, so the queue runs empty only at the end.
    kept = rebatch(iter(lambda: unscored.popleft() if unscored else None, None), scorer.batch_size)
    collated = batches(scorer, encoder, map(keep, samples))
    for batch, logits in score(scorer, collated, counts, tower):
        yield batch, logits, next(kept).columns if has_columns else []
