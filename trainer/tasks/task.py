"""`Task`, which says what a model's logits mean, and the types that its methods take and return.

Training, evaluation, prediction and export all ask the task, and have no formula of their own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainer.runtime.comm import Communicator

SCORE_COLUMN = "score"  # every task's predictions have it, for the first label


class Scored(NamedTuple):
    """Samples with their logits, on the host and without any padding."""

    logits: np.ndarray  # [samples, labels], float32
    labels: np.ndarray  # [samples, labels]
    weights: np.ndarray | None  # [samples]; None if all are 1
    groups: np.ndarray | None  # [samples]; NO_GROUP for a sample that is in none


def joined(parts: Sequence[Scored]) -> Scored:
    """Concatenate the samples of several batches or workers."""
    columns = zip(*parts, strict=True)
    return Scored._make(None if x[0] is None else np.concatenate(x) for x in columns)


class MetricState(Protocol):
    """All that one label's metrics are computed from. It adds up over batches and workers."""

    @property
    def rows(self) -> int:
        """The number of samples."""

    @property
    def weight(self) -> float:
        """The sum of the samples' weights."""

    @property
    def loss(self) -> float:
        """The sum of the samples' losses, each times its weight."""

    def __add__(self, other: Self) -> Self: ...

    def settled(self, comm: Communicator) -> Self:
        """Return a state of bounded size, to be added to the other workers'. All must call it."""

    def metrics(self) -> dict[str, float | None]:
        """Return each metric by its name, with None for one that these samples leave undefined."""


class Task(Protocol):
    """The loss, the scores and the metrics of a run's labels."""

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels' names, in the order of the logits' columns."""

    @property
    def loss_weights(self) -> tuple[float, ...]:
        """Each label's weight in the loss."""

    @property
    def score_fields(self) -> list[pa.Field]:
        """The columns that a prediction has for each sample."""

    def loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of a batch's losses, a scalar. All three are [batch, labels].

        On a GPU this is compiled and replayed in a CUDA graph, so it must not read a tensor's
        values on the host.
        """

    def capped_losses(self, logits: np.ndarray, labels: np.ndarray, cap: float) -> np.ndarray:
        """Return each sample's loss, at most about `cap`. All three arrays are [samples, labels].

        A logit that is NaN gets the highest loss.
        """

    def scores(self, logits: Tensor) -> list[np.ndarray]:
        """Turn logits [samples, labels] on the host into a column for each of `score_fields`."""

    def empty_states(self, *, training: bool) -> Sequence[MetricState]:
        """Return each label's state of no samples, to add those of `metric_states` to."""

    def metric_states(self, scored: Scored, *, training: bool) -> Sequence[MetricState]:
        """Return each label's state of these samples. In `training`, it may be coarser."""

    def export_spec(self) -> dict[str, Any]:
        """Return the keys of an export's `spec.json` that describe the model's output."""
