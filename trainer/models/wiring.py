"""Says which feature, dense column or label each part of a built-in model's weights belongs to.

A checkpoint stores weights by position. A warm start compares the saved model's wiring with the new
one's, to move them to where their inputs now are. Each built-in model has a method
`wire(wiring)` that declares its own. Training never uses any of this.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from torch import Tensor, nn

from trainer.models.interface import Shapes

# Identifies something in any model, wherever it lies. It names all the inputs that it depends on.
Key = tuple[str, ...]

ALL_DENSE = "all dense columns"  # in the key of whatever is computed from them


def feature_key(name: str) -> str:
    return f"feature {name}"


def dense_key(name: str) -> str:
    return f"dense column {name}"


def label_key(name: str) -> str:
    return f"label {name}"


class Span(NamedTuple):
    """Adjacent rows or columns of a weight that belong together, such as one feature's."""

    key: Key
    width: int


class WeightLayout(NamedTuple):
    """What one weight is for, and the spans along each of its axes."""

    key: Key
    axes: tuple[Sequence[Span], ...]
    is_added: bool = False  # see `Wiring.adds`

    @classmethod
    def plain(cls, name: str, weight: Tensor) -> Self:
        """The layout of a weight of which only the name and shape are known."""
        return cls(tuple(name.split(".")), tuple([Span((), size)] for size in weight.shape))


class Wiring:
    """Collects a model's declarations. What it does not declare goes by name and shape."""

    def __init__(
        self, shapes: Shapes, dense: list[Span], dense_sides: Sequence[tuple[int, int, bool]] = ()
    ) -> None:
        """`dense` has the spans of `Inputs.dense`, and `dense_sides` is the `ModelSpec`'s."""
        self._dense_sides = dense_sides
        self._added: set[int] = set()  # weights, by their ids
        self.shapes = shapes
        self.dense = dense
        self._spans: dict[tuple[int, int], Sequence[Span]] = {}  # by a weight's id, and its axis
        self._owners: dict[nn.Module, str] = {}

    def features(self, pooled_only: bool = False) -> list[Span]:
        """Return a span as wide as each feature's embedding, in config order."""
        return [
            Span((feature_key(name),), shape[-1])
            for name, shape in self.shapes.features.items()
            if not (pooled_only and name in self.shapes.sequences)
        ]

    def side(self, of_items: bool) -> list[Span]:
        """Return the spans of one tower's inputs: its dense columns, and then its features."""
        side = self.shapes.item if of_items else self.shapes.query
        assert side
        runs = [range(a, b) for a, b, is_items in self._dense_sides if is_items == of_items]
        starts = accumulate((span.width for span in self.dense), initial=0)
        dense = zip(self.dense, starts, strict=False)
        own = [span for span, start in dense if any(start in run for run in runs)]
        return own + Wiring(side, own).features()

    def labels(self, width: int) -> list[Span]:
        """Return a span of `width` outputs for each label."""
        return [Span((label_key(name),), width) for name in self.shapes.labels]

    def outputs(self, labels: Sequence[str] = ()) -> list[Span]:
        """Return a span for each logit of these labels, or of all. A class's goes by its name."""
        return [
            Span((label_key(label), f"class {name}"), 1)
            for label in labels or self.shapes.labels
            for name in self.shapes.classes.get(label) or [""]
        ]

    def reads(self, layer: nn.Module, spans: Sequence[Span]) -> None:
        """Declare the inputs of the first linear layer in `layer`: the columns of its weight."""
        first = next(module for module in layer.modules() if isinstance(module, nn.Linear))
        self._declare(first.weight, 1, spans)

    def writes(self, layer: nn.Module | Tensor, spans: Sequence[Span]) -> None:
        """Declare the rows of a weight, or the outputs of a linear layer."""
        for weight in [layer] if isinstance(layer, Tensor) else layer.parameters():
            self._declare(weight, 0, spans)

    def serves(self, module: nn.Module, owner: str) -> None:
        """Declare that a module exists for one input or label, whatever its index in a list."""
        self._owners[module] = owner

    def adds(self, layer: nn.Module | Tensor) -> None:
        """Declare that a layer's output is added to another's, so that with 0s it has no effect."""
        weights = [layer] if isinstance(layer, Tensor) else layer.parameters()
        self._added.update(map(id, weights))

    def layouts(self, model: nn.Module) -> dict[str, WeightLayout]:
        """Return the layout of each tensor in the model's state, by its name."""
        layouts = {}
        for name, weight in model.state_dict(keep_vars=True).items():
            plain = enumerate(WeightLayout.plain(name, weight).axes)
            axes = tuple(self._spans.get((id(weight), axis), spans) for axis, spans in plain)
            layouts[name] = WeightLayout(self._key(model, name), axes, id(weight) in self._added)
        return layouts

    def _declare(self, weight: Tensor, axis: int, spans: Sequence[Span]) -> None:
        assert sum(span.width for span in spans) == weight.shape[axis], (spans, weight.shape)
        self._spans[id(weight), axis] = spans

    def _key(self, model: nn.Module, name: str) -> Key:
        """Split a weight's name, with each module's owner in place of its index or attribute."""
        *path, last = name.split(".")
        key = []
        module = model
        for step in path:
            module = module.get_submodule(step)
            key.append(self._owners.get(module, step))
        return (*key, last)
