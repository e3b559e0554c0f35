"""Binary classification: a label is 0 or 1, and its logit is the log odds of a 1.

The loss is the log loss, and a score is a probability. A soft label y counts as a positive of
weight y and a negative of weight 1 - y. `trainer.data.transforms.parsing.labels` has the ways in
which a file may write such a label.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch.nn.functional as F
from torch import Tensor

from trainer.runtime.comm import Communicator
from trainer.tasks.calibration import Curve, curve_of
from trainer.tasks.grouped import GroupedState
from trainer.tasks.head import Scored, Watched
from trainer.tasks.metrics import EVALUATION_SCORES, TRAINING_SCORES, AucState


@dataclass(frozen=True)
class BinaryHead:
    """The `Head` of a binary label."""

    soft: bool = False
    # Keeping a share r of the negatives divides the odds by r, which adding log r takes back.
    offset: float = 0
    cutoffs: tuple[int, ...] = ()  # of NDCG

    width = 1
    score_type = pa.float64()

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits[:, 0], labels, reduction="none")

    def unscaled(self, logits: Tensor) -> Tensor:
        return logits

    def watched(self, logits: np.ndarray, labels: np.ndarray, cap: float) -> Watched:
        def softplus(log_odds: np.ndarray) -> np.ndarray:
            # Capping first keeps `exp` from overflowing, and `fmin` turns NaN into the cap too.
            return np.asarray(np.log1p(np.exp(np.fmin(log_odds, cap))))

        logits = logits[:, 0]
        if self.soft:
            losses = labels * softplus(-logits) + (1 - labels) * softplus(logits)
        else:
            losses = softplus(np.where(labels != 0, -logits, logits))
        return Watched(logits, labels, losses)

    def scores(self, logits: Tensor) -> list[np.ndarray]:
        # In fp32, confident scores would round to 1, and tie.
        shifted = logits + self.offset if self.offset else logits
        return [shifted.double().sigmoid().numpy()[:, 0]]

    def metric_state(self, scored: Scored, *, training: bool) -> "BinaryMetricState":
        logits = scored.logits[:, 0]
        if self.offset:
            logits = logits + np.float32(self.offset)
        labels = scored.labels if self.soft else scored.labels != 0
        bins = TRAINING_SCORES if training else EVALUATION_SCORES
        return BinaryMetricState.of(
            logits, labels, bins, scored.weights, scored.groups, self.cutoffs
        )

    def export_spec(self) -> dict[str, Any]:
        return {"kind": "binary", "offset": self.offset}


@dataclass(frozen=True)
class BinaryMetricState:
    """The `MetricState` of one binary label. Only groups take more memory with more samples."""

    auc: AucState
    grouped: GroupedState
    rows: int
    # These are weighted sums.
    loss: float
    predicted: float  # of the probabilities
    correct: float  # of the samples whose label is on their score's side of a half

    @classmethod
    def of(
        cls,
        logits: np.ndarray,
        labels: np.ndarray,
        auc_bins: int,
        weights: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        cutoffs: tuple[int, ...] = (),
    ) -> "BinaryMetricState":
        """Return the state of float32 `logits` and `labels` from 0 to 1. Arrays are [samples]."""
        scored = Scored(logits, labels, weights, groups)
        auc = AucState.of(logits, labels, auc_bins, weights)
        # `BinaryHead.losses` in numpy, which sums in float64 and starts no threads beside training.
        with np.errstate(invalid="ignore"):
            softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
            is_low = logits <= 0
            agrees = labels ^ is_low if labels.dtype == bool else np.abs(labels - is_low)
            return cls(
                auc=auc,
                grouped=GroupedState.of(scored, cutoffs, has_auc=True),
                rows=len(logits),
                loss=scored.total(softplus - labels * logits),
                predicted=scored.total(np.exp(logits - softplus)),
                correct=scored.total(agrees),
            )

    @property
    def weight(self) -> float:
        return float(self.auc.counts.sum())

    @property
    def watched_loss(self) -> float:
        return self.loss

    def __add__(self, other: "BinaryMetricState") -> "BinaryMetricState":
        return BinaryMetricState(
            auc=self.auc + other.auc,
            grouped=self.grouped + other.grouped,
            rows=self.rows + other.rows,
            loss=self.loss + other.loss,
            predicted=self.predicted + other.predicted,
            correct=self.correct + other.correct,
        )

    def settled(self, comm: Communicator) -> "BinaryMetricState":
        return replace(self, grouped=self.grouped.settled(comm))

    def metrics(self) -> dict[str, float | None]:
        negatives, positives = self.auc.class_weights()
        total = positives + negatives
        entropy = None  # the log loss of always predicting the base rate
        if positives and negatives:
            entropy = -sum(part / total * math.log(part / total) for part in (positives, negatives))
        return {
            **self.auc.metrics(),
            "logloss": self.loss / total if total else None,
            "normalized_entropy": self.loss / total / entropy if entropy else None,
            "calibration": self.predicted / positives if positives else None,
            "accuracy": self.correct / total if total else None,
            "rows": self.rows,
            **self.grouped.metrics(),
        }

    def calibration_curve(self) -> Curve:
        negatives, positives = self.auc.counts.astype(np.float64)
        weights = negatives + positives
        probabilities = np.exp(-np.logaddexp(0, -self.auc.middles()))
        return curve_of(weights, weights * probabilities, positives)
