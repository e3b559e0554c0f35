"""Feeds a retrieval model's query tower, and returns each row's best items or the metrics.

A search is a pass over all items, so the queries of many batches collect into a round for each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.config import DataConfig
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.keyed.stats import IdCounts
from trainer.inference import feed
from trainer.inference.inputs.columns import list_fields, output_schema
from trainer.inference.items import Items
from trainer.inference.lists import best_items
from trainer.inference.scorer import Scorer
from trainer.inference.slices import SliceMeter, Slicing
from trainer.monitoring.meter import Report
from trainer.tasks.head import Scored, joined
from trainer.tasks.retrieval.evaluator import EvaluationQueries, RetrievalEvaluator
from trainer.tasks.retrieval.index import ROUND_QUERIES
from trainer.tasks.retrieval.metrics import RANKERS, Ranked, RetrievalMetricState

ROUND_BYTES = 2**26  # of a round's batches, which long histories make large
ROUND_SCORES = 2**34  # a scorer that searches for longer may be taken to have stalled


@dataclass(frozen=True)
class _Part:
    """One batch of a round."""

    batch: Batch
    vectors: Tensor  # [real samples, width]
    columns: list[pa.Array]  # those to keep, or to slice by

    @classmethod
    def of(cls, batch: Batch, padded: Tensor, columns: list[pa.Array]) -> Self:
        return cls(batch, padded[: batch.real], columns)


def recommend(
    scorer: Scorer,
    items: Items,
    encoder: Encoder,
    samples: feed.Samples,
    top: int,
    counts: IdCounts | None = None,
) -> Iterator[pa.RecordBatch]:
    """Yield each sample's kept columns, its `top` items and their scores, in the samples' order.

    Seen items are left out if the encoder carries them. Keyed ids are added to the `counts`.
    """
    catalogue = items.catalogue
    schema = output_schema(encoder, list_fields(catalogue.ids))
    seen_index = encoder.index_of("seen")
    for parts in _rounds(scorer, items, encoder, samples, counts or IdCounts()):
        vectors = torch.cat([part.vectors for part in parts])
        seen = None
        if seen_index is not None:
            lengths, keys = zip(*(part.batch.bags(seen_index) for part in parts), strict=True)
            real = [x[: part.batch.real] for x, part in zip(lengths, parts, strict=True)]
            seen = np.r_[0, np.concatenate(real).cumsum()], catalogue.find(np.concatenate(keys))
        kept = [pa.concat_arrays(x) for x in zip(*(part.columns for part in parts), strict=True)]
        for rows, lists in best_items(items.index, catalogue.ids, vectors, seen, top):
            yield pa.record_batch([*(x[rows] for x in kept), *lists], schema=schema)


def evaluate(
    scorer: Scorer,
    items: Items,
    data: DataConfig,
    encoder: Encoder,
    samples: feed.Samples,
    slicing: Slicing | None = None,
) -> feed.Evaluation:
    """Rank each sample's item among all. With `slicing`, the encoder reads what to slice by."""
    retrieval = scorer.saved.config.retrieval
    assert retrieval
    step = scorer.saved.manifest.step
    cutoffs = tuple(retrieval.task.top)
    catalogue = items.catalogue
    evaluator = RetrievalEvaluator(
        catalogue.keys, catalogue.popularity, items.index, cutoffs, grouped=bool(data.group)
    )
    measure = partial(_slice_report, step, cutoffs)
    sliced = slicing and SliceMeter(slicing, [name for name, _ in encoder.by], scorer, measure)
    counts = IdCounts()
    state = evaluator.measure([])
    for parts in _rounds(scorer, items, encoder, samples, counts):
        ranks = []
        for ranked in evaluator.rank([_queries(part, encoder) for part in parts]):
            state += evaluator.state_of(ranked)
            outcomes = np.column_stack([ranked.ranks, ranked.is_known])
            ranks.append(Scored(outcomes, ranked.targets, ranked.weights, None))
        if sliced:
            rest = joined(ranks)
            for part in parts:
                sliced.add(part.batch, rest.rows(slice(part.batch.real)), part.columns)
                rest = rest.rows(slice(part.batch.real, None))
    report = Report.of_retrieval(step, 0, state, counts)
    return feed.Evaluation(report, sliced.slices() if sliced else None)


def _rounds(
    scorer: Scorer, items: Items, encoder: Encoder, samples: feed.Samples, counts: IdCounts
) -> Iterator[Sequence[_Part]]:
    """Run the samples through the query tower, and yield the batches that share each search."""
    most_rows = min(ROUND_QUERIES, ROUND_SCORES // len(items.catalogue))
    parts = []
    rows = 0
    size = 0
    for scored in feed.score_with_columns(scorer, encoder, samples, counts, "query"):
        parts.append(_Part.of(*scored))
        rows += parts[-1].batch.real
        size += parts[-1].batch.buffer.nbytes
        if rows >= most_rows or size >= ROUND_BYTES:
            yield parts
            parts = []
            rows = 0
            size = 0
    if parts:
        yield parts


def _queries(part: _Part, encoder: Encoder) -> EvaluationQueries:
    batch = part.batch
    target_index = encoder.index_of("target")
    seen_index = encoder.index_of("seen")
    assert target_index is not None
    seen = None if seen_index is None else batch.bags(seen_index)
    weights = batch.array("sample_weights")
    return EvaluationQueries.of(part.vectors, batch.bags(target_index), seen, weights, batch.groups)


def _slice_report(step: int, cutoffs: tuple[int, ...], rows: Scored) -> Report:
    """Measure a slice, whose `logits` are its targets' ranks and whether each is a known item.

    It has no lists, as the items in them would take a bit each for every slice.
    """
    assert rows.weights is not None
    count = len(rows.labels)
    ranked = Ranked(
        ranks=rows.logits[:, :RANKERS],
        lists=np.zeros((count, RANKERS, 0), np.int64),
        targets=rows.labels,
        is_known=rows.logits[:, RANKERS] != 0,
        is_finite=np.ones(count, bool),  # the whole evaluation is refused otherwise
        weights=rows.weights,
        groups=None,
    )
    return Report.of_retrieval(step, 0, RetrievalMetricState.of(ranked, cutoffs, items=0))
