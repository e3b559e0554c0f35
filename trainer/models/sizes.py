"""How many numbers a model holds, without running it at full size."""

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from trainer.models.build import blank_batch, build_model, seeded, shapes_of, try_out
from trainer.models.config import ModelSpec, OwnModelConfig


def model_sizes(spec: ModelSpec, batch: int) -> tuple[int, int]:
    """Return the number of weights, and of the values that a batch keeps for its backward pass."""
    if not isinstance(spec.model, OwnModelConfig):
        with FakeTensorMode():
            model = build_model(spec)
            return _weights(model), _saved(model, spec, batch)
    # A user's model may look at its values, so it gets real ones: two small batches.
    model = build_model(spec)
    with seeded(0):
        two, three = (_saved(model, spec, size) for size in (2, 3))
    return _weights(model), two + max(three - two, 0) * max(batch - 2, 0)


def _weights(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _saved(model: nn.Module, spec: ModelSpec, batch: int) -> int:
    saved: dict[int, Tensor] = {}
    with saved_tensors_hooks(lambda t: saved.setdefault(id(t), t), lambda t: t):
        try_out(model, spec, blank_batch(shapes_of(spec), batch))
    return sum(tensor.numel() for tensor in saved.values())
