"""A retrieval step's loss: each worker's queries against the negatives of the global batch.

Every row of a batch has an item, which may serve as a negative: see `data/loader/negatives.py`.
The workers gather those items' vectors, and send back the sum of their gradients.
"""

from collections.abc import Callable
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.models.towers import Vectors
from trainer.ops.jagged import joined
from trainer.ops.sampled_softmax import Candidates, Queries, block_rows, losses_and_gradients
from trainer.ops.sequences import Jagged
from trainer.runtime.comm import Communicator


class Predictions(NamedTuple):
    """A worker's part of the loss, before it has met the other workers' negatives."""

    queries: Queries  # the samples' own, and then one for each token of the history
    samples: Tensor  # [queries]: whose each is; one that predicts nothing has the next number
    candidates: Candidates  # [rows]


def predictions_of(
    vectors: Vectors,
    history: tuple[Jagged, Tensor] | None,
    candidates: Candidates,
    weights: Tensor,
) -> Predictions:
    """Pair each query with its item. All vectors get the type of the `candidates`'.

    `history` comes with its tokens' ids, and `weights` [samples] are the samples' in the loss.
    """
    count = vectors.queries.shape[0]
    dtype = candidates.vectors.dtype
    samples = torch.arange(count, device=weights.device)
    parts = [
        (vectors.queries.to(dtype), candidates.vectors[:count], candidates.ids[:count], samples)
    ]
    if history and vectors.earlier is not None and vectors.history is not None:
        tokens, ids = history
        places = tokens.places()
        samples = places.samples.where(places.is_real, count)
        parts.append((vectors.earlier.to(dtype), vectors.history.to(dtype), ids, samples))
    queries, items, ids, samples = (joined([*columns]) for columns in zip(*parts, strict=True))
    weights = torch.cat([weights, weights.new_zeros(1)]).index_select(0, samples)
    return Predictions(Queries(queries, items, ids, weights), samples, candidates)


class RetrievalLoss:
    """Turns `Predictions` into a loss. All workers call it together."""

    def __init__(self, comm: Communicator, samples: int, compiles: bool) -> None:
        """`samples` is how many of a worker's rows have queries."""
        self._comm = comm
        self._samples = samples
        self._compiles = compiles
        self._block: Callable[[Queries, Candidates], tuple[Tensor, ...]] = losses_and_gradients
        if compiles:
            self._block = torch.compile(losses_and_gradients, fullgraph=True, dynamic=False)

    def __call__(self, predictions: Predictions) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the losses, and [samples, 2] for the `Meter`.

        That has each sample's summed loss, and the number of items that it has predicted.
        """
        queries, samples, candidates = predictions
        losses, *gradients = self._with_gradients(_detached(queries), _detached(candidates))
        inputs = queries.vectors, queries.items, candidates.vectors
        loss = _WithGradients.apply(losses @ queries.weights, gradients, *inputs)
        columns = torch.stack([losses, torch.ones_like(losses)], dim=1)
        return loss, columns.new_zeros(self._samples + 1, 2).index_add_(0, samples, columns)[:-1]

    def _with_gradients(self, queries: Queries, own: Candidates) -> list[Tensor]:
        """Return the losses, and the gradients of the queries, their items and own candidates."""
        comm = self._comm
        candidates = Candidates._make(map(comm.all_gather, own))
        if candidates.ids.is_cpu:  # there shapes may vary, so blank rows need not be scored
            is_offered = candidates.log_q < torch.inf
            is_offered[0] = True  # there must be one
            offered = Candidates._make(x[is_offered] for x in candidates)
            *results, of_offered = self._in_blocks(queries, offered)
            gradient = torch.zeros(candidates.vectors.shape).index_put_((is_offered,), of_offered)
        else:
            *results, gradient = self._in_blocks(queries, candidates)
        comm.all_reduce(gradient)
        return [*results, gradient.chunk(comm.size)[comm.rank].to(own.vectors.dtype)]

    def _in_blocks(self, queries: Queries, candidates: Candidates) -> list[Tensor]:
        """Return `losses_and_gradients` for any number of queries."""
        rows = block_rows(len(candidates.ids), on_gpu=not candidates.ids.is_cpu)
        blocks = ceil(len(queries.ids) / rows)
        results = []
        total = None
        for block in zip(*(x.tensor_split(blocks) for x in queries), strict=True):
            if self._compiles and len(queries.ids) > self._samples:  # the tokens' number varies
                for tensor in block:
                    torch._dynamo.mark_dynamic(tensor, 0)
            *of_queries, gradient = self._block(Queries._make(block), candidates)
            results.append(of_queries)
            total = gradient if total is None else total.add_(gradient)
        assert total is not None
        return [*(joined([*parts]) for parts in zip(*results, strict=True)), total]


def _detached(tensors: Any) -> Any:
    return type(tensors)._make(x.detach() for x in tensors)


class _WithGradients(torch.autograd.Function):
    """Gives a loss the gradients that have been worked out for its inputs. It must be the root."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients
