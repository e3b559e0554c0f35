"""Multi-class classification: a label is one of some classes, each of which has a logit.

The loss is the cross-entropy of their softmax, and the score is the likeliest class.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.core.sections.tasks import are_integers
from trainer.runtime.comm import Communicator
from trainer.tasks.calibration import CalibrationState, Curve
from trainer.tasks.head import Scored, Watched


@dataclass(frozen=True)
class MulticlassHead:
    """The `Head` of a label that has these `classes`. A sample's label is an index into them."""

    classes: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def score_type(self) -> pa.DataType:
        return pa.int64() if are_integers(self.classes) else pa.string()

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        # A mask fuses with the softmax, where a gather's gradient would be a scatter.
        is_label = labels[:, None] == torch.arange(self.width, device=labels.device)
        return -logits.log_softmax(dim=1).where(is_label, 0).sum(dim=1)

    def unscaled(self, logits: Tensor) -> Tensor:
        return logits

    def watched(self, logits: np.ndarray, labels: np.ndarray, cap: float) -> Watched:
        losses = np.fmin(_log_losses(logits, labels) / math.log2(self.width), cap)
        with np.errstate(invalid="ignore"):
            return Watched(np.ptp(logits, axis=1), np.full_like(labels, 0.5), losses)

    def scores(self, logits: Tensor) -> list[Any]:
        probabilities = logits.double().softmax(dim=1).numpy()
        likeliest = pa.array(probabilities.argmax(axis=1), mask=np.isnan(probabilities[:, 0]))
        return [self._values().take(likeliest), *np.ascontiguousarray(probabilities.T)]

    def metric_state(self, scored: Scored, *, training: bool) -> "MulticlassMetricState":
        loss = scored.total(_log_losses(scored.logits, scored.labels))
        likeliest = scored.logits.argmax(axis=1)
        is_correct = likeliest == scored.labels
        calibration = CalibrationState.empty()
        if not training:
            sure = np.exp(-_log_losses(scored.logits, likeliest))
            calibration = CalibrationState.of(sure.astype("f4"), sure, is_correct, scored.weights)
        return MulticlassMetricState(
            calibration=calibration,
            rows=len(scored.labels),
            weight=scored.weight,
            loss=loss,
            watched_loss=loss / math.log2(self.width),
            correct=scored.total(is_correct),
        )

    def export_spec(self) -> dict[str, Any]:
        return {"kind": "multiclass", "classes": self._values().to_pylist()}

    def _values(self) -> pa.Array:
        return pa.array(self.classes).cast(self.score_type)


@dataclass(frozen=True)
class MulticlassMetricState:
    """The `MetricState` of one label with classes."""

    calibration: CalibrationState  # of the likeliest class; empty in training
    rows: int
    weight: float
    # These are weighted sums.
    loss: float
    watched_loss: float
    correct: float  # of the samples whose label is the likeliest class

    def __add__(self, other: "MulticlassMetricState") -> "MulticlassMetricState":
        return MulticlassMetricState(
            calibration=self.calibration + other.calibration,
            rows=self.rows + other.rows,
            weight=self.weight + other.weight,
            loss=self.loss + other.loss,
            watched_loss=self.watched_loss + other.watched_loss,
            correct=self.correct + other.correct,
        )

    def settled(self, comm: Communicator) -> "MulticlassMetricState":
        return self

    def metrics(self) -> dict[str, float | None]:
        return {
            "accuracy": self.correct / self.weight if self.weight else None,
            "logloss": self.loss / self.weight if self.weight else None,
            "rows": self.rows,
        }

    def calibration_curve(self) -> Curve:
        return self.calibration.curve()


def _log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`MulticlassHead.losses` in numpy, which starts no threads beside training."""
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
        own = shifted[np.arange(len(labels)), labels.astype(np.int64)]
        return np.asarray(np.log(np.exp(shifted).sum(axis=1, dtype=np.float64)) - own)
