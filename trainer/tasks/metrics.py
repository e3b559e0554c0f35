"""Quality metrics that add up over batches and workers, in bounded memory."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

# AUC is exact up to this many distinct scores. Past it, the closest scores come to count as ties.
EVALUATION_SCORES = 2**20
TRAINING_SCORES = 2**14


@dataclass(frozen=True)
class AucState:
    """What the metrics need to know about a set of scored samples."""

    limit: int
    rows: int = 0
    loss: float = 0.0  # summed log loss; here and below, a sample counts by its weight
    predicted: float = 0.0  # summed probability
    # Distinct logits in rising order, as integers less their `dropped` lowest bits, and for each
    # the number of negatives and of positives.
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    counts: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    dropped: int = 0

    @classmethod
    def of(
        cls, logits: np.ndarray, labels: np.ndarray, limit: int, weights: np.ndarray | None = None
    ) -> Self:
        """Tally float32 logits against labels of 0 and 1."""
        magnitudes = np.abs(logits)
        weight = 1 if weights is None else weights.astype(np.float64)
        with np.errstate(invalid="ignore"):
            softplus = np.maximum(logits, 0) + np.log1p(np.exp(-magnitudes))
            loss = (weight * (softplus - labels * logits)).sum(dtype=np.float64)
            predicted = (weight * np.exp(logits - softplus)).sum(dtype=np.float64)
        # A float's magnitude bits sort as the magnitude does. Here and below, `where` and masks
        # would branch on each sample.
        scores = magnitudes.view(np.int32) * (logits.view(np.int32) >> 31 | 1)
        distinct, dropped = _distinct(scores, limit)
        if weights is None:  # sorting is several times faster than searching
            by_label = (np.sort(scores.compress(labels == label)) >> dropped for label in (0, 1))
            counts = np.diff([part.searchsorted(distinct, "right") for part in by_label], prepend=0)
        else:
            counts = _gathered(distinct, scores >> dropped, weight * (labels == [[0], [1]]))
        return cls(limit, len(logits), float(loss), float(predicted), distinct, counts, dropped)

    def __add__(self, other: "AucState") -> "AucState":
        dropped = max(self.dropped, other.dropped)
        scores = np.concatenate([part.scores >> (dropped - part.dropped) for part in (self, other)])
        distinct, more = _distinct(scores, self.limit)
        both = np.concatenate([self.counts, other.counts], axis=1)
        counts = _gathered(distinct, scores >> more, both)
        sums = self.rows + other.rows, self.loss + other.loss, self.predicted + other.predicted
        return AucState(self.limit, *sums, distinct, counts, dropped + more)

    def metrics(self) -> dict[str, float | None]:
        """A metric is None where it is undefined, as AUC is for samples of one class."""
        negatives, positives = self.counts.astype(np.float64)
        clicks = float(positives.sum())
        others = float(negatives.sum())
        total = clicks + others
        auc = None
        entropy = None
        if clicks and others:
            outranked = np.cumsum(negatives) - negatives / 2
            auc = float((positives * outranked).sum() / (clicks * others))
            entropy = -sum(part / total * math.log(part / total) for part in (clicks, others))
        return {
            "auc": auc,
            "logloss": self.loss / total if total else None,
            "normalized_entropy": self.loss / total / entropy if entropy else None,
            "calibration": self.predicted / clicks if clicks else None,
            "rows": self.rows,
        }


def _gathered(distinct: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Add up [2, scores] into [2, distinct]."""
    places = distinct.searchsorted(scores)
    return np.array([np.bincount(places, row, len(distinct)) for row in counts])


def _distinct(scores: np.ndarray, limit: int) -> tuple[np.ndarray, int]:
    """Return the distinct scores, less as few low bits as leaves at most `limit`, and that number.

    The outcome depends only on the set of samples, not on how it was cut into batches or workers.
    """
    scores = np.sort(scores)
    changes = (scores[1:] ^ scores[:-1]).view(np.uint32)
    dropped = 0
    while np.count_nonzero(is_new := changes >= 2**dropped) >= limit:
        dropped += 1
    return np.concatenate([scores[:1], scores[1:][is_new]]) >> dropped, dropped
