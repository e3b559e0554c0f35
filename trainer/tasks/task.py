"""`Task`, which says what a model's logits mean.

Training, evaluation, prediction and export all ask the task, and have no formula of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.core.sections.tasks import SCORE_COLUMN, score_column
from trainer.tasks.binary import BinaryHead
from trainer.tasks.head import COIN_FLIP, Head, MetricState, Scored, Watched
from trainer.tasks.multiclass import MulticlassHead


@dataclass(frozen=True)
class Task:
    """The loss, the scores and the metrics of a run's labels.

    `logits` are [batch, outputs], with each head's columns after those of the one before. `labels`
    are [batch, labels], with NaN where an `optional` one is missing.
    """

    labels: tuple[str, ...]
    heads: tuple[Head, ...]
    loss_weights: tuple[float, ...]
    optional: tuple[str, ...] = ()  # the labels that a sample may lack

    @property
    def outputs(self) -> int:
        return sum(head.width for head in self.heads)

    @property
    def score_fields(self) -> list[pa.Field]:
        """The columns that a prediction has for each sample."""
        fields = [pa.field(SCORE_COLUMN, self.heads[0].score_type)]
        for label, head in zip(self.labels, self.heads, strict=True):
            if len(self.labels) > 1:
                fields.append(pa.field(score_column(label), head.score_type))
            if isinstance(head, MulticlassHead):
                fields += [pa.field(score_column(label, x), pa.float64()) for x in head.classes]
        return fields

    @property
    def output_columns(self) -> list[str]:
        """Of the `score_fields`, the one for each logit: a label's score, or a class's."""
        names = []
        for label, head in zip(self.labels, self.heads, strict=True):
            if isinstance(head, MulticlassHead):
                names += [score_column(label, name) for name in head.classes]
            else:
                names.append(score_column(label) if len(self.labels) > 1 else SCORE_COLUMN)
        return names

    def as_sampled(self) -> Self:
        """Return the task for rows of the training files, whose negatives may be downsampled."""
        heads = (replace(x, offset=0) if isinstance(x, BinaryHead) else x for x in self.heads)
        return replace(self, heads=tuple(heads))

    def loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Return the sum of a batch's losses, by `weights` [batch, labels]: a scalar."""
        if not self.optional and all(isinstance(head, BinaryHead) for head in self.heads):
            # One kernel serves all labels.
            return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
        return (weights * self.losses(logits, labels)).sum()

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's loss for each label [batch, labels], which is 0 if it is missing."""
        known = ~labels.isnan()
        labels = labels.where(known, 0)  # a NaN would reach the gradient through any mask
        each = [head.losses(logits[:, at], labels[:, n]) for n, head, at in self._columns()]
        return torch.stack(each, dim=1).where(known, 0)

    def unscaled(self, logits: Tensor) -> Tensor:
        """Return the logits with each regression's in its label's units, or their logarithm."""
        return torch.cat([head.unscaled(logits[:, at]) for _, head, at in self._columns()], dim=1)

    def watched(self, scored: Scored, cap: float) -> Watched:
        """Return the labels that are trained on. A missing one counts as a coin flip."""
        each = []
        for n, head, at in self._columns():
            if not self.loss_weights[n]:
                continue
            labels = scored.labels[:, n]
            if self.labels[n] not in self.optional:
                each.append(head.watched(scored.logits[:, at], labels, cap))
                continue
            missing = np.isnan(labels)
            logits, labels, losses = head.watched(scored.logits[:, at], np.nan_to_num(labels), cap)
            flipped = np.where(missing, 0.5, labels), np.where(missing, COIN_FLIP, losses)
            each.append(Watched(logits, *flipped))
        if len(each) == 1:  # copies would slow down the meter of a small model
            return Watched._make(x.astype(np.float32, copy=False)[:, None] for x in each[0])
        return Watched._make(np.stack(x, axis=1, dtype=np.float32) for x in zip(*each, strict=True))

    def scores(self, logits: Tensor) -> list[Any]:
        """Turn logits on the host into a column for each of `score_fields`."""
        columns = [x for _, head, at in self._columns() for x in head.scores(logits[:, at])]
        return [columns[0], *columns] if len(self.labels) > 1 else columns

    def empty_states(self, *, training: bool) -> list[MetricState]:
        """Return each label's state of no samples, to add those of `metric_states` to."""
        logits, labels = (np.zeros((0, n), np.float32) for n in (self.outputs, len(self.labels)))
        return self.metric_states(Scored(logits, labels, None, None), training=training)

    def metric_states(self, scored: Scored, *, training: bool) -> list[MetricState]:
        """Return each label's state of these samples. In `training`, it may be coarser."""
        states = []
        for n, head, at in self._columns():
            own = scored._replace(logits=scored.logits[:, at], labels=scored.labels[:, n])
            if self.labels[n] in self.optional:
                own = own.rows(~np.isnan(own.labels))
            states.append(head.metric_state(own, training=training))
        return states

    def export_spec(self) -> dict[str, Any]:
        """Return the keys of an export's `spec.json` that describe the model's output.

        `tasks` is left out if every score is the sigmoid of its logit.
        """
        tasks = [head.export_spec() for head in self.heads]
        is_plain = all(task == BinaryHead().export_spec() for task in tasks)
        return {"labels": list(self.labels)} | ({} if is_plain else {"tasks": tasks})

    def _columns(self) -> Iterator[tuple[int, Head, slice]]:
        """Yield each label's index, its head, and its columns of the logits."""
        start = 0
        for n, head in enumerate(self.heads):
            yield n, head, slice(start, start + head.width)
            start += head.width
