"""The all-to-one merge: each source copies its embeddings straight into the model's input.

FBGEMM's `all_to_one_device` and `merge_pooled_embeddings` launch the same copies between GPUs, but
make their own output and their own waits, which the checker cannot see. They hold every source
back until the target's stream is idle, and leave the columns of a host input unwritten.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.inference.copies import copy_columns
from trainer.models.interface import Shapes


class ColumnSlice(NamedTuple):
    """Some of a feature's columns, which lie from `start` on in what a lookup returns."""

    feature: int  # its place in the config
    columns: range
    start: int


class _Copy(NamedTuple):
    lookup: int
    start: int
    output: int
    place: int  # the first column there
    width: int


class AllToOne:
    def __init__(
        self,
        shapes: Shapes,
        sources: Sequence[Sequence[Sequence[ColumnSlice]]],
        target: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`sources` has the spans of each lookup of each source."""
        self._target = target
        self._dtype = dtype
        self._shapes = [(shapes.pooled,), *shapes.sequences.values()]
        homes, start = [], 0  # each feature's output, and its first column there
        for name, shape in shapes.features.items():
            if name in shapes.sequences:
                homes.append((1 + list(shapes.sequences).index(name), 0))
            else:
                homes.append((0, start))
                start += shape[0]
        self._copies = [_copies(lookups, homes) for lookups in sources]

    def allocate(self, batch: int) -> tuple[Any, ...]:
        """Return the pooled features and the sequences, unfilled, and each source's part."""
        merged = [
            torch.empty(batch, *shape, dtype=self._dtype, device=self._target)
            for shape in self._shapes
        ]
        places = (
            [merged[copy.output].narrow(-1, copy.place, copy.width) for copy in copies]
            for copies in self._copies
        )
        return merged, *places

    def send(self, source: int, found: list[Tensor], places: list[Tensor]) -> None:
        """Launch a source's copies on the current stream, which its lane has chosen."""
        for copy, place in zip(self._copies[source], places, strict=True):
            copy_columns(place, found[copy.lookup].narrow(-1, copy.start, copy.width))


def _copies(lookups: Sequence[Sequence[ColumnSlice]], homes: list[tuple[int, int]]) -> list[_Copy]:
    """Spans that are neighbours at both ends make one copy."""
    copies: list[_Copy] = []
    for lookup, spans in enumerate(lookups):
        for feature, columns, start in spans:
            output, first = homes[feature]
            copy = _Copy(lookup, start, output, first + columns.start, len(columns))
            if copies and _is_next(copies[-1], copy):
                copies[-1] = copies[-1]._replace(width=copies[-1].width + copy.width)
            else:
                copies.append(copy)
    return copies


def _is_next(last: _Copy, copy: _Copy) -> bool:
    ends = last.lookup, last.start + last.width, last.output, last.place + last.width
    return ends == (copy.lookup, copy.start, copy.output, copy.place)
