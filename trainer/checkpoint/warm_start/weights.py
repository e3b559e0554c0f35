"""Moves a checkpoint's dense weights, with their optimizer state, into a model that has changed.

A built-in model's weights are matched span by span, as its `Wiring` declares them. A new output,
such as a label's, keeps its initial weights. A new input is read through weights of 0, so it
changes no score until they are trained. A user's own model is matched by name and shape.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from trainer.checkpoint.warm_start.changes import ConfigChanges, dense_spans
from trainer.core.hashing import NO_INDEX
from trainer.models.build import weight_layouts
from trainer.models.config import OwnModelConfig
from trainer.models.wiring import Span, WeightLayout

Layouts = dict[str, WeightLayout]


@dataclass(frozen=True)
class Transfer:
    """How one weight of the new model is filled from a saved one."""

    source: str  # the saved weight's name
    indices: list[Tensor]  # for each axis, each position's index in the saved weight, or NO_INDEX
    zeroed: list[int]  # the columns that read new inputs

    @property
    def is_partial(self) -> bool:
        """Whether some of the weight's values are not the checkpoint's."""
        return any(NO_INDEX in index for index in self.indices)

    def apply(self, saved: Tensor, initial: Tensor) -> Tensor:
        """Return the `saved` values in their new positions, and `initial`'s in the others."""
        moved = saved
        is_new = torch.tensor(False)
        for axis, index in enumerate(self.indices):
            if not torch.equal(index, torch.arange(saved.shape[axis])):
                moved = moved.index_select(axis, index.clamp(min=0))
            is_new = is_new[..., None] | (index == NO_INDEX)
        if self.is_partial:
            moved = torch.where(is_new, initial.cpu(), moved)
        if self.zeroed:
            moved[:, self.zeroed] = 0
        return moved


