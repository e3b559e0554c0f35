"""The dense model's trained weights as one flat tensor, and their optimizer.

That makes one all-reduce, which adds up the same way every run, and an optimizer step of a few
kernels. On a GPU its step count and learning rate are on the device, so a graph can replay it.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from trainer.core.sections.optimizer import DenseOptimizerConfig, Rates
from trainer.ops.learning_rate import DeviceRates

# The weights' gradient, laid out as the flat weights are. On a CPU it may still be in `pieces`.
FlatGradient = Tensor | list[Tensor]

ALIGNMENT = 64  # floats; matrix products are slow on weights that start anywhere
LARGE_PIECE = 2**18  # floats; on a CPU, copying so many costs more than an update of their own

_MOMENTS = ("exp_avg", "exp_avg_sq")
_STATES = {"sgd": (), "adagrad": ("sum",), "adam": _MOMENTS, "adamw": _MOMENTS}


class DenseOptimizer:
    """SGD, Adagrad, Adam or AdamW. It makes the parameters views of its flat tensor."""

    def __init__(
        self,
        config: DenseOptimizerConfig,
        parameters: Mapping[str, nn.Parameter],
        rates: Rates,
        device: torch.device,
    ) -> None:
        """`rates` yields the learning rate of each step to come."""
        self._config = config
        self._parameters = parameters
        self._rates = rates if device.type == "cpu" else DeviceRates(rates, device)
        # Each parameter's floats in the flat tensor, rounded up to the alignment.
        self._sizes = [-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in parameters.values()]
        self._weights = torch.zeros(sum(self._sizes), device=device)
        self._padding = torch.zeros(ALIGNMENT, device=device)
        self._weight_views = self._views(self._weights)
        self.gather()
        if device.type == "cpu":  # a gradient in bf16 is then widened only as it is used
            for parameter in parameters.values():
                parameter.grad_dtype = None
        self._state = {kind: torch.zeros_like(self._weights) for kind in _STATES[config.name]}
        if self._state:
            self._state["step"] = self._weights.new_zeros(())

    def gather(self) -> None:
        """Move each parameter into the flat tensor. cuDNN's RNNs move theirs out again."""
        for parameter, view in zip(self._parameters.values(), self._weight_views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def pieces(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Return each parameter's gradient flattened, with the padding between, for `flat`."""
        pieces = []
        for gradient, size in zip(gradients, self._sizes, strict=True):
            pieces.append(gradient.to_dense().flatten())
            gap = size - gradient.numel()
            if gap:
                # A CPU's pieces may go on as the step's own buffer. A GPU saves a launch.
                pieces.append(torch.zeros(gap) if gradient.is_cpu else self._padding[:gap])
        return pieces

    def flat(self, pieces: Sequence[Tensor]) -> Tensor:
        """Join what `pieces` returned into a new gradient, laid out as the flat weights are."""
        if not self._weights.is_cpu:
            return torch.cat(tuple(pieces))
        # malloc would map a block this large anew in each step, whereas Arrow's pool reuses it.
        memory = np.frombuffer(pa.allocate_buffer(self._weights.nbytes), np.float32)
        flat = torch.from_numpy(memory)
        torch._foreach_copy_(flat.split([len(piece) for piece in pieces]), tuple(pieces))
        return flat

    def step(self, gradient: FlatGradient) -> None:
        config = self._config
        if config.clip_norm:
            gradient = self.flat(gradient) if isinstance(gradient, list) else gradient
            gradient = gradient * (config.clip_norm / (gradient.norm() + 1e-6)).clamp(max=1)
        if self._state:
            self._state["step"].add_(1)
        if isinstance(self._rates, Rates):
            rate = next(self._rates)
            start = 0
            for piece in _small_ones_joined(gradient) if isinstance(gradient, list) else [gradient]:
                self._step_on_cpu(piece.float(), slice(start, start + len(piece)), rate)
                start += len(piece)
        else:
            assert isinstance(gradient, Tensor)
            from trainer.ops.triton.dense_update import update_dense  # Triton is slow to import

            update_dense(config, self._weights, gradient, self._state, self._rates.advance())

    def _step_on_cpu(self, gradient: Tensor, part: slice, rate: float) -> None:
        """Update a part of the flat weights.

        Fused kernels are called directly, as `torch.optim` launches them five times slower.
        """
        config = self._config
        weights = self._weights[part]
        decay = config.decay
        if config.name == "sgd":
            weights.add_(gradient.add(weights, alpha=decay) if decay else gradient, alpha=-rate)
            return
        *state, step = ([x[part] if x.dim() else x] for x in self._state.values())
        options: dict[str, Any] = {"lr": rate, "weight_decay": decay, "eps": config.eps}
        if config.name == "adagrad":
            (sums,) = state
            torch._fused_adagrad_(
                [weights], [gradient], sums, step, **options, lr_decay=0, maximize=False
            )
        else:
            means, squares = state
            beta1, beta2 = config.betas
            options |= {"beta1": beta1, "beta2": beta2, "amsgrad": False, "maximize": False}
            adam = torch._fused_adam_ if config.name == "adam" else torch._fused_adamw_
            adam([weights], [gradient], means, squares, [], step, **options)

    def state(self) -> dict[str, Tensor]:
        """Return views of each parameter's optimizer state, named PARAMETER/KIND."""
        tensors: dict[str, Tensor] = {}
        for kind, flat in self._state.items():
            parts = self._views(flat) if flat.dim() else [flat] * len(self._parameters)
            tensors |= {f"{n}/{kind}": t for n, t in zip(self._parameters, parts, strict=True)}
        return tensors

    def _views(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(flat.split(self._sizes), self._parameters.values(), strict=True)
        return [part[: parameter.numel()].view_as(parameter) for part, parameter in pairs]


def _small_ones_joined(pieces: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the same values in the same order, with each run of small pieces as one."""
    for are_large, group in groupby(pieces, lambda piece: len(piece) >= LARGE_PIECE):
        run = list(group)
        yield from run if are_large else [torch.cat(run)]
