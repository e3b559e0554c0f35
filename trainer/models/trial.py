"""Tries a user's model on a small CPU batch, to find its mistakes before the run starts."""

import torch
from torch import Tensor

from trainer.core.errors import UserError
from trainer.models.build import blank_batch, build_model, seeded, shapes_of, try_out
from trainer.models.config import ModelSpec, OwnModelConfig
from trainer.models.custom import as_user_error
from trainer.models.interface import Shapes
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


def _small_batch(shapes: Shapes) -> list[Tensor]:
    """Return a flat batch of random values, whose last sample is empty.

    It has more samples than labels, or transposed logits would pass.
    """
    batch = blank_batch(shapes, len(shapes.labels) + 2)
    dense, pooled, *rest = batch
    sequences = rest[: len(shapes.sequences)]
    all_lengths = rest[len(shapes.sequences) :]
    for values in (dense, pooled, *sequences):
        values[:-1].uniform_(0.01, 0.1)
    for sequence, lengths in zip(sequences, all_lengths, strict=True):
        lengths[-2:] = torch.tensor([1, 0])
        sequence *= length_mask(lengths, sequence.shape[1])[:, :, None]
    return batch
