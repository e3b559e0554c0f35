"""A hash table from keys to their positions, whose size depends only on the number of positions."""

import mmap
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from trainer.ops.initializer import row_blocks
from trainer.ops.jagged import index_type
from trainer.ops.swap import operators_for

MAPPED_BYTES = 2**20


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike torch's, these take no RAM until they are written, nor any once they are freed."""
    if device.type != "cpu" or size * dtype.itemsize < MAPPED_BYTES:
        return torch.zeros(size, dtype=dtype, device=device)
    # malloc would keep outgrown arrays of up to 32 MiB, and no later one would fit in their place.
    memory = mmap.mmap(-1, size * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.from_numpy(np.frombuffer(memory, np.uint8)).view(dtype)


def extended(values: Tensor, size: int) -> Tensor:
    longer = zeros(size, values.dtype, values.device)
    longer[: len(values)] = values
    return longer


class HashTable:
    """A bucket holds only a position, and counts only while that position still has its key.

    So replacing a key deletes nothing. The buckets are built anew before dead ones can clog them.
    """

    def __init__(self, positions: int, spread: int, device: torch.device) -> None:
        """There are `spread` buckets for each position."""
        self._operators = operators_for(device)
        self._spread = spread
        self.keys = zeros(1, torch.int64, device)  # at each position
        self._buckets = self.keys
        self.grow(positions)

    def find(self, keys: Tensor) -> Tensor:
        return self._operators.find(self._buckets, self.keys, keys)

    def put(self, positions: Tensor, keys: Tensor) -> None:
        """Give positions to keys that have none, in place of the keys that had them."""
        self.keys.index_copy_(0, positions, keys)
        self._operators.insert(self._buckets, positions, keys)

    def tidy(self, replaced: int) -> None:
        """Call this after each `put` that may have replaced so many keys."""
        self._dead += replaced
        if self._dead + replaced > len(self.keys):
            self._buckets.zero_()
            self._insert_all(len(self.keys))

    def drop_buckets(self) -> None:
        """Free them, so that they do not lie beside growing arrays' copies. `grow` must follow."""
        self._buckets = self._buckets.new_empty(0)

    def grow(self, positions: int) -> None:
        self.drop_buckets()
        before = len(self.keys)
        self.keys = extended(self.keys, positions + 1)
        size = self._spread * len(self.keys)
        self._buckets = zeros(size, index_type(positions), self.keys.device)
        self._insert_all(before)

    def _insert_all(self, end: int) -> None:
        self._dead = 0  # buckets, at most
        for block in row_blocks(end, 1, self.keys.device):
            positions = torch.arange(block.start, block.stop, device=self.keys.device)
            self._operators.insert(self._buckets, positions, self.keys[block])
