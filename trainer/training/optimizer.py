"""The dense model's trained weights as one flat tensor, and their optimizer.

That makes one all-reduce, which adds up the same way every run, and an optimizer step of a few
kernels. On a GPU its step count and learning rate are on the device, so a graph can replay it.

In mixed precision, the model may hold a weight in bf16 while the optimizer has its master in fp32.
That is what autocast would compute with, and it saves casting the weight and its gradient.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from trainer.core.sections.optimizer import DenseOptimizerConfig, Rates
from trainer.ops.learning_rate import DeviceRates

# The weights' gradient: laid out as the flat weights are, or still in a piece for each parameter.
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
        in_bf16: Collection[Tensor] = frozenset(),
    ) -> None:
        """`rates` yields the learning rate of each step to come.

        The set `in_bf16` has the parameters that become rounded copies of their `masters`.
        """
        self._config = config
        self._parameters = parameters
        self._rates = rates if device.type == "cpu" else DeviceRates(rates, device)
        # Each parameter's floats in the flat tensor, rounded up to the alignment.
        self._sizes = [-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in parameters.values()]
        self._weights = torch.zeros(sum(self._sizes), device=device)
        self.masters: dict[Tensor, Tensor] = dict(
            zip(parameters.values(), self._views(self._weights), strict=True)
        )
        self.gather()
        self._rounded = self._weights.bfloat16() if in_bf16 else None
        if self._rounded is not None:
            for parameter, view in zip(self.masters, self._views(self._rounded), strict=True):
                if parameter in in_bf16:
                    parameter.data = view
        self._state = {kind: torch.zeros_like(self._weights) for kind in _STATES[config.name]}
        if self._state:
            self._state["step"] = self._weights.new_zeros(())

    def gather(self) -> None:
        """Move each parameter into the flat tensor. cuDNN's RNNs move theirs out again.

        None may be `in_bf16`.
        """
        for parameter, view in self.masters.items():
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def round(self) -> None:
        """Bring the parameters that are in bf16 up to date with their masters."""
        if self._rounded is not None:
            self._rounded.copy_(self._weights)

    def flat(self, pieces: Sequence[Tensor]) -> Tensor:
        """Join each parameter's flattened gradient into a new one, laid out as the weights are."""
        if not isinstance(self._rates, Rates):
            from trainer.ops.triton.dense_update import flatten  # Triton is slow to import

            flat = torch.empty_like(self._weights)
            flatten(flat, pieces, self._sizes)
            return flat
        pieces = self._padded(pieces)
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
        is_flat = isinstance(gradient, Tensor)
        pieces = [gradient] if isinstance(gradient, Tensor) else gradient
        if isinstance(self._rates, Rates):
            rate = next(self._rates)
            start = 0
            for piece in pieces if is_flat else _small_ones_joined(self._padded(pieces)):
                self._step_on_cpu(piece.float(), slice(start, start + len(piece)), rate)
                start += len(piece)
            self.round()
        else:
            from trainer.ops.triton.dense_update import update_dense

            sizes = [len(self._weights)] if is_flat else self._sizes
            weights = self._weights, self._rounded
            update_dense(config, *weights, pieces, sizes, self._state, self._rates.advance())

    def _padded(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        """Put the zeros between the pieces that the flat layout has there."""
        padded = []
        for piece, size in zip(pieces, self._sizes, strict=True):
            padded.append(piece)
            if gap := size - len(piece):
                padded.append(torch.zeros(gap))
        return padded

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
