"""Feeds a scorer from pieces of input, and returns its predictions or its metrics.

Threads encode the pieces and collate them into batches, ahead of the scorer and in order.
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
from trainer.data.loader.collate import collate_ahead
from trainer.data.loader.prefetch import prefetch
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.inference.columns import scores_schema
from trainer.inference.scorer import Scorer
from trainer.monitoring.meter import Meter, Report
from trainer.tasks.build import build_task

OUTPUT_ROWS = 2**16  # in each record batch of predictions
# A user's model may squeeze a batch of one into another shape.
MIN_BATCH = 2


def predict(scorer: Scorer, encoder: Encoder, pieces: Iterable[Piece]) -> Iterator[pa.RecordBatch]:
    """Yield the kept columns and the scores, in the input's order."""
    task = build_task(scorer.saved.config.data)
    kept = deque[list[pa.Array]]()  # the kept columns of each batch in flight
    schema = scores_schema(encoder, task)

    def keep(samples: pa.RecordBatch) -> pa.RecordBatch:
        kept.append([samples[f"kept{n}"] for n in range(len(encoder.kept))])
        return samples

    def scored() -> Iterator[pa.RecordBatch]:
        for batch, logits in _logits(scorer, map(keep, _samples(scorer, pieces))):
            scores = task.scores(logits[: int(batch.real)])
            yield pa.record_batch([*kept.popleft(), *scores], schema=schema)

    return rebatch(scored(), OUTPUT_ROWS)


def checked_metrics(report: Report, data: DataConfig) -> dict[str, Any]:
    """Return a report's metrics, unless some logit was not finite."""
    if report.diverged_at is not None:
        raise UserError(
            "Some logits are not finite, so there are no metrics. Look for huge or infinite dense "
            "values."
        )
    return report.metrics(data.label)


def evaluate(scorer: Scorer, data: DataConfig, pieces: Iterable[Piece]) -> Report:
    """Score labelled samples. Reports on several shares of the input can be added up."""
    weighted = bool(data.sample_weight)
    meter = Meter(build_task(data), torch.device("cpu"), training=False, weighted=weighted)
    step = scorer.saved.manifest.step
    for batch, logits in _logits(scorer, _samples(scorer, pieces)):
        meter.add(step, batch, logits)
    return meter.report(step).result()


def _samples(scorer: Scorer, pieces: Iterable[Piece]) -> Iterator[pa.RecordBatch]:
    """Return each batch's samples, which threads encode ahead."""
    return rebatch(prefetch(pieces, "encode"), scorer.batch_size)


def _logits(scorer: Scorer, samples: Iterable[pa.RecordBatch]) -> Iterator[tuple[Batch, Tensor]]:
    """Score each batch of samples, padded to the size of the scorer's graph if it has one."""
    batches = collate_ahead(
        ([part] for part in samples),
        min_size=scorer.dense.batch_size or MIN_BATCH,
        scaling=scorer.saved.manifest.scaling,
        pinned=scorer.device.type != "cpu",
    )
    return scorer.logits(batches)
