"""The dense model's part of a step: forward and backward, all-reduce, update.

Every worker has a full copy of the dense model. Autograd stops at the embeddings, whose gradients
are returned for other stages to apply. With `train.compile` on a GPU, forward and backward are
compiled once, for sequences of any number of tokens.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.config import Config
from trainer.core.sections.optimizer import Rates
from trainer.core.sections.train import local_batch_size
from trainer.data.loader.sampler import cut
from trainer.models.build import build_model, check_weights, computing_in, logits_of, shapes_of
from trainer.models.capture import capture, state_of
from trainer.models.config import OwnModelConfig
from trainer.models.dropout import SampleSeeds
from trainer.models.interface import Inputs, jagged_inputs
from trainer.models.layers import AutocastLinear
from trainer.models.objective import LOSS, Objective, beside
from trainer.models.towers import Tower, training_vectors
from trainer.models.trial import own_columns
from trainer.ops.sampled_softmax import Candidates
from trainer.ops.sequences import LEAST_TOKENS, Jagged, SequenceIds
from trainer.runtime.comm import Communicator
from trainer.runtime.cpu import fastest_products
from trainer.tasks.task import Task
from trainer.training.optimizer import DenseOptimizer, FlatGradient
from trainer.training.retrieval_loss import Predictions, RetrievalLoss, predictions_of

# The most tokens of the batch that the model is compiled on. The kernels are tuned for that size.
BLANK_TOKENS = 2**15
# From so many samples times weights, a CPU's products outweigh the cost of their calls.
LARGE_PASS = 2**25


class DenseBatch(NamedTuple):
    """What the dense pass takes. `rows` are the worker's samples, and then any negatives."""

    dense: Tensor  # [rows, dense width]
    pooled: Tensor  # [rows, pooled width]
    sequences: list[Tensor]  # each [tokens, dim]
    sequence_ids: list[SequenceIds]
    target_ids: Tensor | None  # [rows], under retrieval: each item's table row, or -1
    labels: Tensor  # [rows, labels]
    sample_weights: Tensor  # [rows]


def global_positions(config: Config, comm: Communicator) -> Tensor:
    """Return the position [rows] in the global batch of each of a worker's rows.

    Those of rows that are no samples mean nothing.
    """
    first = cut(config.train.batch_size, comm.size, comm.rank).start
    rows = config.embedding_spec.local_rows(comm.size)
    return torch.arange(first, first + rows, dtype=torch.int32, device=comm.device)


