"""Counts what the dense model does in one worker's step, without running it at full size."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple, Self

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from trainer.models.build import blank_inputs, build_model, seeded, try_out
from trainer.models.config import ModelSpec, OwnModelConfig
from trainer.models.sizes import trained_weights
from trainer.planner.memory_model import DENSE_COPIES, FLOAT_BYTES, Footprint

# How often memory is read or written, for each byte that the model holds.
ACTIVATION_PASSES = 4  # of what the forward pass keeps for the backward pass
SEQUENCE_PASSES = 40  # of a sequence, which is gathered and weighed, and of its gradient
SCORE_PASSES = 6  # of a retrieval loss's scores
OPTIMIZER_PASSES = 3  # of the weights, their gradient and their state


class DenseWork(NamedTuple):
    """The dense model's part of a step, which is the same on every worker."""

    flops: float  # of the matrix products, forward and backward
    activation_bytes: float  # read and written in those two passes
    optimizer_bytes: float
    all_reduced: float  # bytes

    @classmethod
    def of(cls, footprint: Footprint) -> Self:
        config = footprint.config
        _, activations = footprint.model_sizes
        gradient = FLOAT_BYTES * trained_weights(config.model_spec)
        values = ACTIVATION_PASSES * activations + SEQUENCE_PASSES * footprint.sequence_values()
        queries, negatives, dim = footprint.softmax_shape()
        values += SCORE_PASSES * queries * negatives
        of_samples = footprint.batch * sample_flops(config.model_spec, footprint.lengths)
        return cls(
            flops=of_samples + 6 * queries * negatives * dim,  # the loss has three products
            activation_bytes=values * footprint.activation_bytes,
            optimizer_bytes=OPTIMIZER_PASSES * DENSE_COPIES[config.optimizer.dense.name] * gradient,
            all_reduced=gradient,
        )


def sample_flops(spec: ModelSpec, lengths: Mapping[str, float] | None = None) -> int:
    """Return the FLOPs of the matrix products in one sample's forward and backward passes.

    `lengths` has that of each sequence. By default they are full.
    """
    samples = 2
    # A user's model may branch on its values, so it cannot take fake tensors.
    with nullcontext() if isinstance(spec.model, OwnModelConfig) else FakeTensorMode():
        model = build_model(spec)
        # The counter knows neither products that are added in place nor the CPU's fused attention.
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
        counter = FlopCounterMode(display=False, custom_mapping=in_place)
        with seeded(0), sdpa_kernel(SDPBackend.MATH), counter:
            try_out(model, spec, blank_inputs(spec, samples, lengths)).sum().backward()
    return counter.get_total_flops() // samples