class WeightMatch:
    """Finds, for each weight of the new dense model, the saved one that it continues.

    Tensors are named as in a checkpoint: model/WEIGHT, and optimizer/WEIGHT/KIND.
    """

    def __init__(
        self, changes: ConfigChanges, saved: Mapping[str, Tensor], initial: Mapping[str, Tensor]
    ) -> None:
        """`saved` has the checkpoint's tensors, and `initial` those of the newly built model."""
        self._changes = changes
        self._saved = saved
        self._initial = initial
        self.is_by_name = any(
            isinstance(config.model, OwnModelConfig) for config in (changes.saved, changes.new)
        )
        saved_layouts, layouts = self._plain_layouts() if self.is_by_name else self._wired_layouts()
        self.saved_names = list(saved_layouts)
        self.names = list(layouts)
        self._layouts = layouts
        # With none of its inputs left, a built-in model's inner layers would fit only by chance.
        is_related = self.is_by_name or changes.features.kept or changes.dense.kept
        self.transfers = self._find_transfers(saved_layouts, layouts) if is_related else {}

    def tensors(self, with_state: bool) -> dict[str, Tensor]:
        """Return all of the new model's weights, and optionally the optimizer state it keeps."""
        tensors = {f"model/{name}": self._initial[f"model/{name}"] for name in self.names}
        for name, transfer in self.transfers.items():
            saved = self._saved[f"model/{transfer.source}"]
            tensors[f"model/{name}"] = transfer.apply(saved, tensors[f"model/{name}"])
        for name, layout in self._layouts.items() if self.transfers else ():
            if layout.is_added and name not in self.transfers:
                tensors[f"model/{name}"] = self._without_effect(tensors[f"model/{name}"], layout)
        return tensors | self._optimizer_state() if with_state else tensors

    def _without_effect(self, initial: Tensor, layout: WeightLayout) -> Tensor:
        """Return a new weight as 0s, but for the columns whose inputs are 0 themselves."""
        keys = [(*layout.key, *span.key) for span in layout.axes[-1] for _ in range(span.width)]
        return initial.cpu() * torch.tensor([*map(self._changes.starts_at_zero, keys)])

    def _plain_layouts(self) -> tuple[Layouts, Layouts]:
        def plain(tensors: Mapping[str, Tensor]) -> Layouts:
            weights = _under("model/", tensors)
            return {name: WeightLayout.plain(name, weight) for name, weight in weights.items()}

        return plain(self._saved), plain(self._initial)

    def _wired_layouts(self) -> tuple[Layouts, Layouts]:
        saved = self._changes.saved
        new = self._changes.new
        tasks = self._changes.saved_tasks
        classes = {label: tuple(task.classes) for label, task in tasks.items() if task.classes}
        saved_spec = replace(saved.model_spec, labels=tuple(tasks), classes=classes)
        return (
            weight_layouts(saved_spec, dense_spans(saved.data)),
            weight_layouts(new.model_spec, dense_spans(new.data)),
        )

    def _find_transfers(self, saved_layouts: Layouts, layouts: Layouts) -> dict[str, Transfer]:
        sources = {
            layout.key: name
            for name, layout in saved_layouts.items()
            if self._changes.keeps(layout.key)
        }
        transfers = {}
        misfits = set()
        for name, layout in layouts.items():
            if source := sources.get(layout.key):
                if transfer := self._transfer(source, saved_layouts[source], layout):
                    transfers[name] = transfer
                else:
                    misfits.add(layer_of(name, layouts))
        # A bias may still fit where its layer's weight does not, but it was trained for that one.
        return {name: x for name, x in transfers.items() if layer_of(name, layouts) not in misfits}

    def _transfer(self, source: str, saved: WeightLayout, new: WeightLayout) -> Transfer | None:
        """Return how to fill a weight, or None if along some axis none of it was saved."""
        if len(saved.axes) != len(new.axes):
            return None
        indices = list(map(self._saved_indices, saved.axes, new.axes))
        if any(len(index) and (index == NO_INDEX).all() for index in indices):
            return None
        zeroed = []
        if len(indices) == 2:
            columns = (span for span in new.axes[1] for _ in range(span.width))
            for column, (span, index) in enumerate(zip(columns, indices[1].tolist(), strict=True)):
                # An input of 0 under weights of 0 would never get a gradient, and nor would they.
                if index == NO_INDEX and not self._changes.starts_at_zero(span.key):
                    zeroed.append(column)
        return Transfer(source, indices, zeroed)

    def _saved_indices(self, saved: Sequence[Span], new: Sequence[Span]) -> Tensor:
        """Return, for each position along an axis, where it is in the saved weight, or NO_INDEX."""
        starts = dict(zip(saved, accumulate((x.width for x in saved), initial=0), strict=False))
        return torch.cat(
            [
                torch.arange(span.width) + starts[span]
                if span in starts and self._changes.keeps(span.key)
                else torch.full((span.width,), NO_INDEX)
                for span in new
            ]
        )

    def _optimizer_state(self) -> dict[str, Tensor]:
        """Return the state of the kept weights, which is 0 for any new part of one."""
        state = {}
        has_fresh_state = False
        for path, initial in _under("optimizer/", self._initial).items():
            name, _, kind = path.rpartition("/")
            transfer = self.transfers.get(name)
            # A weight that was frozen until now has no saved state.
            saved = self._saved.get(f"optimizer/{transfer.source}/{kind}") if transfer else None
            if transfer is None or saved is None:
                has_fresh_state = True
                continue
            has_fresh_state |= transfer.is_partial
            state[f"optimizer/{path}"] = saved if kind == "step" else transfer.apply(saved, initial)
        optimizer = self._changes.new.optimizer.dense
        if has_fresh_state and optimizer.name in ("adam", "adamw"):
            saved_betas = self._changes.saved.optimizer.dense.betas
            return _rewind_adam(state, saved_betas, optimizer.betas)
        return state


def layer_of(name: str, names: Container[str]) -> str:
    """Return the module that has this tensor beside its `weight`, or else the tensor's own name."""
    module = name.rpartition(".")[0]
    return module if f"{module}.weight" in names else name


def _rewind_adam(
    state: dict[str, Tensor], saved_betas: tuple[float, float], betas: tuple[float, float]
) -> dict[str, Tensor]:
    """Turn back Adam's step count, and scale the moments so that their corrected values stay.

    All weights share the count. A high one leaves a fresh weight's moments, which start at 0, with
    no bias correction, and at the default betas it would move by up to 6.6 times the rate. From a
    count of 1 / (1 - beta1), the first moment's shortfall offsets the second's, and that is 1.13.
    """
    step = next((float(count) for name, count in state.items() if name.endswith("/step")), 0)
    rewound = round(1 / (1 - betas[0]))
    if step <= rewound:
        return state
    factors = {}
    for kind, saved_beta, beta in zip(("exp_avg", "exp_avg_sq"), saved_betas, betas, strict=True):
        factors[kind] = (1 - beta**rewound) / (1 - saved_beta**step)
    scaled = {}
    for name, tensor in state.items():
        kind = name.rpartition("/")[2]
        scaled[name] = (
            torch.full_like(tensor, rewound) if kind == "step" else tensor * factors[kind]
        )
    return scaled


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names have this prefix, without it."""
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
