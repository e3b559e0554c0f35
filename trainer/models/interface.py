"""What every model is given, be it built in or a user's. Its classes are public.

A model is built as `Model(shapes, ...)`, and `forward(inputs)` returns logits [batch, outputs].
One that retrieves has two towers in place of that: see `towers.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainer.ops.sequences import Jagged

if TYPE_CHECKING:
    from torchrec import JaggedTensor, KeyedTensor


@dataclass(frozen=True)
class Inputs:
    """One worker's batch. Its shapes are the same in every step, but for the tokens of `jagged`.

    Built-in models read sequences only from `jagged`, so in training their `features` have none.
    """

    dense: Tensor  # [batch, shapes.dense]
    pooled: Tensor  # [batch, shapes.pooled]: all pooled features side by side, in config order
    features: dict[str, Tensor]  # each [batch, dim] or, if a sequence, [batch, max_length, dim]
    lengths: dict[str, Tensor]  # of each sequence, [batch]; zeros follow its last id
    jagged: dict[str, Jagged] = field(default_factory=dict)  # each sequence, without padding
    seeds: Tensor | None = None  # [batch], int32, in training: random, and the same on any workers

    @property
    def keyed_tensor(self) -> "KeyedTensor":
        """The pooled features, as TorchRec's `EmbeddingBagCollection` returns them."""
        from trainer.ops.torchrec_types import KeyedTensor  # TorchRec is slow to import

        names = [name for name in self.features if name not in self.lengths]
        return KeyedTensor(names, [self.features[name].shape[1] for name in names], self.pooled)

    @property
    def jagged_tensors(self) -> dict[str, "JaggedTensor"]:
        """Each sequence, as TorchRec's `EmbeddingCollection` returns them.

        So that no shape varies, the values are [batch * max_length, dim], and end in zeros.
        """
        from trainer.ops.torchrec_types import JaggedTensor

        jagged = {}
        for name, lengths in self.lengths.items():
            padded = self.features[name]
            offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(dim=0)])
            is_padding = torch.arange(padded.shape[1], device=padded.device) >= lengths[:, None]
            order = is_padding.flatten().byte().argsort(stable=True)
            # Whatever gradient an operator leaves beyond the last offset must reach no table.
            padded = padded.masked_fill(is_padding[:, :, None], 0)
            values = padded.flatten(0, 1).index_select(0, order)
            jagged[name] = JaggedTensor(values, lengths=lengths, offsets=offsets)
        return jagged


@dataclass(frozen=True)
class Targets:
    """One worker's batch with its labels, as a model's own `loss` and `metrics` are given it."""

    inputs: Inputs
    labels: Tensor  # [batch, labels], float32; a class is its index, and a missing label is 0
    known: Tensor  # [batch, labels], true where a real sample has the label
    mask: Tensor  # [batch], true for the real samples: neither padding, nor of weight 0
    weights: Tensor  # [batch]; 1 unless the data says otherwise, and 0 for padding
    task_loss: Tensor  # [batch], what each sample's loss is if the model has none of its own


@dataclass(frozen=True)
class Shapes:
    """The shapes of one sample's inputs, from which a model sizes its layers."""

    dense: int  # the width of `Inputs.dense`
    features: dict[str, tuple[int, ...]]  # in config order, each (dim,) or (max_length, dim)
    tables: dict[str, str]  # of each feature
    labels: tuple[str, ...]
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of each multiclass label
    times: tuple[str, ...] = ()  # the sequences that have times
    actions: dict[str, str] = field(default_factory=dict)  # the feature with a sequence's actions
    # Under a retrieval task: the shapes of each tower's inputs, the feature with the item's id, and
    # any sequence that is learnt from at every position.
    query: "Shapes | None" = None
    item: "Shapes | None" = None
    target: str | None = None
    history: str | None = None

    @property
    def widths(self) -> dict[str, int]:
        """How many logits each label has: one for each of its classes, or else one."""
        return {name: len(self.classes.get(name, ())) or 1 for name in self.labels}

    @property
    def outputs(self) -> int:
        """The width of the model's output, which has each label's logits in turn."""
        return sum(self.widths.values())

    @property
    def pooled(self) -> int:
        """The width of `Inputs.pooled`."""
        return sum(shape[0] for shape in self.features.values() if len(shape) == 1)

    @property
    def sequences(self) -> dict[str, tuple[int, ...]]:
        """Each sequence feature's (max_length, dim)."""
        return {name: shape for name, shape in self.features.items() if len(shape) == 2}


def as_inputs(
    shapes: Shapes, dense: Tensor, pooled: Tensor, rest: Sequence[Tensor], trims: bool = False
) -> Inputs:
    """Wrap a flat batch as `Inputs`. `rest` has the padded sequences, their lengths, and any times.

    If it `trims`, the jagged sequences have no spare tokens, for which it must read the lengths.
    """
    count = len(shapes.sequences)
    padded = dict(zip(shapes.sequences, rest[:count], strict=True))
    lengths = dict(zip(shapes.sequences, rest[count : 2 * count], strict=True))
    times = dict(zip(shapes.times, rest[2 * count :], strict=True))
    jagged = {}
    for name, (max_length, _) in shapes.sequences.items():
        packed = Jagged.from_padded(padded[name], lengths[name], times.get(name), trims)
        jagged[name] = packed._replace(max_length=max_length)  # an export's may be padded to less
    return Inputs(dense, pooled, _features(shapes, pooled, padded), lengths, jagged)


def jagged_inputs(
    shapes: Shapes,
    dense: Tensor,
    pooled: Tensor,
    jagged: dict[str, Jagged],
    seeds: Tensor | None,
    pads: bool,
) -> Inputs:
    """Wrap a step's batch as `Inputs`. Only if it `pads` are the sequences among the `features`."""
    padded = {name: sequence.padded() for name, sequence in jagged.items()} if pads else {}
    lengths = {name: sequence.lengths for name, sequence in jagged.items()}
    return Inputs(dense, pooled, _features(shapes, pooled, padded), lengths, jagged, seeds)


def _features(shapes: Shapes, pooled: Tensor, padded: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the pooled features and the `padded` ones, in config order."""
    dims = {name: shape[0] for name, shape in shapes.features.items() if len(shape) == 1}
    parts = pooled.split(list(dims.values()), dim=1) if dims else ()
    found = dict(zip(dims, parts, strict=True)) | padded
    return {name: found[name] for name in shapes.features if name in found}
