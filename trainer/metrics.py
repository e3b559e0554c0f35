"""Quality metrics that add up over batches and workers, in bounded memory."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

# AUC is exact up to this many distinct scores. Past it, the closest scores come to count as ties.
EVALUATION_SCORES = 2**20
TRAINING_SCORES = 2**14


@dataclass(frozen=True)
class Tally:
    """What the metrics need to know about a set of scored samples."""

    limit: int
    loss: float = 0.0  # summed log loss
    predicted: float = 0.0  # summed probability
    # Distinct logits in rising order, as integers less their `dropped` lowest bits, and for each
    # the number of negatives and of positives.
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    counts: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), np.int64))
    dropped: int = 0

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, limit: int) -> Self:
        """Tally float32 logits against labels of 0 and 1."""
        wide = logits.astype(np.float64)
        with np.errstate(invalid="ignore"):
            softplus = np.logaddexp(0, wide)
            loss, predicted = (softplus - labels * wide).sum(), np.exp(wide - softplus).sum()
        # A float's magnitude bits sort as the magnitude does.
        magnitudes = np.abs(logits).view(np.int32)
        scores = np.where(logits < 0, -magnitudes, magnitudes)
        counts = np.stack([labels == 0, labels == 1]).astype(np.int64)
        return cls(limit, float(loss), float(predicted), *_condense(scores, counts, 0, limit))

    def __add__(self, other: "Tally") -> "Tally":
        dropped = max(self.dropped, other.dropped)
        scores = np.concatenate([part.scores >> (dropped - part.dropped) for part in (self, other)])
        counts = np.concatenate([self.counts, other.counts], axis=1)
        condensed = _condense(scores, counts, dropped, self.limit)
        return Tally(
            self.limit, self.loss + other.loss, self.predicted + other.predicted, *condensed
        )

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def metrics(self) -> dict[str, float | None]:
        """A metric is None where it is undefined, because the samples are all of one class."""
        negatives, positives = self.counts.astype(np.float64)
        rows, clicks = self.rows, float(positives.sum())
        auc = entropy = None
        if 0 < clicks < rows:
            outranked = np.cumsum(negatives) - negatives / 2
            auc = float((positives * outranked).sum() / (clicks * (rows - clicks)))
            rate = clicks / rows
            entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
        return {
            "auc": auc,
            "logloss": self.loss / rows,
            "normalized_entropy": self.loss / rows / entropy if entropy else None,
            "calibration": self.predicted / clicks if clicks else None,
            "rows": rows,
        }


def _condense(
    scores: np.ndarray, counts: np.ndarray, dropped: int, limit: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Join equal scores, dropping as few more bits as leaves at most `limit` of them.

    The outcome depends only on the set of samples, not on how it was cut into batches or workers.
    """
    if len(scores) == 0:
        return scores, counts, dropped
    order = np.argsort(scores)
    scores = scores[order]
    while np.count_nonzero(is_new := scores[1:] != scores[:-1]) >= limit:
        scores, dropped = scores >> 1, dropped + 1
    starts = np.concatenate([[0], np.flatnonzero(is_new) + 1])
    return scores[starts], np.add.reduceat(counts[:, order], starts, axis=1), dropped
