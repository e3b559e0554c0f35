"""AUC, log loss, normalized entropy and calibration, in bounded memory.

Their state can be added up over batches and workers.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

# AUC is exact up to this many distinct scores. Past it, the closest scores come to count as ties.
EVALUATION_SCORES = 2**20
TRAINING_SCORES = 2**14


@dataclass(frozen=True)
class AucState:
    """The sums and the histogram of scores from which one label's metrics are computed.

    The histogram has a bin for each distinct logit. If those are more than `limit`, their lowest
    bits are dropped until they fit. States merge with `+`.
    """

    limit: int
    rows: int = 0
    loss: float = 0.0  # summed log loss; here and below, a sample counts by its weight
    predicted: float = 0.0  # summed probability
    # `scores` [bins]: the distinct logits, ascending, as integers less their `dropped` lowest bits.
    # `counts` [2, bins]: the negatives and the positives in each bin.
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    counts: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    dropped: int = 0

    @classmethod
    def of(
        cls, logits: np.ndarray, labels: np.ndarray, limit: int, weights: np.ndarray | None = None
    ) -> Self:
        """Return the state of float32 `logits`, `labels` of 0 and 1, and `weights`: [samples]."""
        magnitudes = np.abs(logits)
        weight = 1 if weights is None else weights.astype(np.float64)
        with np.errstate(invalid="ignore"):
            softplus = np.maximum(logits, 0) + np.log1p(np.exp(-magnitudes))
            loss = (weight * (softplus - labels * logits)).sum(dtype=np.float64)
            predicted = (weight * np.exp(logits - softplus)).sum(dtype=np.float64)
        # Integers that sort as the logits do: the magnitude's bits, times a sign of 1 or -1. Here
        # and below, `where` and boolean indexing are avoided, as they would branch on each sample.
        scores = magnitudes.view(np.int32) * (logits.view(np.int32) >> 31 | 1)
        distinct, dropped = _distinct(scores, limit)
        if weights is None:  # sorting is several times faster than searching
            by_label = (np.sort(scores.compress(labels == label)) >> dropped for label in (0, 1))
            counts = np.diff([part.searchsorted(distinct, "right") for part in by_label], prepend=0)
        else:
            counts = _histogram(distinct, scores >> dropped, weight * (labels == [[0], [1]]))
        return cls(limit, len(logits), float(loss), float(predicted), distinct, counts, dropped)

    def __add__(self, other: "AucState") -> "AucState":
        dropped = max(self.dropped, other.dropped)
        scores = np.concatenate([part.scores >> (dropped - part.dropped) for part in (self, other)])
        distinct, more_dropped = _distinct(scores, self.limit)
        both = np.concatenate([self.counts, other.counts], axis=1)
        counts = _histogram(distinct, scores >> more_dropped, both)
        return AucState(
            limit=self.limit,
            rows=self.rows + other.rows,
            loss=self.loss + other.loss,
            predicted=self.predicted + other.predicted,
            scores=distinct,
            counts=counts,
            dropped=dropped + more_dropped,
        )

    def metrics(self) -> dict[str, float | None]:
        """A metric is None where it is undefined, as AUC is for samples of one class."""
        negatives, positives = self.counts.astype(np.float64)
        clicks = float(positives.sum())
        non_clicks = float(negatives.sum())
        total = clicks + non_clicks
        auc = None
        entropy = None
        if clicks and non_clicks:
            outranked = np.cumsum(negatives) - negatives / 2
            auc = float((positives * outranked).sum() / (clicks * non_clicks))
            entropy = -sum(part / total * math.log(part / total) for part in (clicks, non_clicks))
        return {
            "auc": auc,
            "logloss": self.loss / total if total else None,
            "normalized_entropy": self.loss / total / entropy if entropy else None,
            "calibration": self.predicted / clicks if clicks else None,
            "rows": self.rows,
        }


def _histogram(distinct: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Add up `counts` [2, scores] by each score's bin in `distinct`: [2, distinct]."""
    bins = distinct.searchsorted(scores)
    return np.array([np.bincount(bins, row, len(distinct)) for row in counts])


def _distinct(scores: np.ndarray, limit: int) -> tuple[np.ndarray, int]:
    """Drop the fewest low bits that leave at most `limit` distinct scores. Return both.

    The outcome depends only on the set of samples, not on how it was cut into batches or workers.
    """
    scores = np.sort(scores)
    # Neighbours stay distinct while they differ in a bit above the dropped ones.
    changes = (scores[1:] ^ scores[:-1]).view(np.uint32)
    dropped = 0
    is_new = changes >= 1
    while np.count_nonzero(is_new) >= limit:
        dropped += 1
        is_new = changes >= 2**dropped
    return np.concatenate([scores[:1], scores[1:][is_new]]) >> dropped, dropped
