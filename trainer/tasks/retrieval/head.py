"""The `Head` of a retrieval task, which accounts for the loss in training.

The loss compares a sample with other items, so it is computed before a head could see it. What
comes here as a sample's logits is [the sum of its losses over its positions, their number].
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainer.runtime.comm import Communicator
from trainer.tasks.calibration import Curve
from trainer.tasks.head import COIN_FLIP, Scored, Watched


@dataclass(frozen=True)
class RetrievalHead:
    """The `Head` of a label that is an item. It never reads the batch's column of labels."""

    width = 2
    score_type = pa.float32()

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits[:, 0]

    def unscaled(self, logits: Tensor) -> Tensor:
        return logits

    def watched(self, logits: np.ndarray, labels: np.ndarray, cap: float) -> Watched:
        """A sound loss may be of any size, by the negatives and the temperature. None is judged."""
        return Watched._make(np.full(len(logits), x, np.float32) for x in (0, 0.5, COIN_FLIP))

    def scores(self, logits: Tensor) -> list[Any]:
        """A scorer gives one logit, which is the score of the row's item for its query."""
        return [logits[:, 0].numpy()]

    def metric_state(self, scored: Scored, *, training: bool) -> "RetrievalLossState":
        with np.errstate(invalid="ignore"):
            summed, positions = map(scored.total, scored.logits.T)
        return RetrievalLossState(len(scored.logits), scored.weight, summed, positions)

    def export_spec(self) -> dict[str, Any]:
        return {"kind": "retrieval"}


@dataclass(frozen=True)
class RetrievalLossState:
    """The `MetricState` of a retrieval task in training, which has a loss and no metrics."""

    rows: int
    weight: float
    # These are weighted sums over the positions that were learnt from.
    summed: float
    positions: float

    @property
    def loss(self) -> float:
        """Each sample counts with the mean loss of a position."""
        return self.weight * self.summed / self.positions if self.positions else 0

    @property
    def watched_loss(self) -> float:
        return self.weight * COIN_FLIP

    def __add__(self, other: "RetrievalLossState") -> "RetrievalLossState":
        return RetrievalLossState(
            rows=self.rows + other.rows,
            weight=self.weight + other.weight,
            summed=self.summed + other.summed,
            positions=self.positions + other.positions,
        )

    def settled(self, comm: Communicator) -> "RetrievalLossState":
        return self

    def metrics(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def calibration_curve(self) -> Curve:
        return []
