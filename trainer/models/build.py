"""Builds a config's dense model, with the same initial weights in every process, and calls it.

Outside training, a batch is a flat list of tensors, which CUDA graphs and `torch.export` can take:

- dense values [batch, shapes.dense]
- pooled embeddings [batch, shapes.pooled]
- each sequence's embeddings [batch, max_length, dim]
- each sequence's lengths [batch]
- the times [batch, max_length] of each sequence that has them
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.errors import UserError
from trainer.models.built_in.dcn_v2 import DcnV2
from trainer.models.built_in.deepfm import DeepFm
from trainer.models.built_in.din import Din
from trainer.models.built_in.dlrm import Dlrm
from trainer.models.built_in.hstu import build_hstu
from trainer.models.built_in.mmoe import Mmoe
from trainer.models.built_in.sasrec import SasRec
from trainer.models.built_in.transformer import Transformer
from trainer.models.built_in.two_tower import TwoTower
from trainer.models.config import ModelSpec, OwnModelConfig
from trainer.models.custom import as_user_error, build_own
from trainer.models.dropout import number_layers
from trainer.models.interface import Inputs, Shapes, as_inputs, jagged_inputs
from trainer.models.towers import Tower, check_towers, item_vectors, query_vectors, training_vectors
from trainer.models.wiring import Span, WeightLayout, Wiring
from trainer.ops.sequences import Jagged

LOGITS = "logits"  # their key, if a model returns a dict
CACHED_TOKENS = 2**13  # that one of a CPU's threads scores at once

BUILT_IN: dict[str, Callable[[Shapes, Any], nn.Module]] = {
    "dlrm": Dlrm,
    "dcn_v2": DcnV2,
    "deepfm": DeepFm,
    "din": Din,
    "transformer": Transformer,
    "mmoe": Mmoe,
    "two_tower": TwoTower,
    "sasrec": SasRec,
    "hstu": build_hstu,
}


def shapes_of(spec: ModelSpec) -> Shapes:
    features: dict[str, tuple[int, ...]] = {}
    for name, feature in spec.features.items():
        dim = spec.tables[feature.table].dim
        features[name] = (feature.max_length or 0, dim) if feature.is_sequence else (dim,)
    tables = {name: feature.table for name, feature in spec.features.items()}
    actions = {name: x.actions for name, x in spec.features.items() if x.actions}
    times = tuple(spec.timed)
    shapes = Shapes(spec.dense_width, features, tables, spec.labels, spec.classes, times, actions)
    if not (retrieval := spec.retrieval):
        return shapes

    def side(of_items: bool) -> Shapes:
        names = [name for name in features if (name in retrieval.item_features) == of_items]
        return replace(
            shapes,
            dense=sum(b - a for a, b, is_items in spec.dense_sides if is_items == of_items),
            features={name: features[name] for name in names},
            tables={name: tables[name] for name in names},
            times=tuple(name for name in times if name in names),
            actions={name: x for name, x in actions.items() if name in names},
        )

    return replace(
        shapes,
        query=side(False),
        item=side(True),
        target=retrieval.target,
        history=retrieval.history,
    )


def build_model(spec: ModelSpec) -> nn.Module:
    """Build on the CPU, whose random numbers do not depend on the kind of GPU."""
    with seeded(spec.seed):
        build = BUILT_IN.get(spec.model.name, build_own)
        model = build(shapes_of(spec), spec.model)
        number_layers(model)
        if spec.retrieval:
            check_towers(model, spec)
        # Lazy modules make their weights in the first forward pass, which must be seeded too.
        if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
            with (
                torch.no_grad(),
                as_user_error(spec.model.name, "fails on a small batch on the CPU"),
            ):
                try_out(model.eval(), spec, blank_inputs(spec, 2))
        return model.train()


def weight_layouts(spec: ModelSpec, dense: list[Span]) -> dict[str, WeightLayout]:
    """Return what each weight of a built-in model is for, given the spans of its dense input."""
    shapes = shapes_of(spec)
    with torch.device("meta"):  # the weights' values are not needed
        model: Any = BUILT_IN[spec.model.name](shapes, spec.model)
    wiring = Wiring(shapes, dense, spec.dense_sides)
    model.wire(wiring)
    return wiring.layouts(model)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed each CPU generator that a model's code might draw from, and restore it afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def check_weights(model: nn.Module, saved: Mapping[str, Tensor], subject: str) -> None:
    """Raise unless the model's weights have the names and shapes of the `saved` ones.

    A user's class may have changed, which no comparison of configs shows.
    """
    ours = model.state_dict(prefix="model/")
    for name in (name for name in {**saved, **ours} if name.startswith("model/")):
        old = list(saved[name].shape) if name in saved else "none"
        new = list(ours[name].shape) if name in ours else "none"
        if old != new:
            raise UserError(
                f"{subject} does not fit the checkpoint. For {name.removeprefix('model/')}, the "
                f"checkpoint has {old} and the model has {new}. Undo the change to the class or "
                "its arguments, or start a new run."
            )


def forward(
    model: nn.Module,
    spec: ModelSpec,
    shapes: Shapes,
    dtype: torch.dtype,
    *batch: Tensor,
    tower: Tower | None = None,
) -> Tensor:
    """Return `logits_of` a flat batch, computed in `dtype`."""
    count = _pieces(spec, shapes, batch)
    pieces = zip(*(x.tensor_split(count) for x in batch), strict=True) if count > 1 else [batch]
    with computing_in(dtype, batch[0].device):
        logits = [logits_of(model, flat_inputs(shapes, dtype, *x), spec, tower) for x in pieces]
    return torch.cat(logits) if count > 1 else logits[0]


def _pieces(spec: ModelSpec, shapes: Shapes, batch: Sequence[Tensor]) -> int:
    """Return into how many pieces to cut a flat batch, so that a CPU's cache holds their tokens."""
    if not _may_read(batch[0]) or isinstance(spec.model, OwnModelConfig):
        return 1
    count = len(shapes.sequences)
    tokens = sum(int(lengths.sum()) for lengths in batch[2 + count : 2 + 2 * count])
    return min(tokens // (CACHED_TOKENS * torch.get_num_threads()) + 1, len(batch[0]))


def _may_read(tensor: Tensor) -> bool:
    """Return whether shapes may depend on its values."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def flat_inputs(shapes: Shapes, dtype: torch.dtype, *batch: Tensor) -> Inputs:
    """Wrap a flat batch. A CPU is spared the work on padding, unless shapes must be fixed."""
    dense, pooled, *rest = batch
    return as_inputs(shapes, dense, pooled.to(dtype), rest, trims=_may_read(dense))


def computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    # Autocast's cache of cast weights would outlive a graph's capture.
    return torch.autocast(device.type, torch.bfloat16, dtype != torch.float32, cache_enabled=False)


def logits_of(
    model: nn.Module, inputs: Inputs, spec: ModelSpec, tower: Tower | None = None
) -> Tensor:
    """Return the fp32 logits [batch, outputs], or else one `tower`'s vectors [batch, width].

    A retrieval model has one logit, which is the score of a row's item for its query.
    """
    if tower:
        return (query_vectors if tower == "query" else item_vectors)(model, inputs, spec).float()
    if spec.retrieval:
        products = logits_of(model, inputs, spec, "query") * logits_of(model, inputs, spec, "item")
        return products.sum(dim=1, keepdim=True)
    return checked_logits(model(inputs), inputs.dense.shape[0], spec)


def checked_logits(outputs: Any, batch: int, spec: ModelSpec) -> Tensor:
    """Return [batch, outputs] in fp32, of what a model has returned.

    That may be [batch] for a single output, and a dict with more than the logits.
    """
    logits = outputs.get(LOGITS, outputs) if isinstance(outputs, Mapping) else outputs
    width = sum(len(spec.classes.get(label, ())) or 1 for label in spec.labels)
    if isinstance(logits, Tensor) and width == 1 and logits.shape == (batch,):
        logits = logits[:, None]
    if not isinstance(logits, Tensor) or logits.shape != (batch, width):
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits)
        raise UserError(
            f"model.name: {spec.model.name} returned {found} for a batch of {batch}. It must "
            f"return a tensor of logits, one for each sample and label: shape [{batch}, {width}]. "
            f"Classes have one each, as in `shapes.outputs`, and a dict has them as {LOGITS!r}."
        )
    return logits.float()


def blank_batch(shapes: Shapes, batch: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Return a flat batch of zeros, whose sequences have their full length."""
    sequences = shapes.sequences.values()
    return [
        torch.zeros(batch, shapes.dense),
        torch.zeros(batch, shapes.pooled, dtype=dtype),
        *(torch.zeros(batch, *shape, dtype=dtype) for shape in sequences),
        *(torch.full((batch,), length) for length, _ in sequences),
        *(torch.zeros(batch, shapes.features[x][0], dtype=torch.int64) for x in shapes.times),
    ]


def blank_inputs(spec: ModelSpec, batch: int, lengths: Mapping[str, float] | None = None) -> Inputs:
    """Return zeros as a training step has them, with sequences of these `lengths` or else full.

    A built-in model is told that none is longer, or on fake tensors its attention would pad them.
    """
    shapes = shapes_of(spec)
    is_own = isinstance(spec.model, OwnModelConfig)
    jagged = {}
    for name, (max_length, dim) in shapes.sequences.items():
        length = min(max(ceil(lengths[name]), 1), max_length) if lengths else max_length
        values = torch.zeros(batch * length, dim, requires_grad=True)
        times = torch.zeros(batch * length, dtype=torch.int64) if name in shapes.times else None
        offsets = torch.arange(batch + 1) * length
        jagged[name] = Jagged(values, offsets, max_length if is_own else length, times)
    pooled = torch.zeros(batch, shapes.pooled, requires_grad=True)
    seeds = torch.arange(batch, dtype=torch.int32)
    return jagged_inputs(shapes, torch.zeros(batch, shapes.dense), pooled, jagged, seeds, is_own)


def try_out(model: nn.Module, spec: ModelSpec, inputs: Inputs) -> Tensor:
    """Return what a model makes of some inputs, to check it or to measure it."""
    if not spec.retrieval:
        return logits_of(model, inputs, spec)
    queries, items, earlier, history = training_vectors(model, inputs, spec, len(inputs.dense))
    if earlier is not None and history is not None:
        queries = torch.cat([queries, earlier])
        items = torch.cat([items, history])
    return (queries * items).sum(dim=1, keepdim=True)
