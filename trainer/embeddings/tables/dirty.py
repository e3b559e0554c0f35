"""Tracks which rows changed since which save, so that a delta checkpoint writes only those.

Each row has a one-byte `DirtyLevel`. `checkpoint/chain.py` decides which levels a save takes.
"""

from collections.abc import Iterator
from enum import IntEnum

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


class DirtyTracker:
    """The dirty levels of `count` rows, as the uint8 tensor `levels`.

    With `most`, it can grow to so many rows without moving.
    """

    def __init__(self, count: int, device: torch.device, most: int | None = None) -> None:
        self._memory = GrowingTensor((most,), torch.uint8, device) if most else None
        self.levels = (
            self._memory.grow(count) if self._memory else zeros(count, torch.uint8, device)
        )
        self._block = BLOCK[device.type]

    def grow(self, count: int) -> None:
        self.levels = self._memory.grow(count) if self._memory else extended(self.levels, count)

    def set(self, rows: Tensor, level: int) -> None:
        self.levels.index_fill_(0, rows, level)

    def touch(self, bags: Bags, first_rows: Tensor) -> None:
        """Mark a batch's rows as unsaved. An id of lookup n is the row `first_rows[n] + id`."""
        if bags.ids.is_cpu:
            bounds = bags.offsets.numpy()[:: (len(bags.offsets) - 1) // len(first_rows)]
            rows = bags.ids.numpy()[: bounds[-1]] + np.repeat(first_rows.numpy(), np.diff(bounds))
            self.levels.numpy()[rows] = DirtyLevel.UNSAVED
        else:
            from trainer.ops.triton.dirty import touch  # Triton is slow to import

            touch(self.levels, bags, first_rows, DirtyLevel.UNSAVED.value)

    def count(self, since: DirtyLevel, window: slice = slice(None)) -> int:
        """Return how many rows in the window have a level of at least `since`."""
        blocks = self.levels[window].split(self._block)
        return sum(int((block >= since).count_nonzero()) for block in blocks)

    def find(self, since: DirtyLevel, window: slice = slice(None)) -> Iterator[Tensor]:
        """Yield the rows with a level of at least `since`, relative to the window's start.

        They come in rising order, in pieces of bounded size.
        """
        levels = self.levels[window]
        size = self._block
        found = list[Tensor]()
        for start in range(0, len(levels), size):
            rows = (levels[start : start + size] >= since).nonzero().flatten()
            if len(rows):
                found.append(rows + start)
            is_last = start + size >= len(levels)
            if found and (is_last or sum(map(len, found)) >= size // 4):
                yield torch.cat(found)
                found = []

    def mark_saved(self, since: DirtyLevel) -> None:
        """Record that a save has written the rows with a level of at least `since`."""
        self.levels.clamp_(max=min(since, DirtyLevel.IN_DELTA).value)
