"""Tries a user's model on a small CPU batch, to find its mistakes before the run starts."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from trainer.core.errors import UserError, suggest
from trainer.core.sections.tasks import RESERVED_METRICS
from trainer.models.build import blank_batch, build_model, seeded, shapes_of, try_out
from trainer.models.config import ModelSpec, OwnModelConfig
from trainer.models.custom import as_user_error
from trainer.models.interface import Inputs, Shapes, as_inputs
from trainer.models.objective import LOSS, LabelLosses, Objective
from trainer.ops.gather import length_mask

_BATCH = "a small batch on the CPU, whose last sample has only empty bags and histories"


def check_own_model(spec: ModelSpec) -> None:
    """Raise if a user's model cannot be trained or saved, or is not finite on padding samples."""
    if not isinstance(spec.model, OwnModelConfig):
        return
    model = build_model(spec)
    name = spec.model.name
    trained = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    if not trained:
        raise UserError(
            f"model.name: {name} has no parameter to train. Give it one, such as a bias."
        )
    for key, value in model.state_dict().items():
        if not isinstance(value, Tensor) or (key in trained and value.dtype != torch.float32):
            raise UserError(
                f"model.name: {name} has {key} in its state. That may hold only tensors, and "
                "trained ones must be float32: train.precision sets how they are computed with."
            )

    with seeded(0), as_user_error(name, f"fails on {_BATCH}"):
        batch = _small_batch(shapes_of(spec))
        logits = try_out(model, spec, batch)
        if not logits.requires_grad:
            raise UserError(f"model.name: {name} returns logits that have no gradient.")
        gradients = torch.autograd.grad(logits.sum(), [*trained.values()], materialize_grads=True)
        with torch.no_grad():
            scores = try_out(model.eval(), spec, batch)
    if not all(x.to_dense().isfinite().all() for x in (logits, scores, *gradients)):
        raise UserError(
            f"model.name: {name} has logits or gradients that are not finite on {_BATCH}. Such "
            "samples pad a short batch. Look for a division by a length of 0, or a softmax over "
            "nothing."
        )


def own_columns(spec: ModelSpec, task: LabelLosses) -> tuple[str, ...]:
    """Return the names of the model's own `Objective` columns, and raise if they are unusable.

    In this trial, the real samples lack every label that they may lack.
    """
    if not isinstance(spec.model, OwnModelConfig):
        return ()
    name = spec.model.name
    model = build_model(spec)
    shapes = shapes_of(spec)
    objective = Objective.of(model, spec, task)
    if not objective:
        return ()
    with seeded(0), torch.enable_grad(), as_user_error(name, f"fails on {_BATCH}"):
        inputs = _small_batch(shapes)
        weights = torch.ones(len(inputs.dense))
        weights[-1] = 0
        labels = torch.zeros(len(weights), len(spec.labels))
        labels[:-1, [label in task.optional for label in spec.labels]] = torch.nan
        _, columns = objective(torch.float32, labels, weights, inputs)
        if objective.has_loss:
            _check_loss(name, columns[LOSS], [x for x in model.parameters() if x.requires_grad])
        model.eval()
        _, metrics = objective(torch.float32, labels, weights, inputs)
    for metric in metrics:
        if not re.fullmatch(r"[\w@.-]+", str(metric)) or re.fullmatch(RESERVED_METRICS, metric):
            raise UserError(
                f"model.name: {name} cannot call a metric {metric!r}. Give it a name of letters, "
                "digits and underscores that no built-in one has."
            )
    if list(metrics) != [key for key in columns if key.partition("/")[0] != LOSS]:
        raise UserError(f"model.name: {name} must return the same metrics in both modes.")
    return tuple(columns)


def check_own_objective(spec: ModelSpec, task: LabelLosses, best: str) -> None:
    """Raise if a model's own loss or metrics are unusable, or lack the one that `best` names."""
    metrics = [name for name in own_columns(spec, task) if name.partition("/")[0] != LOSS]
    if best.startswith(("min:", "max:")) and best[4:] not in metrics:
        remedy = suggest(best[4:], metrics) if metrics else "Give it a method `metrics`."
        raise UserError(f"checkpoint.best: the model has no metric {best[4:]!r}. {remedy}")


def _check_loss(name: str, losses: Tensor, trained: list[Tensor]) -> None:
    if not losses.requires_grad:
        raise UserError(f"model.name: {name} returns a loss that has no gradient.")
    gradients = torch.autograd.grad(losses.sum(), trained, materialize_grads=True)
    if not all(x.to_dense().isfinite().all() for x in (losses, *gradients)):
        raise UserError(
            f"model.name: {name} has a loss or gradients that are not finite on {_BATCH}. All its "
            "labels are 0, or missing where they may be. Clamp a count before you divide by it."
        )


def _small_batch(shapes: Shapes) -> Inputs:
    """Return a batch of random values, whose last sample is empty.

    It has more samples than outputs, or transposed logits would pass.
    """
    dense, pooled, *rest = blank_batch(shapes, shapes.outputs + 2)
    sequences = rest[: len(shapes.sequences)]
    all_lengths = rest[len(sequences) : 2 * len(sequences)]
    for values in (dense, pooled, *sequences):
        values[:-1].uniform_(0.01, 0.1)
    for sequence, lengths in zip(sequences, all_lengths, strict=True):
        lengths[-2:] = torch.tensor([1, 0])
        sequence *= length_mask(lengths, sequence.shape[1])[:, :, None]
    for embeddings in (pooled, *sequences):
        embeddings.requires_grad_()
    seeds = torch.arange(len(dense), dtype=torch.int32)
    return replace(as_inputs(shapes, dense, pooled, rest), seeds=seeds)
