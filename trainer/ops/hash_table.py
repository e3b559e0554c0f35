"""A hash table from int64 keys to positions, on a CPU or a GPU, and the arrays that it grows in.

It maps rows to the slots of a cache. Its size depends only on the number of positions, not on the
range of the keys.
"""

import numpy as np
import torch
from torch import Tensor

from trainer.ops.initializer import row_blocks
from trainer.ops.jagged import index_type
from trainer.ops.swap import operators_for
from trainer.runtime.host_memory import MAPPED_BYTES, mapped_zeros


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.zeros`, but a large CPU array takes RAM only from its first write until freed."""
    if device.type != "cpu" or size * dtype.itemsize < MAPPED_BYTES:
        return torch.zeros(size, dtype=dtype, device=device)
    return torch.from_numpy(mapped_zeros(size * dtype.itemsize)).view(dtype)


def extended(values: Tensor, size: int) -> Tensor:
    """Return a copy of the 1-D `values`, padded with zeros to `size`."""
    longer = zeros(size, values.dtype, values.device)
    longer[: len(values)] = values
    return longer


def grown(values: np.ndarray, size: int) -> np.ndarray:
    """Return a 1-D array as it is if it has `size` items, and else `extended` by half at least."""
    if len(values) >= size:
        return values
    return extended(torch.from_numpy(values), max(int(size), len(values) * 3 // 2)).numpy()


class HashTable:
    """Open addressing with linear probing. Keys and positions count from 1, and 0 means none.

    A bucket holds only a position, and a probe matches if `keys[position]` is the wanted key. So
    giving a position to another key deletes nothing: the old bucket just goes stale. `tidy`
    rebuilds the buckets before half of them can be in use.
    """

    def __init__(self, positions: int, buckets_per_position: int, device: torch.device) -> None:
        self._operators = operators_for(device)
        self._buckets_per_position = buckets_per_position
        self.keys = zeros(1, torch.int64, device)  # the key at each position
        self._buckets = self.keys
        self.grow(positions)

    def find(self, keys: Tensor) -> Tensor:
        """Return the position of each key, or 0 if it has none."""
        return self._operators.find(self._buckets, self.keys, keys)

    def put(self, positions: Tensor, keys: Tensor) -> None:
        """Insert keys that are not in the table, replacing the keys that had these positions."""
        self._operators.scatter(self.keys, positions, keys)
        self._operators.insert(self._buckets, positions, keys)

    def tidy(self, replaced: int) -> None:
        """Rebuild the buckets in place if need be, before a `put` that replaces up to so many."""
        if len(self.keys) + self._stale + replaced > len(self._buckets) // 2:
            self._buckets.zero_()
            self._insert_all(len(self.keys))
        self._stale += replaced

    def grow(self, positions: int) -> None:
        self._buckets = self._buckets.new_empty(0)  # which lowers the peak
        before = len(self.keys)
        self.keys = extended(self.keys, positions + 1)
        size = self._buckets_per_position * len(self.keys)
        self._buckets = zeros(size, index_type(positions), self.keys.device)
        self._insert_all(before)

    def _insert_all(self, end: int) -> None:
        self._stale = 0  # an upper bound on the number of stale buckets
        for block in row_blocks(end, 1, self.keys.device):
            positions = torch.arange(block.start, block.stop, device=self.keys.device)
            self._operators.insert(self._buckets, positions, self.keys[block])
