"""Tracks which rows changed since which save, so that a delta checkpoint writes only those.

Each row has a one-byte `Stamp`. `checkpoint/chain.py` decides which stamps a save takes.
"""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from trainer.ops.hash_table import extended, zeros
from trainer.ops.jagged import Bags

# The number of stamps searched at a time, which bounds the temporaries.
BLOCK = {"cpu": 2**18, "cuda": 2**22}


class Stamp(IntEnum):
    """Where a row's current value is saved. A row that was never trained has 0.

    A save is given a stamp `since`, and writes the rows whose stamp is at least that.
    """

    IN_FULL = 1  # in the last full save
    IN_DELTA = 2  # in a delta since then
    UNSAVED = 3  # changed since the last save


class DirtyTracker:
    """The stamps of `count` rows, as the uint8 tensor `values`."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.values = zeros(count, torch.uint8, device)
        self._block = BLOCK[device.type]

    def grow(self, count: int) -> None:
        self.values = extended(self.values, count)

    def set(self, rows: Tensor, stamp: int) -> None:
        self.values.index_fill_(0, rows, stamp)

    def touch(self, bags: Bags, firsts: Tensor) -> None:
        """Stamp a batch's rows as unsaved. An id of lookup n is the row `firsts[n] + id`."""
        if bags.ids.is_cpu:
            bounds = bags.offsets.numpy()[:: (len(bags.offsets) - 1) // len(firsts)]
            rows = bags.ids.numpy() + np.repeat(firsts.numpy(), np.diff(bounds))
            self.values.numpy()[rows] = Stamp.UNSAVED
        else:
            from trainer.ops.triton.dirty import touch  # Triton is slow to import

            touch(self.values, bags, firsts, Stamp.UNSAVED.value)

    def count(self, since: Stamp, window: slice = slice(None)) -> int:
        """Return how many rows in the window have a stamp of at least `since`."""
        blocks = self.values[window].split(self._block)
        return sum(int((block >= since).count_nonzero()) for block in blocks)

    def find(self, since: Stamp, window: slice = slice(None)) -> Iterator[Tensor]:
        """Yield the rows with a stamp of at least `since`, relative to the window's start.

        They come in rising order, in pieces of bounded size.
        """
        values = self.values[window]
        size = self._block
        found = list[Tensor]()
        for start in range(0, len(values), size):
            if len(rows := (values[start : start + size] >= since).nonzero().flatten()):
                found.append(rows + start)
            if found and (sum(map(len, found)) >= size // 4 or start + size >= len(values)):
                yield torch.cat(found)
                found = []

    def saved(self, since: Stamp) -> None:
        """Record that a save has written the rows with a stamp of at least `since`."""
        self.values.clamp_(max=min(since, Stamp.IN_DELTA).value)
