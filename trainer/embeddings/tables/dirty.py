"""A byte for each row, which says what checkpoint has its value. Deltas go by it."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from trainer.ops.hash_table import extended, zeros
from trainer.ops.jagged import Bags

# Stamps are searched so many at a time, which bounds the temporaries.
BLOCK = {"cpu": 2**18, "cuda": 2**22}


class Stamp(IntEnum):
    """A save takes the rows from some stamp on. Zero is for a row that was never trained."""

    IN_FULL = 1
    IN_DELTA = 2
    UNSAVED = 3


class DirtyTracker:
    def __init__(self, count: int, device: torch.device) -> None:
        self.values = zeros(count, torch.uint8, device)
        self._block = BLOCK[device.type]

    def grow(self, count: int) -> None:
        self.values = extended(self.values, count)

    def set(self, rows: Tensor, stamp: int) -> None:
        self.values.index_fill_(0, rows, stamp)

    def touch(self, bags: Bags, firsts: Tensor) -> None:
        """Stamp a batch's rows as unsaved. The ids of lookup n count from `firsts[n]`."""
        if bags.ids.is_cpu:
            bounds = bags.offsets.numpy()[:: (len(bags.offsets) - 1) // len(firsts)]
            rows = bags.ids.numpy() + np.repeat(firsts.numpy(), np.diff(bounds))
            self.values.numpy()[rows] = Stamp.UNSAVED
        else:
            from trainer.ops.triton.dirty import touch  # Triton is slow to import

            touch(self.values, bags, firsts, Stamp.UNSAVED.value)

    def count(self, since: Stamp, window: slice = slice(None)) -> int:
        blocks = self.values[window].split(self._block)
        return sum(int((block >= since).count_nonzero()) for block in blocks)

    def find(self, since: Stamp, window: slice = slice(None)) -> Iterator[Tensor]:
        """Yield the rows from that stamp on, counted from the window's start, in long pieces."""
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
        self.values.clamp_(max=min(since, Stamp.IN_DELTA).value)
