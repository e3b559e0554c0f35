"""A scorer's dense model: the forward pass, eager or as one CUDA graph."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from trainer.checkpoint.reader import CheckpointReader
from trainer.models.build import blank_batch, flat_inputs, forward, shapes_of
from trainer.models.capture import capture
from trainer.models.objective import Objective, beside
from trainer.models.towers import Tower
from trainer.models.trial import own_columns
from trainer.tasks.build import build_task

MAX_MODELS = 256  # that one process may compile


class DenseModel:
    """A checkpoint's dense model on one device, from embeddings to logits or a tower's vectors."""

    def __init__(self, saved: CheckpointReader, device: torch.device, dtype: torch.dtype) -> None:
        self._spec = saved.config.model_spec
        self._shapes = shapes_of(self._spec)
        self._dtype = dtype
        self._model = saved.model().to(device)
        task = build_task(saved.config)
        self._objective = Objective.of(self._model, self._spec, task)
        has_metrics = self._objective and self._objective.has_metrics
        self.own_columns = own_columns(self._spec, task) if has_metrics else ()
        self._device = device
        self._graph: Callable[..., Sequence[Tensor]] | None = None
        # Of a retrieval model, the graph has the query tower, which every row to rank for needs.
        self._graphed: Tower | None = "query" if self._spec.retrieval else None
        self.batch_size: int | None = None  # that of the graph, if there is one
        self.warning: str | None = None  # why the model could not be captured

    def capture(self, batch_size: int) -> None:
        """Compile and capture the model for this batch size. If that fails, stay eager."""
        with self._device:
            blank = blank_batch(self._shapes, batch_size, self._dtype)
        compiled = partial(torch.compile(self._eager, fullgraph=True, dynamic=False), self._graphed)
        # To the compiler, all models that a process loads are variants of one function.
        variants = torch._dynamo.config.patch(recompile_limit=MAX_MODELS)
        with torch.no_grad(), variants, warnings.catch_warnings():
            # The compiler would advise switching TF32 on, but fp32 is meant.
            warnings.filterwarnings("ignore", "TensorFloat32")
            graph, self.warning = capture(compiled, blank, self._model, self._spec)
        if graph:
            self._graph = graph
            self.batch_size = batch_size

    @torch.no_grad()
    def logits(
        self,
        dense: Tensor,
        merged: list[Tensor],
        lengths: list[Tensor],
        labelled: list[Tensor],
        tower: Tower | None,
    ) -> Tensor:
        """Return the logits [batch, outputs], or else one `tower`'s vectors [batch, width].

        `dense` is [batch, dense width]. `merged` has the pooled features [batch, pooled width] and
        then each sequence [batch, length, dim], whose `lengths` [batch] any times follow. If the
        labels and the sample weights are in `labelled`, the model's own metrics come too.
        """
        if self._objective and labelled:
            labels, weights = labelled
            inputs = flat_inputs(self._shapes, self._dtype, dense, *merged, *lengths)
            return beside(*self._objective(self._dtype, labels, weights, inputs))
        graph = self._graph if tower == self._graphed else None
        (logits,) = (graph or partial(self._eager, tower))(dense, *merged, *lengths)
        return logits.clone()  # the graph's next replay overwrites its output

    def _eager(self, tower: Tower | None, *batch: Tensor) -> list[Tensor]:
        return [forward(self._model, self._spec, self._shapes, self._dtype, *batch, tower=tower)]
