"""Calls a retrieval model's two towers, each on its own side of a batch.

A retrieval model has `query_tower(inputs)` and `item_tower(inputs)` in place of `forward`. Neither
sees the other's inputs, so a query cannot learn its label, and items' vectors can be computed once.
Any temperature is applied here, so that everywhere else a score is a plain dot product.
"""

import inspect
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.core.errors import UserError
from trainer.models.config import ModelSpec
from trainer.models.interface import Inputs

Tower = Literal["query", "item"]


class Vectors(NamedTuple):
    """What a training batch's loss is made from. All are [..., width]."""

    queries: Tensor  # [samples]
    items: Tensor  # [rows]: each sample's label, and then the negatives
    # If the task has a `history`, for each of its tokens: the query before it, and its own item.
    earlier: Tensor | None
    history: Tensor | None


def check_towers(model: nn.Module, spec: ModelSpec) -> None:
    """Raise unless a model can do a retrieval task."""
    subject = f"model.name: {spec.model.name}"
    for name in ("query_tower", "item_tower"):
        if not callable(getattr(model, name, None)):
            raise UserError(f"{subject} has no method or module {name}, which retrieval needs.")
    for name in ("loss", "metrics"):
        if inspect.isfunction(getattr(type(model), name, None)):
            raise UserError(
                f"{subject} has a method {name}, which retrieval never calls. Remove it."
            )


def query_vectors(model: Any, inputs: Inputs, spec: ModelSpec) -> Tensor:
    """Return each row's query [rows, width]."""
    return _queries(model, inputs, spec, inputs.dense.shape[0])[0]


def item_vectors(model: Any, inputs: Inputs, spec: ModelSpec) -> Tensor:
    """Return each row's item [rows, width]."""
    return _items(model, _side(inputs, spec, "item", inputs.dense.shape[0]), spec)


def training_vectors(model: Any, inputs: Inputs, spec: ModelSpec, samples: int) -> Vectors:
    """Only the first `samples` rows have queries."""
    assert spec.retrieval is not None
    queries, earlier = _queries(model, inputs, spec, samples)
    items = item_vectors(model, inputs, spec)
    if queries.shape[1] != items.shape[1]:
        raise UserError(
            f"model.name: {spec.model.name} has queries of width {queries.shape[1]} and items of "
            f"width {items.shape[1]}. Make them equal."
        )
    if not spec.retrieval.history:
        return Vectors(queries, items, None, None)
    tokens = inputs.jagged[spec.retrieval.history].values
    as_items = Inputs(
        tokens.new_zeros(tokens.shape[0], 0), tokens, {spec.retrieval.target: tokens}, {}
    )
    earlier = _as_query(_checked(earlier, tokens.shape[0], "query_tower", spec), spec)
    return Vectors(queries, items, earlier, _items(model, as_items, spec))


def _queries(model: Any, inputs: Inputs, spec: ModelSpec, rows: int) -> tuple[Tensor, Any]:
    assert spec.retrieval is not None
    found = model.query_tower(_side(inputs, spec, "query", rows))
    earlier = None
    if spec.retrieval.history:
        if not (isinstance(found, tuple) and len(found) == 2):
            raise UserError(
                f"model.name: under tasks.{spec.retrieval.label}.history, {spec.model.name}."
                "query_tower must return two tensors: each sample's query, and the query before "
                "each token of the history."
            )
        found, earlier = found
    return _as_query(_checked(found, rows, "query_tower", spec), spec), earlier


def _items(model: Any, inputs: Inputs, spec: ModelSpec) -> Tensor:
    assert spec.retrieval is not None
    items = _checked(model.item_tower(inputs), inputs.dense.shape[0], "item_tower", spec)
    return _unit(items) if spec.retrieval.task.temperature else items


def _as_query(vectors: Tensor, spec: ModelSpec) -> Tensor:
    assert spec.retrieval is not None
    temperature = spec.retrieval.task.temperature
    return _unit(vectors) / temperature if temperature else vectors


def _unit(vectors: Tensor) -> Tensor:
    # A keyed table's unknown row may be zeros, and its gradient must stay moderate.
    return F.normalize(vectors.float(), dim=1, eps=1e-3)


def _checked(vectors: Any, rows: int, tower: str, spec: ModelSpec) -> Tensor:
    if not isinstance(vectors, Tensor) or vectors.dim() != 2 or vectors.shape[0] != rows:
        found = f"shape {list(vectors.shape)}" if isinstance(vectors, Tensor) else type(vectors)
        raise UserError(
            f"model.name: {spec.model.name}.{tower} returned {found}. It must return a tensor with "
            f"a vector for each row: shape [{rows}, width]."
        )
    return vectors


def _side(inputs: Inputs, spec: ModelSpec, tower: Tower, rows: int) -> Inputs:
    """Return one tower's inputs, of the first `rows`. Later rows have no tokens on that side."""
    assert spec.retrieval is not None
    of_items = tower == "item"
    names = [x for x in spec.features if (x in spec.retrieval.item_features) == of_items]
    features = {name: inputs.features[name][:rows] for name in names if name in inputs.features}
    jagged = {name: inputs.jagged[name] for name in names if name in inputs.jagged}
    pooled = [features[name] for name in names if name not in jagged]
    dense = [
        inputs.dense[:rows, a:b] for a, b, is_items in spec.dense_sides if is_items == of_items
    ]
    return Inputs(
        dense=torch.cat([inputs.dense[:rows, :0], *dense], dim=1),
        pooled=torch.cat([inputs.pooled[:rows, :0], *pooled], dim=1),
        features=features,
        lengths={name: inputs.lengths[name][:rows] for name in jagged},
        jagged={name: x._replace(offsets=x.offsets[: rows + 1]) for name, x in jagged.items()},
        # An item has the same vector in any row, so it gets no seed.
        seeds=None if of_items or inputs.seeds is None else inputs.seeds[:rows],
    )
