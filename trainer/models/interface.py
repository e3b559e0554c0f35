"""What every model is given, be it built in or a user's. Both classes are public.

A model is built as `Model(shapes, ...)`, and `forward(inputs)` returns logits [batch, labels].
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """One worker's batch. Its shapes are the same in every step."""

    dense: Tensor  # [batch, shapes.dense]
    pooled: Tensor  # [batch, shapes.pooled]: all pooled features side by side, in config order
    features: dict[str, Tensor]  # each [batch, dim] or, if a sequence, [batch, max_length, dim]
    lengths: dict[str, Tensor]  # of each sequence, [batch]; zeros follow its last id


@dataclass(frozen=True)
class Shapes:
    """The shapes of one sample's inputs, from which a model sizes its layers."""

    dense: int  # the width of `Inputs.dense`
    features: dict[str, tuple[int, ...]]  # in config order, each (dim,) or (max_length, dim)
    tables: dict[str, str]  # of each feature
    labels: tuple[str, ...]

    @property
    def pooled(self) -> int:
        """The width of `Inputs.pooled`."""
        return sum(shape[0] for shape in self.features.values() if len(shape) == 1)

    @property
    def sequences(self) -> dict[str, tuple[int, ...]]:
        """Each sequence feature's (max_length, dim)."""
        return {name: shape for name, shape in self.features.items() if len(shape) == 2}


def as_inputs(shapes: Shapes, dense: Tensor, pooled: Tensor, rest: Sequence[Tensor]) -> Inputs:
    """Wrap a flat batch as `Inputs`. `rest` has the sequences, and then their lengths."""
    sequences = list(shapes.sequences)
    dims = {name: shape[0] for name, shape in shapes.features.items() if name not in sequences}
    parts = pooled.split(list(dims.values()), dim=1) if dims else ()
    found = dict(zip([*dims, *sequences], [*parts, *rest[: len(sequences)]], strict=True))
    lengths = dict(zip(sequences, rest[len(sequences) :], strict=True))
    return Inputs(dense, pooled, {name: found[name] for name in shapes.features}, lengths)
