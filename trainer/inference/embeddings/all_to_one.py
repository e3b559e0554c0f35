"""The all-to-one merge: each source copies its embeddings straight into the model's input.

FBGEMM's `all_to_one_device` and `merge_pooled_embeddings` launch the same copies between GPUs, but
make their own output and their own waits, which the checker cannot see. They hold every source
back until the target's stream is idle, and leave the columns of a host input unwritten.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.sharding.layout import ColumnSlice
from trainer.inference.embeddings.copies import copy_columns
from trainer.models.interface import Shapes


class _Copy(NamedTuple):
    """A block of columns, from one of a source's lookups to one of the merged tensors."""

    lookup: int
    start: int  # the first column in the lookup's result
    output: int  # 0 for the pooled features, and then one for each sequence
    offset: int  # the first column in the output
    width: int


class AllToOne:
    """Knows which columns of the model's input come from which source, and copies them there."""

    def __init__(
        self,
        shapes: Shapes,
        sources: Sequence[Sequence[Sequence[ColumnSlice]]],
        target: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`sources[s][n]` has the slices that lookup n of source s returns."""
        self._target = target
        self._dtype = dtype
        self._shapes = [(shapes.pooled,), *shapes.sequences.values()]
        positions = []  # each feature's output, and its first column there
        start = 0
        for name, shape in shapes.features.items():
            if name in shapes.sequences:
                positions.append((1 + list(shapes.sequences).index(name), 0))
            else:
                positions.append((0, start))
                start += shape[0]
        self._copies = [_copies(lookups, positions) for lookups in sources]

    def allocate(self, batch: int) -> tuple[Any, ...]:
        """Return the model's input, unfilled, and then for each source the views that it fills.

        The input is the pooled features [batch, pooled width] and each sequence
        [batch, length, dim].
        """
        merged = [
            torch.empty(batch, *shape, dtype=self._dtype, device=self._target)
            for shape in self._shapes
        ]
        views = (
            [merged[copy.output].narrow(-1, copy.offset, copy.width) for copy in copies]
            for copies in self._copies
        )
        return merged, *views

    def send(self, source: int, found: list[Tensor], targets: list[Tensor]) -> None:
        """Copy a source's lookup results into its views from `allocate`, on the current stream."""
        for copy, target in zip(self._copies[source], targets, strict=True):
            copy_columns(target, found[copy.lookup].narrow(-1, copy.start, copy.width))


def _copies(
    lookups: Sequence[Sequence[ColumnSlice]], positions: list[tuple[int, int]]
) -> list[_Copy]:
    """Return one source's copies. Slices that are adjacent in source and target share one."""
    copies: list[_Copy] = []
    for lookup, slices in enumerate(lookups):
        for feature, columns, start in slices:
            output, first = positions[feature]
            copy = _Copy(lookup, start, output, first + columns.start, len(columns))
            if copies and _continues(copies[-1], copy):
                copies[-1] = copies[-1]._replace(width=copies[-1].width + copy.width)
            else:
                copies.append(copy)
    return copies


def _continues(last: _Copy, copy: _Copy) -> bool:
    ends = last.lookup, last.start + last.width, last.output, last.offset + last.width
    return ends == (copy.lookup, copy.start, copy.output, copy.offset)
