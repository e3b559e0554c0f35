"""Feeds a scorer from records, and returns its predictions or its metrics.

`samples` are always those of an encoder that packs. Threads collate them ahead of the scorer.
"""

from collections import deque
from collections.abc import Iterable, Iterator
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
from trainer.inference.columns import scores_schema
from trainer.inference.scorer import Scorer
from trainer.monitoring.meter import Meter, Report
from trainer.tasks.build import build_task

# A user's model may squeeze a batch of one into another shape.
MIN_BATCH = 2

Samples = Iterable[pa.RecordBatch]


def predict(
    scorer: Scorer, encoder: Encoder, samples: Samples, counts: IdCounts | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the kept columns and the scores of each batch, in the samples' order.

    The ids of keyed tables are added to the `counts`.
    """
    task = build_task(scorer.saved.config)
    schema = scores_schema(encoder, task)
    unscored = deque[pa.RecordBatch]()  # the kept columns of the samples in flight

    def keep(piece: pa.RecordBatch) -> pa.RecordBatch:
        if encoder.kept:
            unscored.append(piece.remove_column(0))
        return piece

    # It is advanced only for rows that were read, so the queue runs empty only at the end.
    kept = rebatch(iter(lambda: unscored.popleft() if unscored else None, None), scorer.batch_size)
    for batch, logits in _logits(scorer, encoder, map(keep, samples), counts or IdCounts()):
        scores = task.scores(logits[: batch.real])
        columns = next(kept).columns if encoder.kept else []
        yield pa.record_batch([*columns, *scores], schema=schema)


def checked_metrics(report: Report, data: DataConfig) -> dict[str, Any]:
    """Return a report's metrics, unless some logit was not finite."""
    if report.diverged_at is not None:
        raise UserError(
            "Some logits are not finite, so there are no metrics. Look for huge or infinite dense "
            "values."
        )
    return report.evaluated(data.label)


def evaluate(scorer: Scorer, data: DataConfig, encoder: Encoder, samples: Samples) -> Report:
    """Score labelled samples. Reports on several shares of the input can be added up."""
    weighted = bool(data.sample_weight)
    task = build_task(scorer.saved.config)
    meter = Meter(task, torch.device("cpu"), training=False, weighted=weighted)
    step = scorer.saved.manifest.step
    for batch, logits in _logits(scorer, encoder, samples, meter.ids):
        meter.add(step, batch, logits)
    return meter.report(step).result()


def _logits(
    scorer: Scorer, encoder: Encoder, samples: Samples, counts: IdCounts
) -> Iterator[tuple[Batch, Tensor]]:
    """Score each batch of samples, padded to the size of the scorer's graph if it has one."""
    reader = RecordReader(samples)
    parts = iter(lambda: reader.read(scorer.batch_size) or None, None)
    batches = (Uncollated(records, [len(records)]) for records in parts)
    pinned = scorer.device.type != "cpu"
    collator = Collator(encoder.layout, scorer.saved.manifest.scaling, pinned)
    collated = collate_ahead(batches, collator, scorer.dense.batch_size or MIN_BATCH)
    return scorer.logits(scorer.keys.translate(batch, counts) for batch in collated)
