"""The dense model's trained weights as one flat tensor, and their optimizer.

That makes one all-reduce, which adds up the same way every run, and an optimizer step of a few
kernels that the host issues fast.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from trainer.optimizer_config import DenseOptimizerConfig

ALIGNMENT = 64  # floats; matrix products are slow on weights that start anywhere
ADAMW_DECAY = 0.01


class DenseOptimizer:
    def __init__(
        self,
        config: DenseOptimizerConfig,
        parameters: Mapping[str, nn.Parameter],
        rates: Iterator[float],
        device: torch.device,
    ) -> None:
        self._parameters, self._rates, self._clip_norm = parameters, rates, config.clip_norm
        self._sizes = [-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in parameters.values()]
        self._weights = torch.zeros(sum(self._sizes), device=device)
        self._padding = torch.zeros(ALIGNMENT, device=device)
        self._homes = self._views(self._weights)
        self.gather()
        self._optimizer = _optimizer(config, self._weights)

    def gather(self) -> None:
        """Move each parameter into the flat tensor. cuDNN's RNNs move theirs out again."""
        for parameter, home in zip(self._parameters.values(), self._homes, strict=True):
            if parameter.data_ptr() != home.data_ptr():
                parameter.data = home.copy_(parameter.data)

    def pieces(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Given each parameter's gradient, return what makes up the flat one."""
        pieces = []
        for gradient, size in zip(gradients, self._sizes, strict=True):
            pieces.append(gradient.to_dense().flatten())
            if gap := size - gradient.numel():
                pieces.append(self._padding[:gap])
        return pieces

    def flat(self, pieces: Sequence[Tensor]) -> Tensor:
        if not self._weights.is_cpu:
            return torch.cat(tuple(pieces))
        # malloc maps so large a block anew for each step, and Arrow's pool does not.
        pooled = np.frombuffer(pa.allocate_buffer(self._weights.nbytes), np.float32)
        return torch.cat(tuple(pieces), out=torch.from_numpy(pooled))

    def step(self, gradient: Tensor) -> None:
        if self._clip_norm:
            gradient = gradient * (self._clip_norm / (gradient.norm() + 1e-6)).clamp(max=1)
        self._optimizer.param_groups[0]["lr"] = next(self._rates)
        self._weights.grad = gradient
        self._optimizer.step()
        self._weights.grad = None

    def state(self) -> dict[str, Tensor]:
        """Return views of it, as PARAMETER/KIND."""
        tensors: dict[str, Tensor] = {}
        for state in self._optimizer.state.values():
            for kind, flat in state.items():
                parts = self._views(flat) if flat.dim() else [flat] * len(self._parameters)
                tensors |= {f"{n}/{kind}": t for n, t in zip(self._parameters, parts, strict=True)}
        return tensors

    def _views(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(flat.split(self._sizes), self._parameters.values(), strict=True)
        return [part[: parameter.numel()].view_as(parameter) for part, parameter in pairs]


def _optimizer(config: DenseOptimizerConfig, weights: Tensor) -> torch.optim.Optimizer:
    decay = config.weight_decay
    if decay is None:
        decay = ADAMW_DECAY if config.name == "adamw" else 0
    if config.name == "sgd":
        return torch.optim.SGD([weights], config.lr, weight_decay=decay)
    if config.name == "adagrad":
        # Fused, it needs no temporary as large as the weights. torch has that kernel for a GPU,
        # but its class still refuses one.
        adagrad = torch.optim.Adagrad(
            [weights], config.lr, weight_decay=decay, eps=config.eps, fused=True
        )
        adagrad._need_device_dtype_check_for_fused = False
        return adagrad
    kind = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
    optimizer = kind([weights], config.lr, config.betas, config.eps, decay, fused=True)
    # Made at the first step, the state would sit for good amid a lane's short-lived blocks.
    moments = {name: torch.zeros_like(weights) for name in ("exp_avg", "exp_avg_sq")}
    optimizer.state[weights] = {"step": weights.new_zeros(()), **moments}
    return optimizer
