"""Counts a model's weights and activations for the planner, without running it at full size."""

from collections.abc import Mapping
from contextlib import nullcontext

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from trainer.models.build import blank_inputs, build_model, seeded, try_out
from trainer.models.config import ModelSpec, OwnModelConfig
from trainer.models.interface import Inputs


def model_sizes(
    spec: ModelSpec, batch: int, lengths: Mapping[str, float] | None = None
) -> tuple[int, int]:
    """Return the number of weights, and of the values that a batch keeps for its backward pass.

    `lengths` has each sequence's mean. By default they are full.
    """
    if not isinstance(spec.model, OwnModelConfig):
        with FakeTensorMode():
            model = build_model(spec)
            return _weights(model), _activations(model, spec, blank_inputs(spec, batch, lengths))
    # A user's model may branch on its values, so it cannot take fake tensors. It gets two small
    # real batches, from which the count is extrapolated.
    model = build_model(spec)
    with seeded(0):
        at_two = _activations(model, spec, blank_inputs(spec, 2, lengths))
        at_three = _activations(model, spec, blank_inputs(spec, 3, lengths))
    per_sample = max(at_three - at_two, 0)
    return _weights(model), at_two + per_sample * max(batch - 2, 0)


def trained_weights(spec: ModelSpec) -> int:
    """Count the weights that get a gradient. A user's model may freeze some."""
    with nullcontext() if isinstance(spec.model, OwnModelConfig) else FakeTensorMode():
        return sum(p.numel() for p in build_model(spec).parameters() if p.requires_grad)


def _weights(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _activations(model: nn.Module, spec: ModelSpec, inputs: Inputs) -> int:
    """Count the values that autograd saves in one forward pass, each tensor once."""
    saved: dict[int, Tensor] = {}
    with saved_tensors_hooks(lambda t: saved.setdefault(id(t), t), lambda t: t):
        try_out(model, spec, inputs)
    return sum(tensor.numel() for tensor in saved.values())
