"""Calls the methods `loss(outputs, batch)` and `metrics(outputs, batch)` of a user's model.

Whatever they return becomes a column with a value for each sample. The columns travel to the host
beside the logits, so they need no stage of their own, and are weighted and added up as the built-in
metrics are.
"""

import inspect
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainer.core.errors import UserError
from trainer.models.build import LOGITS, checked_logits, computing_in
from trainer.models.config import ModelSpec
from trainer.models.interface import Inputs, Targets

LOSS = "loss"  # the column of the whole loss; each named term's is loss/NAME


class LabelLosses(Protocol):
    """What a user's loss is given of the run's `Task`."""

    @property
    def loss_weights(self) -> tuple[float, ...]: ...

    @property
    def optional(self) -> tuple[str, ...]: ...

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    def unscaled(self, logits: Tensor) -> Tensor: ...


class Objective:
    """A model with its own loss or metrics. `of` returns None for any other."""

    def __init__(self, model: Any, spec: ModelSpec, task: LabelLosses) -> None:
        self._model = model
        self._spec = spec
        self._task = task
        self.has_loss = _has_method(model, "loss")
        self.has_metrics = _has_method(model, "metrics")

    @classmethod
    def of(cls, model: nn.Module, spec: ModelSpec, task: LabelLosses) -> "Objective | None":
        objective = cls(model, spec, task)
        return objective if objective.has_loss or objective.has_metrics else None

    def __call__(
        self, dtype: torch.dtype, labels: Tensor, weights: Tensor, inputs: Inputs
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits [batch, outputs] of a batch, and each column [batch] by its name.

        The metrics come first. The loss and its terms follow only while the model trains.
        """
        dense = inputs.dense
        with computing_in(dtype, dense.device):
            outputs = self._model(inputs)
        logits = checked_logits(outputs, len(dense), self._spec)
        unscaled = self._task.unscaled(logits)
        outputs = {**outputs, LOGITS: unscaled} if isinstance(outputs, Mapping) else unscaled

        # A worker may get only padding, and a mean over no samples would be NaN. So its first
        # sample poses as real. What comes of it still gets the true weight of 0.
        is_first = torch.arange(len(weights), device=weights.device) == 0
        posed = weights.where(weights.any() | ~is_first, 1)
        mask = posed > 0
        known = ~labels.isnan()
        each = self._task.losses(logits, labels).unbind(dim=1)
        weighted = [x * weight for x, weight in zip(each, self._task.loss_weights, strict=True)]
        targets = Targets(
            inputs=inputs,
            labels=labels.where(known, 0),
            known=known & mask[:, None],
            mask=mask,
            weights=posed,
            task_loss=torch.stack(weighted).sum(dim=0),
        )
        columns: dict[str, Tensor] = {}
        with computing_in(dtype, dense.device):
            if self.has_metrics:
                with torch.no_grad():
                    columns |= self._columns("metrics", self._model.metrics(outputs, targets), mask)
            if self.has_loss and self._model.training:
                columns |= self._loss_columns(self._model.loss(outputs, targets), mask)
        return logits, columns

    def _loss_columns(self, found: Any, mask: Tensor) -> dict[str, Tensor]:
        if not isinstance(found, Mapping):
            return self._columns("loss", {LOSS: found}, mask)
        terms = self._columns("loss", found, mask)
        total = torch.stack(list(terms.values())).sum(dim=0)
        return {LOSS: total} | {f"{LOSS}/{name}": term for name, term in terms.items()}

    def _columns(self, method: str, found: Any, mask: Tensor) -> dict[str, Tensor]:
        """Check a dict of results, and make each [batch] in fp32. A scalar is every sample's."""
        subject = f"model.name: {self._spec.model.name}.{method}"
        if not (isinstance(found, Mapping) and found):
            raise UserError(f"{subject} must return a dict of tensors, each under its name.")
        batch = len(mask)
        columns = {}
        for name, values in found.items():
            if not isinstance(values, Tensor) or values.shape not in ((), (batch,), (batch, 1)):
                shown = (
                    f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values)
                )
                raise UserError(
                    f"{subject} returned {shown} as {name!r}, for a batch of {batch}. It must be a "
                    f"tensor with a value for each sample, shape [{batch}], or a scalar."
                )
            columns[name] = values.float().flatten().expand(batch).where(mask, 0)
        return columns


def beside(logits: Tensor, columns: Mapping[str, Tensor]) -> Tensor:
    """Return [batch, outputs + columns], as a `Meter` takes it."""
    return torch.column_stack([logits, *columns.values()]).detach()


def _has_method(model: nn.Module, name: str) -> bool:
    """A layer or a tensor that the model keeps under this name is none."""
    return inspect.isfunction(getattr(type(model), name, None))