class Dense:
    """One worker's dense model, with its optimizer. It is trained on its own loss, or the task's.

    Wherever it returns logits, any `own_columns` follow them, as in `Objective`. In their place,
    a retrieval model has the two columns of `RetrievalLoss`.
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
        # It is counted on the device, so that a replayed graph draws each step's own masks.
        self.step = torch.full((), rates.done, dtype=torch.int32, device=comm.device)
        self._seeds = SampleSeeds(config.run.seed, global_positions(config, comm))

        self.model = build_model(self._spec).to(comm.device)
        self._is_custom = isinstance(config.model, OwnModelConfig)
        if self._is_custom:  # it may have drawn from a generator that no seed reaches
            self._broadcast(state_of(self.model))
        self._objective = Objective.of(self.model, self._spec, task)
        self.own_columns = own_columns(self._spec, task) if self._objective else ()
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._parameters = list(trained.values())
        in_bf16 = set[Tensor]()
        if self._dtype == torch.bfloat16 and not self._is_custom:
            in_bf16 = {x.weight for x in self.model.modules() if isinstance(x, AutocastLinear)}
        settings = config.optimizer.dense
        self._optimizer = DenseOptimizer(settings, trained, rates, comm.device, in_bf16)

        self.warning: str | None = None  # why the model could not be captured
        self._samples = local_batch_size(config.train.batch_size, comm.size)
        # Attention makes many small products, and so may a user's model.
        self._has_large_products = (
            not (on_gpu or self._is_custom or self._shapes.sequences)
            and self._samples * sum(p.numel() for p in self._parameters) >= LARGE_PASS
        )
        # All of the forward pass that needs no other worker. It is what gets compiled.
        self._eager_pass = self._predictions if self._spec.retrieval else self._loss
        self._local_pass: Callable[[DenseBatch], Any] = self._eager_pass
        self._retrieval_loss = RetrievalLoss(comm, self._samples, config.train.is_graphed(on_gpu))
        if config.train.is_graphed(on_gpu):
            self._compile()

    def can_be_captured(self, training: bool) -> bool:
        """Return whether a graph may stand in for it. A user's model is tried only in training."""
        return not self._is_custom or (training and not self.warning)

    def forward_backward(
        self, batch: DenseBatch
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        """Return the logits [batch, outputs], and the gradients of the embeddings and weights."""
        self._set_training(True)
        self.step.add_(1)
        with fastest_products() if self._has_large_products else nullcontext():
            logits, pooled_grad, *rest = self._differentiate(batch)
        if self._is_custom:
            self._optimizer.gather()
        count = len(batch.sequences)
        sequence_grads = [gradient.contiguous() for gradient in rest[:count]]
        pieces = rest[count:]
        return logits, pooled_grad, sequence_grads, pieces

    def flat(self, pieces: list[Tensor]) -> Tensor:
        """Join the weights' gradients into one tensor, for an all-reduce."""
        return self._optimizer.flat(pieces)

    def update(self, summed_gradient: FlatGradient) -> None:
        self._optimizer.step(summed_gradient)

    def score(self, batch: DenseBatch, tower: Tower | None) -> Tensor:
        """Return in eval mode what training does as logits, or else one tower's vectors."""
        self._set_training(False)
        if tower:
            with computing_in(self._dtype, batch.dense.device):
                return logits_of(self.model, self._inputs(batch, seeds=None), self._spec, tower)
        if self._spec.retrieval:
            return self._retrieval_loss(self._predictions(batch))[1]
        logits, columns = self._forward(batch, seeds=None)
        return beside(logits, columns) if self._objective else logits

    def share_statistics(self) -> None:
        """Give all workers rank 0's buffers, such as batch statistics, which checkpoints save."""
        if self._is_custom:
            self._broadcast(self.model.buffers())

    def tensors(self) -> dict[str, Tensor]:
        """Return the model's weights and each one's optimizer state, by name."""
        masters = self._optimizer.masters
        held = self.model.state_dict(keep_vars=True).items()
        weights = {name: masters.get(tensor, tensor).detach() for name, tensor in held}
        parts = {"model": weights, "optimizer": self._optimizer.state()}
        return {f"{part}/{name}": t for part, state in parts.items() for name, t in state.items()}

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Copy in all the weights and any optimizer state, named as `tensors` names them."""
        check_weights(self.model, saved, f"run.dir: {self._config.model.name}")
        for name, tensor in self.tensors().items():
            if name in saved:  # a weight that is new, or was frozen until now, has no state
                tensor.copy_(saved[name])
        self._optimizer.round()

    def _compile(self) -> None:
        """Compile the loss and its backward, and try to capture them. If that fails, stay eager."""
        with self._comm.device:
            blank = self._blank_batch()
        options: dict[str, Any] = {
            "combo_kernels": not self._is_custom,  # one launch then serves many weights' casts
            # Otherwise its choice of kernels would hold only for some numbers of tokens.
            "triton.mix_order_reduction_non_strict_mode": bool(blank.sequences),
        }
        compiled = torch.compile(self._eager_pass, fullgraph=True, dynamic=False, options=options)
        self._local_pass = lambda batch: compiled(with_any_tokens(batch))
        _, self.warning = capture(lambda: self._differentiate(blank), [], self.model, self._spec)
        if self.warning:
            self._local_pass = self._eager_pass
        if self._is_custom:
            self._optimizer.gather()

    def _blank_batch(self) -> DenseBatch:
        """Return a batch of zeros, whose tokens are shared evenly among its samples."""
        shapes = self._shapes
        rows = self._config.embedding_spec.local_rows(self._comm.size)
        samples = torch.arange(rows + 1).clamp(max=self._samples)
        sequences = []
        sequence_ids = []
        for name, (max_length, dim) in shapes.sequences.items():
            real = min(self._samples * max_length, BLANK_TOKENS)
            ids = torch.zeros(real + LEAST_TOKENS, dtype=torch.int64)
            times = ids.clone() if name in shapes.times else None
            sequences.append(torch.zeros(len(ids), dim, dtype=self._dtype))
            sequence_ids.append(SequenceIds(samples * real // self._samples, ids, times))
        return DenseBatch(
            dense=torch.zeros(rows, shapes.dense),
            pooled=torch.zeros(rows, shapes.pooled, dtype=self._dtype),
            sequences=sequences,
            sequence_ids=sequence_ids,
            target_ids=torch.zeros(rows, dtype=torch.int64) if self._spec.retrieval else None,
            labels=torch.zeros(rows, len(shapes.labels)),
            sample_weights=torch.zeros(rows),
        )

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""
        for tensor in tensors:
            tensor.data.copy_(self._comm.broadcast(tensor.data))
        if self._comm.device.type != "cpu":  # lanes do not wait for work issued outside them
            torch.accelerator.synchronize(self._comm.device)

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def _inputs(self, batch: DenseBatch, seeds: Tensor | None) -> Inputs:
        """Only a user's model also gets its sequences padded."""
        sequences = self._shapes.sequences.items()
        jagged = {
            name: Jagged(values, ids.offsets, shape[0], ids.times)
            for (name, shape), values, ids in zip(
                sequences, batch.sequences, batch.sequence_ids, strict=True
            )
        }
        pooled = batch.pooled.to(self._dtype)
        return jagged_inputs(self._shapes, batch.dense, pooled, jagged, seeds, self._is_custom)

    def _forward(self, batch: DenseBatch, seeds: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits, and the columns of the model's own `Objective`."""
        inputs = self._inputs(batch, seeds)
        if self._objective:
            return self._objective(self._dtype, batch.labels, batch.sample_weights, inputs)
        with computing_in(self._dtype, batch.dense.device):
            return logits_of(self.model, inputs, self._spec), {}

    def _loss(self, batch: DenseBatch) -> tuple[Tensor, Tensor]:
        """Return this worker's part of the global batch's loss, and the logits."""
        logits, columns = self._forward(batch, self._seeds.at(self.step))
        weights = batch.sample_weights
        if LOSS in columns:
            summed = (weights * columns[LOSS]).sum()
        else:
            summed = self._task.loss(logits, batch.labels, weights[:, None] * self._loss_weights)
        results = beside(logits, columns) if columns else logits.detach()
        # Dividing by the full global batch leaves a sample its weight, also in a short batch.
        return summed / self._config.train.batch_size, results

    def _predictions(self, batch: DenseBatch) -> Predictions:
        """Return a retrieval task's queries and items. Its rows have log q in place of a label."""
        assert self._spec.retrieval is not None and batch.target_ids is not None
        inputs = self._inputs(batch, self._seeds.at(self.step))
        with computing_in(self._dtype, batch.dense.device):
            vectors = training_vectors(self.model, inputs, self._spec, self._samples)
        history = None
        if name := self._spec.retrieval.history:
            ids = batch.sequence_ids[[*self._shapes.sequences].index(name)].ids
            history = inputs.jagged[name], ids
        candidates = Candidates(vectors.items.to(self._dtype), batch.target_ids, batch.labels[:, 0])
        weights = batch.sample_weights[: self._samples] / self._config.train.batch_size
        return predictions_of(vectors, history, candidates, weights)

    def _differentiate(self, batch: DenseBatch) -> list[Tensor]:
        """Return the logits, each embedding input's gradient, and each weight's, flattened."""
        embeddings = [x.detach().requires_grad_() for x in (batch.pooled, *batch.sequences)]
        found = self._local_pass(batch._replace(pooled=embeddings[0], sequences=embeddings[1:]))
        loss, logits = self._retrieval_loss(found) if self._spec.retrieval else found
        # Autograd's own thread would take a second cuBLAS workspace.
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(loss, embeddings + self._parameters, materialize_grads=True)
        count = len(embeddings)
        return [
            logits,
            *grads[:count],
            *(x.to_dense().contiguous().view(-1) for x in grads[count:]),
        ]


def with_any_tokens(batch: DenseBatch) -> DenseBatch:
    """Tell the compiler that the numbers of tokens vary, as capacities do. No other size does."""
    for values, (_, ids, times) in zip(batch.sequences, batch.sequence_ids, strict=True):
        for tensor in (values, ids) if times is None else (values, ids, times):
            torch._dynamo.mark_dynamic(tensor, 0)
    return batch
