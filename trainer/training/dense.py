"""The dense model's part of a step: forward and backward, all-reduce, update.

Every worker has a full copy of the dense model. Autograd stops at the embeddings, whose gradients
are returned for other stages to apply. With `train.compile` on a GPU, forward and backward are
compiled.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.config import Config
from trainer.core.sections.optimizer import Rates
from trainer.core.sections.train import local_batch_size
from trainer.models.build import blank_batch, build_model, check_weights, forward, shapes_of
from trainer.models.capture import capture, state_of
from trainer.models.config import OwnModelConfig
from trainer.models.objective import LOSS, Objective, beside
from trainer.models.trial import own_columns
from trainer.runtime.comm import Communicator
from trainer.tasks.task import Task
from trainer.training.optimizer import DenseOptimizer


class Dense:
    """One worker's dense model, with its optimizer. It is trained on its own loss, or the task's.

    A CUDA graph takes only tensors, so the private methods pass a batch as a flat list: labels,
    sample weights, dense features, pooled embeddings, each sequence, and each sequence's lengths.

    Wherever it returns logits, any `own_columns` follow them, as in `Objective`.
    """

    def __init__(self, config: Config, task: Task, comm: Communicator, rates: Rates) -> None:
        """`rates` yields the learning rate of each step to come."""
        self._config = config
        self._task = task
        self._comm = comm
        self._spec = config.model_spec
        self._shapes = shapes_of(self._spec)
        on_gpu = comm.device.type == "cuda"
        self._dtype = torch.bfloat16 if config.train.uses_bf16(on_gpu) else torch.float32
        self._loss_weights = torch.tensor(task.loss_weights, device=comm.device)
        self._embedding_inputs = 1 + len(self._shapes.sequences)  # the pooled, and each sequence

        self.model = build_model(self._spec).to(comm.device)
        self._is_custom = isinstance(config.model, OwnModelConfig)
        if self._is_custom:  # it may have drawn from a generator that no seed reaches
            self._broadcast(state_of(self.model))
        self._objective = Objective.of(self.model, self._spec, self._shapes, task)
        self.own_columns = own_columns(self._spec, task) if self._objective else ()
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._parameters = list(trained.values())
        self._optimizer = DenseOptimizer(config.optimizer.dense, trained, rates, comm.device)

        self.warning: str | None = None  # why the model could not be captured
        self._loss: Callable[..., tuple[Tensor, Tensor]] = self._eager_loss
        if config.train.is_graphed(on_gpu):
            self._compile()

    def can_be_captured(self, training: bool) -> bool:
        """Return whether a graph may stand in for it. A user's model is tried only in training."""
        return not self._is_custom or (training and not self.warning)

    def forward_backward(
        self,
        dense: Tensor,
        pooled: Tensor,
        sequences: list[Tensor],
        lengths: list[Tensor],
        labels: Tensor,
        sample_weights: Tensor,
    ) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
        """Return the logits [batch, outputs], and the gradients of the embeddings and weights.

        `dense` is [batch, dense width], `pooled` [batch, pooled width], each sequence
        [batch, length, dim] with its lengths [batch], `labels` [batch, labels] and
        `sample_weights` [batch]. The weights' gradient is flat, as the optimizer lays it out.
        """
        self._set_training(True)
        logits, pooled_grad, *rest = self._differentiate(
            labels, sample_weights, dense, pooled, *sequences, *lengths
        )
        if self._is_custom:
            self._optimizer.gather()
        sequence_grads = [gradient.contiguous() for gradient in rest[: len(sequences)]]
        return logits, pooled_grad, sequence_grads, self._optimizer.flat(rest[len(sequences) :])

    def all_reduce(self, weight_gradient: Tensor) -> Tensor:
        """Sum the flat gradient over all workers, in place."""
        self._comm.all_reduce(weight_gradient)
        return weight_gradient

    def update(self, summed_gradient: Tensor) -> None:
        self._optimizer.step(summed_gradient)

    def score(
        self,
        dense: Tensor,
        pooled: Tensor,
        sequences: list[Tensor],
        lengths: list[Tensor],
        labels: Tensor,
        sample_weights: Tensor,
    ) -> Tensor:
        """Return the logits [batch, outputs] in eval mode, for inputs as in `forward_backward`."""
        self._set_training(False)
        batch = dense, pooled, *sequences, *lengths
        if self._objective:
            return beside(*self._objective(self._dtype, labels, sample_weights, *batch))
        return self._forward(*batch)

    def share_statistics(self) -> None:
        """Give all workers rank 0's buffers, such as batch statistics, which checkpoints save."""
        if self._is_custom:
            self._broadcast(self.model.buffers())

    def tensors(self) -> dict[str, Tensor]:
        """Return the model's weights and each one's optimizer state, by name."""
        parts = {"model": self.model.state_dict(), "optimizer": self._optimizer.state()}
        return {f"{part}/{name}": t for part, state in parts.items() for name, t in state.items()}

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Copy in all the weights and any optimizer state, named as `tensors` names them."""
        check_weights(self.model, saved, f"run.dir: {self._config.model.name}")
        for name, tensor in self.tensors().items():
            if name in saved:  # a weight that is new, or was frozen until now, has no state
                tensor.copy_(saved[name])

    def _compile(self) -> None:
        """Compile the loss and its backward, and try to capture them. If that fails, stay eager."""
        batch = local_batch_size(self._config.train.batch_size, self._comm.size)
        with self._comm.device:
            targets = torch.zeros(batch, len(self._shapes.labels)), torch.zeros(batch)
            blank = [*targets, *blank_batch(self._shapes, batch, self._dtype)]
        # One launch then serves the small casts of many weights.
        options: dict[str, Any] = {"combo_kernels": not self._is_custom}
        self._loss = torch.compile(self._eager_loss, fullgraph=True, dynamic=False, options=options)
        _, self.warning = capture(self._differentiate, blank, self.model, self._spec)
        if self.warning:
            self._loss = self._eager_loss
        self._optimizer.gather()

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""
        for tensor in tensors:
            tensor.data.copy_(self._comm.broadcast(tensor.data))
        if self._comm.device.type != "cpu":  # lanes do not wait for work issued outside them
            torch.accelerator.synchronize(self._comm.device)

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def _forward(self, *batch: Tensor) -> Tensor:
        return forward(self.model, self._spec, self._shapes, self._dtype, *batch)

    def _eager_loss(self, labels: Tensor, weights: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return this worker's part of the global batch's loss, and the logits."""
        columns: dict[str, Tensor] = {}
        if self._objective:
            logits, columns = self._objective(self._dtype, labels, weights, *batch)
        else:
            logits = self._forward(*batch)
        if LOSS in columns:
            summed = (weights * columns[LOSS]).sum()
        else:
            summed = self._task.loss(logits, labels, weights[:, None] * self._loss_weights)
        results = beside(logits, columns) if columns else logits.detach()
        # Dividing by the full global batch leaves a sample its weight, also in a short batch.
        return summed / self._config.train.batch_size, results

    def _differentiate(
        self, labels: Tensor, weights: Tensor, dense: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        """Return the logits, each embedding input's gradient, and the flat gradient's pieces."""
        count = self._embedding_inputs
        embeddings = [x.detach().requires_grad_() for x in rest[:count]]
        loss, logits = self._loss(labels, weights, dense, *embeddings, *rest[count:])
        # Autograd's own thread would take a second cuBLAS workspace.
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(loss, embeddings + self._parameters, materialize_grads=True)
        return [logits, *grads[:count], *self._optimizer.pieces(grads[count:])]
