"""AUC and PR-AUC in bounded memory, from a histogram that adds up over batches and workers."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

# AUC is exact up to this many distinct scores. Past it, the closest scores come to count as ties.
EVALUATION_SCORES = 2**20
TRAINING_SCORES = 2**14


@dataclass(frozen=True)
class Histogram:
    """Some sums over the samples of each distinct float32 score. Histograms merge with `+`.

    If the scores are more than `limit`, their lowest bits are dropped until they fit.
    """

    limit: int
    # `scores` [bins]: the distinct ones, ascending, as integers less their `dropped` lowest bits.
    # `counts` [sums, bins]: each bin's sums.
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    counts: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    dropped: int = 0

    @classmethod
    def summing(cls, scores: np.ndarray, values: np.ndarray, limit: int) -> Self:
        """Return the histogram of `values` [sums, samples], by float32 `scores` [samples]."""
        integers = _as_integers(scores)
        distinct, dropped = _distinct(integers, limit)
        return cls(limit, distinct, _histogram(distinct, integers >> dropped, values), dropped)

    def __add__(self, other: Self) -> Self:
        dropped = max(self.dropped, other.dropped)
        scores = np.concatenate([part.scores >> (dropped - part.dropped) for part in (self, other)])
        distinct, more_dropped = _distinct(scores, self.limit)
        both = np.concatenate([self.counts, other.counts], axis=1)
        counts = _histogram(distinct, scores >> more_dropped, both)
        return type(self)(self.limit, distinct, counts, dropped + more_dropped)

    def within(self, limit: int) -> Self:
        """Return what the histogram would be if it had never had more bins than this."""
        if len(self.scores) <= limit:
            return self
        return type(self)(limit, counts=self.counts[:, :0]) + self

    def middles(self) -> np.ndarray:
        """Return the score in the middle of each bin: [bins]."""
        integers = (self.scores << self.dropped) + (1 << self.dropped >> 1)
        return np.copysign(np.abs(integers).view(np.float32), integers, dtype=np.float64)


class AucState(Histogram):
    """The weight of a binary label's negatives and of its positives, by their logits."""

    @classmethod
    def of(
        cls, logits: np.ndarray, labels: np.ndarray, limit: int, weights: np.ndarray | None = None
    ) -> Self:
        """Return the state of float32 `logits`, `labels` from 0 to 1, and `weights`: [samples]."""
        if weights is not None or labels.dtype.kind == "f":
            shares = labels.astype(np.float64)
            by_class = np.stack([1 - shares, shares]) * (1 if weights is None else weights)
            return cls.summing(logits, by_class, limit)
        scores = _as_integers(logits)
        distinct, dropped = _distinct(scores, limit)
        # Sorting is much faster than searching.
        by_label = (np.sort(scores.compress(labels == label)) >> dropped for label in (0, 1))
        counts = np.diff([part.searchsorted(distinct, "right") for part in by_label], prepend=0)
        return cls(limit, distinct, counts, dropped)

    def class_weights(self) -> tuple[float, float]:
        """Return the total weight of the negatives, and that of the positives."""
        negatives, positives = self.counts.astype(np.float64)
        return float(negatives.sum()), float(positives.sum())

    def metrics(self) -> dict[str, float | None]:
        """Return `auc` and `pr_auc`, which are None unless there are samples of both classes."""
        all_negatives, all_positives = self.class_weights()
        if not (all_negatives and all_positives):
            return {"auc": None, "pr_auc": None}
        negatives, positives = self.counts.astype(np.float64)
        # A positive outranks the negatives of lower bins, and half of those in its own.
        outranked = np.cumsum(negatives) - negatives / 2
        # Average precision: each positive gets the precision of its bin and all higher ones.
        hits = np.cumsum(positives[::-1])
        flagged = hits + np.cumsum(negatives[::-1])
        precisions = hits / np.where(flagged > 0, flagged, 1)
        return {
            "auc": float((positives * outranked).sum() / (all_positives * all_negatives)),
            "pr_auc": float((positives[::-1] * precisions).sum() / all_positives),
        }


def _as_integers(scores: np.ndarray) -> np.ndarray:
    """Return integers that sort as the floats do: the magnitude's bits, times 1 or -1."""
    # In this file, `where` and boolean indexing are avoided, as they would branch on each sample.
    return np.asarray(np.abs(scores).view(np.int32) * (scores.view(np.int32) >> 31 | 1))


def _histogram(distinct: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Add up `counts` [sums, scores] by each score's bin in `distinct`: [sums, distinct]."""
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
