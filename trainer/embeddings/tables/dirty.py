"""Tracks which rows changed since which snapshot, so that a delta writes only those.

Each row has one byte of flags, and training sets them all. The low three bits are its `DirtyLevel`,
which only checkpoints lower. The fourth says that it is unpublished, and only publishing clears it.
`checkpoint/chain.py` decides which levels a save takes.
"""

from collections.abc import Iterator
from enum import Enum, IntEnum, auto
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.ops.hash_table import extended, zeros
from trainer.ops.jagged import Bags
from trainer.runtime.growing_tensor import GrowingTensor

# The number of rows searched at a time, which bounds the temporaries.
BLOCK = {"cpu": 2**18, "cuda": 2**22}


class DirtyLevel(IntEnum):
    """How recently a row changed, by where its current value is saved. An untrained row has 0.

    A save is given a level `since`, and writes the rows whose level is at least that.
    """

    IN_FULL = 1  # in the last full save
    IN_DELTA = 2  # in a delta since then
    UNSAVED = 3  # changed since the last save


class ToPublish(Enum):
    """Which rows a published version takes. Unlike a checkpoint, it has only their weights."""

    ALL = auto()  # every trained row, for a full export
    CHANGED = auto()  # those trained since the last version, for a delta


Since = DirtyLevel | ToPublish  # which rows a snapshot takes

UNPUBLISHED = 0b1000
TOUCHED = 0b1111
# For each kind of snapshot: the flag of the rows that it takes, and the flags that it then clears.
_RULES: dict[Since, tuple[int, int]] = {
    DirtyLevel.IN_FULL: (0b0001, 0b0110),
    DirtyLevel.IN_DELTA: (0b0010, 0b0100),
    DirtyLevel.UNSAVED: (0b0100, 0b0100),
    ToPublish.ALL: (0b0001, UNPUBLISHED),
    ToPublish.CHANGED: (UNPUBLISHED, UNPUBLISHED),
}

Flags = TypeVar("Flags", Tensor, np.ndarray)


def flags_of(level: int) -> int:
    """Return the flags of a row that is put at this level. A first version takes all rows."""
    return (1 << level) - 1


def is_taken(flags: Flags, since: Since) -> Flags:
    """Return a mask of the rows that this kind of snapshot takes."""
    return (flags & _RULES[since][0]) != 0


def flags_kept(since: Since) -> int:
    """Return a mask of the flags that outlast a snapshot of this kind."""
    return TOUCHED & ~_RULES[since][1]


class DirtyTracker:
    """The flags of `count` rows, as the uint8 tensor `flags`.

    With `most`, it can grow to so many rows without moving.
    """

    def __init__(self, count: int, device: torch.device, most: int | None = None) -> None:
        self._memory = GrowingTensor((most,), torch.uint8, device) if most else None
        self.flags = self._memory.grow(count) if self._memory else zeros(count, torch.uint8, device)
        self._block = BLOCK[device.type]

    def grow(self, count: int) -> None:
        self.flags = self._memory.grow(count) if self._memory else extended(self.flags, count)

    def set(self, rows: Tensor, level: int) -> None:
        self.flags.index_fill_(0, rows, flags_of(level))

    def touch(self, bags: Bags, first_rows: Tensor) -> None:
        """Mark a batch's rows as changed. An id of lookup n is the row `first_rows[n] + id`."""
        if bags.ids.is_cpu:
            bounds = bags.offsets.numpy()[:: (len(bags.offsets) - 1) // len(first_rows)]
            rows = bags.ids.numpy()[: bounds[-1]] + np.repeat(first_rows.numpy(), np.diff(bounds))
            self.flags.numpy()[rows] = TOUCHED
        else:
            from trainer.ops.triton.dirty import touch  # Triton is slow to import

            touch(self.flags, bags, first_rows, TOUCHED)

    def count(self, since: Since, window: slice = slice(None)) -> int:
        """Return how many rows in the window this kind of snapshot takes."""
        blocks = self.flags[window].split(self._block)
        return sum(int(is_taken(block, since).count_nonzero()) for block in blocks)

    def find(self, since: Since, window: slice = slice(None)) -> Iterator[Tensor]:
        """Yield the rows that this kind of snapshot takes, relative to the window's start.

        They come in rising order, in pieces of bounded size.
        """
        flags = self.flags[window]
        size = self._block
        found = list[Tensor]()
        for start in range(0, len(flags), size):
            rows = is_taken(flags[start : start + size], since).nonzero().flatten()
            if len(rows):
                found.append(rows + start)
            is_last = start + size >= len(flags)
            if found and (is_last or sum(map(len, found)) >= size // 4):
                yield torch.cat(found)
                found = []

    def mark_saved(self, since: Since) -> None:
        """Record that a snapshot of this kind has taken its rows."""
        self.flags.bitwise_and_(flags_kept(since))
