"""Regression: a label is a number, and so is its score.

The model works in units of the label's spread around its center, so that its outputs and gradients
are of the same size whether the label is in cents or in millions. Scores and metrics are in the
label's own units.
"""

import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.runtime.comm import Communicator
from trainer.tasks.calibration import CalibrationState, Curve
from trainer.tasks.grouped import GroupedState
from trainer.tasks.head import Scored, Watched

# No sound model predicts e to this power times the label's mean, or as small a part of it.
ABSURD_LOG_RATIO = 250


@dataclass(frozen=True)
class RegressionHead:
    """The `Head` of a number. With neither `delta` nor `power`, the loss is half the squared error.

    With a `power`, the loss is half the Tweedie deviance, which is Poisson's at 1, and the model
    predicts the logarithm of the label's mean.
    """

    center: float
    scale: float
    delta: float | None = None  # of the Huber loss, in the label's units
    power: float | None = None
    cutoffs: tuple[int, ...] = ()  # of NDCG

    width = 1
    score_type = pa.float64()

    @property
    def _gain(self) -> float:
        """What an output of 1 adds to the prediction or, with a `power`, to its logarithm."""
        return min(self.scale / self.center, 1) if self.power else self.scale

    @property
    def _offset(self) -> float:
        return math.log(self.center) if self.power else self.center

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses: Tensor = self._losses(torch, logits[:, 0], labels)
        return losses

    def unscaled(self, logits: Tensor) -> Tensor:
        return self._offset + self._gain * logits

    def watched(self, logits: np.ndarray, labels: np.ndarray, cap: float) -> Watched:
        losses = np.fmin(self._watched_losses(self._values(logits) - labels), cap)
        if self.power:  # predicting 0 for all is no large error where most labels are 0
            losses[np.abs(logits[:, 0]) > ABSURD_LOG_RATIO] = cap
        return Watched(logits[:, 0], np.full_like(labels, 0.5), losses)

    def scores(self, logits: Tensor) -> list[np.ndarray]:
        return [self._values(logits.numpy())]

    def metric_state(self, scored: Scored, *, training: bool) -> "RegressionMetricState":
        labels = scored.labels.astype(np.float64)
        values = self._values(scored.logits)
        errors = values - labels
        ranked = scored._replace(logits=scored.logits[:, 0])
        with np.errstate(all="ignore"):
            loss = scored.total(self._losses(np, ranked.logits.astype(np.float64), labels))
            return RegressionMetricState(
                grouped=GroupedState.of(ranked, self.cutoffs, has_auc=False),
                calibration=CalibrationState.empty()
                if training
                else CalibrationState.of(ranked.logits, values, labels, scored.weights),
                rows=len(labels),
                weight=scored.weight,
                loss=loss,
                watched_loss=scored.total(self._watched_losses(errors)),
                squared=scored.total(errors**2),
                absolute=scored.total(np.abs(errors)),
                deviance=self.power and 2 * loss * self._gain**2 * self.center ** (2 - self.power),
            )

    def export_spec(self) -> dict[str, Any]:
        link = "log" if self.power else "identity"
        return {"kind": "regression", "offset": self._offset, "scale": self._gain, "link": link}

    def _values(self, logits: np.ndarray) -> np.ndarray:
        """Return the predictions [samples], in float64."""
        unscaled = self._offset + self._gain * logits[:, 0].astype(np.float64)
        with np.errstate(over="ignore"):
            return np.exp(unscaled) if self.power else unscaled

    def _watched_losses(self, errors: np.ndarray) -> np.ndarray:
        """Predicting the center costs at most a coin flip, however heavy the label's tail is."""
        with np.errstate(over="ignore"):
            return np.asarray(np.log1p((errors / self.scale) ** 2))

    def _losses(self, arrays: ModuleType, outputs: Any, labels: Any) -> Any:
        """Return each sample's loss. `arrays` is torch or numpy, and all three are [samples]."""
        if not self.power:
            errors = abs(outputs - (labels - self.center) / self.scale)
            near = errors.clip(max=self.delta / self.scale) if self.delta else errors
            return near * (errors - near / 2)
        ratios = labels / self.center
        logs = self._gain * outputs
        if self.power == 1:
            label_logs = arrays.log(arrays.where(ratios > 0, ratios, 1))
            halves = ratios * (label_logs - logs - 1) + arrays.exp(logs)
        else:
            low = 1 - self.power
            high = 2 - self.power
            predicted = arrays.exp(high * logs) / high - ratios * arrays.exp(low * logs) / low
            halves = ratios**high / (low * high) + predicted
        # For a label that varies little, this comes to half the squared error in units of `scale`.
        return halves / self._gain**2


@dataclass(frozen=True)
class RegressionMetricState:
    """The `MetricState` of one number. Only groups take more memory with more samples."""

    grouped: GroupedState
    calibration: CalibrationState  # empty in training
    rows: int
    weight: float
    # These are weighted sums.
    loss: float
    watched_loss: float
    squared: float  # of the errors
    absolute: float
    deviance: float | None  # under a Poisson or Tweedie loss

    def __add__(self, other: "RegressionMetricState") -> "RegressionMetricState":
        return RegressionMetricState(
            grouped=self.grouped + other.grouped,
            calibration=self.calibration + other.calibration,
            rows=self.rows + other.rows,
            weight=self.weight + other.weight,
            loss=self.loss + other.loss,
            watched_loss=self.watched_loss + other.watched_loss,
            squared=self.squared + other.squared,
            absolute=self.absolute + other.absolute,
            deviance=None if self.deviance is None else self.deviance + (other.deviance or 0),
        )

    def settled(self, comm: Communicator) -> "RegressionMetricState":
        return replace(self, grouped=self.grouped.settled(comm))

    def metrics(self) -> dict[str, float | None]:
        def mean(total: float) -> float | None:
            return total / self.weight if self.weight and math.isfinite(total) else None

        squared = mean(self.squared)
        return {
            "rmse": squared and math.sqrt(squared),
            "mae": mean(self.absolute),
            **({} if self.deviance is None else {"deviance": mean(self.deviance)}),
            "rows": self.rows,
            **self.grouped.metrics(),
        }

    def calibration_curve(self) -> Curve:
        return self.calibration.curve()
