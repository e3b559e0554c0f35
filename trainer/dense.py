"""The dense model's part of a step: forward and backward, all-reduce, update."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.config import Config, DenseOptimizerConfig
from trainer.data.reader import local_batch_size
from trainer.graph import Graph
from trainer.models.build import build_model, feature_dims
from trainer.peers import Peers

ALIGNMENT = 64  # floats; matrix products are slow on weights that start anywhere


class Dense:
    def __init__(self, config: Config, peers: Peers) -> None:
        self._peers, self._batch_size = peers, config.train.batch_size
        on_gpu = peers.device.type == "cuda"
        self._dtype = torch.bfloat16 if config.train.uses_bf16(on_gpu) else torch.float32

        self.model = build_model(config).to(peers.device)
        self._parameters = list(self.model.parameters())
        # Weights and gradients each lie in one tensor. That makes one all-reduce, which adds up
        # the same way every run, and an optimizer step of a few kernels that the host issues fast.
        self._sizes = [-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in self._parameters]
        self._weights = torch.zeros(sum(self._sizes), device=peers.device)
        self._padding = torch.zeros(ALIGNMENT, device=peers.device)
        for parameter, view in zip(self._parameters, self._views(self._weights), strict=True):
            parameter.data = view.copy_(parameter.data)
        self._optimizer = _optimizer(config.optimizer.dense, self._weights, on_gpu)

        self._loss: Callable[..., tuple[Tensor, Tensor]] = self._eager_loss
        self._differentiate: Callable[..., Sequence[Tensor]] = self._eager_differentiate
        if on_gpu and config.train.compile:
            self._loss = torch.compile(self._eager_loss, fullgraph=True, dynamic=False)
            self._differentiate = Graph(self._eager_differentiate, self._blank_inputs(config))

    def forward_backward(
        self, dense: Tensor, embeddings: Tensor, labels: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the embeddings' gradient and the weights' flat gradient."""
        logits, gradient, *pieces = self._differentiate(dense, embeddings, labels, mask)
        # All three are copies, as the graph's next replay overwrites its outputs.
        return logits.clone(), gradient.to(embeddings.dtype, copy=True), torch.cat(pieces)

    def all_reduce(self, weight_gradient: Tensor) -> Tensor:
        self._peers.all_reduce(weight_gradient)
        return weight_gradient

    def update(self, summed_gradient: Tensor) -> None:
        self._weights.grad = summed_gradient
        self._optimizer.step()
        self._weights.grad = None

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        mixed = self._dtype != torch.float32
        # Autocast's cache of cast weights would outlive a graph's capture.
        with torch.autocast(dense.device.type, torch.bfloat16, mixed, cache_enabled=False):
            return self.model(dense, embeddings.to(self._dtype))

    def tensors(self) -> dict[str, Tensor]:
        """Return the model's weights and each one's optimizer state, by name."""
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        names = [name for name, _ in self.model.named_parameters()]
        for state in self._optimizer.state.values():
            for kind, flat in state.items():
                parts = self._views(flat) if flat.dim() else [flat] * len(names)
                tensors |= {f"optimizer/{n}/{kind}": t for n, t in zip(names, parts, strict=True)}
        return tensors

    def load(self, saved: Mapping[str, Tensor], with_state: bool) -> None:
        """The way back of `tensors`."""
        for name, tensor in self.tensors().items():
            if with_state or name.startswith("model/"):
                tensor.copy_(saved[name])

    def _views(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(flat.split(self._sizes), self._parameters, strict=True)
        return [part[: parameter.numel()].view_as(parameter) for part, parameter in pairs]

    def _eager_loss(
        self, dense: Tensor, embeddings: Tensor, labels: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = self.forward(dense, embeddings)
        # Dividing by the full global batch gives every sample one weight, also in a short batch.
        losses = F.binary_cross_entropy_with_logits(logits, labels, mask, reduction="sum")
        return losses / self._batch_size, logits.detach()

    def _eager_differentiate(
        self, dense: Tensor, embeddings: Tensor, labels: Tensor, mask: Tensor
    ) -> list[Tensor]:
        embeddings = embeddings.detach().requires_grad_()
        loss, logits = self._loss(dense, embeddings, labels, mask)
        # Autograd's own thread would take a second cuBLAS workspace.
        with torch.autograd.set_multithreading_enabled(False):
            gradient, *others = torch.autograd.grad(loss, [embeddings, *self._parameters])
        pieces = []
        for other, size in zip(others, self._sizes, strict=True):
            pieces.append(other.flatten())
            if gap := size - other.numel():
                pieces.append(self._padding[:gap])
        return [logits, gradient, *pieces]

    def _blank_inputs(self, config: Config) -> list[Tensor]:
        batch = local_batch_size(self._batch_size, self._peers.size)
        with self._peers.device:
            embeddings = torch.zeros(batch, sum(feature_dims(config)), dtype=self._dtype)
            dense = torch.zeros(batch, config.data.dense_width)
            return [dense, embeddings, torch.zeros(batch), torch.zeros(batch)]


def _optimizer(
    config: DenseOptimizerConfig, weights: Tensor, on_gpu: bool
) -> torch.optim.Optimizer:
    if config.name == "sgd":
        return torch.optim.SGD([weights], config.lr)
    if config.name == "adagrad":
        # Fused, it needs no temporary as large as the weights. torch has that kernel for a GPU,
        # but its class still refuses one.
        adagrad = torch.optim.Adagrad([weights], config.lr, eps=config.eps, fused=on_gpu)
        adagrad._need_device_dtype_check_for_fused = False
        return adagrad
    kind = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
    optimizer = kind([weights], config.lr, config.betas, config.eps, fused=on_gpu)
    # Made at the first step, the state would sit for good amid a lane's short-lived blocks.
    moments = {name: torch.zeros_like(weights) for name in ("exp_avg", "exp_avg_sq")}
    optimizer.state[weights] = {"step": weights.new_zeros(()), **moments}
    return optimizer
