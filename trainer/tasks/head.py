"""`Head`, which says what one label's logits mean, and the types that it takes and returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainer.runtime.comm import Communicator
from trainer.tasks.calibration import Curve

COIN_FLIP = float(np.log(2))  # the log loss of a model that knows nothing


class Scored(NamedTuple):
    """Samples with their logits, on the host and without any padding."""

    logits: np.ndarray  # [samples, outputs], float32
    labels: np.ndarray  # [samples, labels]; a class is its index, and NaN is a missing label
    weights: np.ndarray | None  # [samples]; None if all are 1
    groups: np.ndarray | None  # [samples]; NO_GROUP for a sample that is in none

    def rows(self, index: np.ndarray | slice) -> "Scored":
        """Return the samples that an index, a mask or a slice picks."""
        return Scored._make(None if x is None else x[index] for x in self)

    @property
    def weight(self) -> float:
        """The sum of the samples' weights."""
        return float(len(self.labels) if self.weights is None else self.weights.sum(dtype="f8"))

    def total(self, values: np.ndarray) -> float:
        """Return the sum of `values` [samples], each times its sample's weight, in float64."""
        if self.weights is not None:
            values = self.weights.astype(np.float64) * values
        return float(np.count_nonzero(values) if values.dtype == bool else values.sum(dtype="f8"))


def joined(parts: Sequence[Scored]) -> Scored:
    """Concatenate the samples of several batches or workers."""
    columns = zip(*parts, strict=True)
    return Scored._make(None if x[0] is None else np.concatenate(x) for x in columns)


class Watched(NamedTuple):
    """Samples of any kind of label in a binary label's terms, which are those of divergence.

    A head's arrays are [samples], and the task's [samples, labels].
    """

    logits: np.ndarray
    labels: np.ndarray  # from 0 to 1; 0.5 has the model compared with a coin flip
    losses: np.ndarray  # about `COIN_FLIP` for a model that knows nothing


class MetricState(Protocol):
    """All that one label's metrics are computed from. It adds up over batches and workers."""

    @property
    def rows(self) -> int:
        """The number of samples that have the label."""

    @property
    def weight(self) -> float:
        """The sum of their weights."""

    @property
    def loss(self) -> float:
        """The sum of their losses, each times its weight."""

    @property
    def watched_loss(self) -> float:
        """The same sum, on the scale of `Watched.losses`."""

    def __add__(self, other: Self) -> Self: ...

    def settled(self, comm: Communicator) -> Self:
        """Return a state of bounded size, to be added to the other workers'. All must call it."""

    def metrics(self) -> dict[str, Any]:
        """Return each metric by its name, with None for one that these samples leave undefined."""

    def calibration_curve(self) -> Curve:
        """Return the curve of an evaluation's samples."""


class Head(Protocol):
    """The loss, the scores and the metrics of one label. It is never given a missing label.

    In all methods, `logits` are the label's own [samples, width], and `labels` are [samples].
    """

    @property
    def width(self) -> int:
        """How many of the model's outputs it has."""

    @property
    def score_type(self) -> pa.DataType: ...

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's loss [samples].

        On a GPU this is compiled and replayed in a CUDA graph, so it must not read a tensor's
        values on the host.
        """

    def unscaled(self, logits: Tensor) -> Tensor:
        """Return the logits on the label's own scale, as a user's loss is given them."""

    def watched(self, logits: np.ndarray, labels: np.ndarray, cap: float) -> Watched:
        """Each loss is at most about `cap`, which is also that of a logit that is NaN."""

    def scores(self, logits: Tensor) -> list[Any]:
        """Return the score [samples] on the host and, for classes, each one's probability."""

    def metric_state(self, scored: Scored, *, training: bool) -> MetricState:
        """Return the state of samples with this one label. In `training`, it may be coarser."""

    def export_spec(self) -> dict[str, Any]:
        """Return what a server needs to turn the logits into scores."""
