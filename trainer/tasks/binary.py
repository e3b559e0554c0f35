"""Binary classification: a label is 0 or 1, and its logit is the log odds of a 1.

The loss is the log loss, and a score is a probability. The metrics are AUC, log loss, normalized
entropy, calibration and, for samples with groups, GAUC. `trainer.data.transforms.labels` has the
ways in which a file may write such a label.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch.nn.functional as F
from torch import Tensor

from trainer.runtime.comm import Communicator
from trainer.tasks.grouped_auc import GaucState
from trainer.tasks.metrics import EVALUATION_SCORES, TRAINING_SCORES, AucState
from trainer.tasks.task import SCORE_COLUMN, Scored


@dataclass(frozen=True)
class BinaryTask:
    """The `Task` of one or more binary labels, with one logit each."""

    labels: tuple[str, ...]
    loss_weights: tuple[float, ...]

    @property
    def score_fields(self) -> list[pa.Field]:
        return [pa.field(name, pa.float64()) for name in self._score_columns()]

    def loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")

    def capped_losses(self, logits: np.ndarray, labels: np.ndarray, cap: float) -> np.ndarray:
        # The log loss is the softplus of the wrong class's log odds. Capping those first keeps
        # `exp` from overflowing, and `fmin` turns NaN into the cap too.
        wrong_log_odds = np.where(labels != 0, -logits, logits)
        return np.asarray(np.log1p(np.exp(np.fmin(wrong_log_odds, cap))))

    def scores(self, logits: Tensor) -> list[np.ndarray]:
        # In fp32, confident scores would round to 1, and tie.
        probabilities = logits.double().sigmoid().numpy()
        return [np.ascontiguousarray(probabilities[:, n]) for n in self._score_columns().values()]

    def empty_states(self, *, training: bool) -> list["BinaryMetricState"]:
        return [BinaryMetricState(AucState(_auc_bins(training))) for _ in self.labels]

    def metric_states(self, scored: Scored, *, training: bool) -> list["BinaryMetricState"]:
        is_positive = scored.labels != 0
        bins = _auc_bins(training)
        return [
            BinaryMetricState.of(logits, labels, bins, scored.weights, scored.groups)
            for logits, labels in zip(scored.logits.T, is_positive.T, strict=True)
        ]

    def export_spec(self) -> dict[str, Any]:
        return {"labels": list(self.labels)}

    def _score_columns(self) -> dict[str, int]:
        """Return each score column with its label's index. Several labels each get their own."""
        columns = {SCORE_COLUMN: 0}
        if len(self.labels) > 1:
            columns |= {f"{SCORE_COLUMN}_{label}": n for n, label in enumerate(self.labels)}
        return columns


@dataclass(frozen=True)
class BinaryMetricState:
    """The `MetricState` of one binary label. Only GAUC takes more memory with more samples."""

    auc: AucState
    gauc: GaucState = field(default_factory=GaucState)
    rows: int = 0
    loss: float = 0.0  # the weighted sum of the log losses
    predicted: float = 0.0  # the weighted sum of the probabilities

    @classmethod
    def of(
        cls,
        logits: np.ndarray,
        labels: np.ndarray,
        auc_bins: int,
        weights: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> "BinaryMetricState":
        """Return the state of float32 `logits` and `labels` of 0 and 1. Arrays are [samples]."""
        weight = 1 if weights is None else weights.astype(np.float64)
        # `BinaryTask.loss` in numpy, which sums in float64 and starts no threads beside training.
        with np.errstate(invalid="ignore"):
            softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
            loss = (weight * (softplus - labels * logits)).sum(dtype=np.float64)
            predicted = (weight * np.exp(logits - softplus)).sum(dtype=np.float64)
        return cls(
            auc=AucState.of(logits, labels, auc_bins, weights),
            gauc=GaucState() if groups is None else GaucState.of(logits, labels, weights, groups),
            rows=len(logits),
            loss=float(loss),
            predicted=float(predicted),
        )

    @property
    def weight(self) -> float:
        return float(self.auc.counts.sum())

    def __add__(self, other: "BinaryMetricState") -> "BinaryMetricState":
        return BinaryMetricState(
            auc=self.auc + other.auc,
            gauc=self.gauc + other.gauc,
            rows=self.rows + other.rows,
            loss=self.loss + other.loss,
            predicted=self.predicted + other.predicted,
        )

    def settled(self, comm: Communicator) -> "BinaryMetricState":
        return replace(self, gauc=self.gauc.settled(comm))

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
            "rows": self.rows,
            **self.gauc.metrics(),
        }


def _auc_bins(training: bool) -> int:
    return TRAINING_SCORES if training else EVALUATION_SCORES
