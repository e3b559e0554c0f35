"""The in-memory index of a `DiskStore`, which says where each stored row is."""

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.tables.dirty import DirtyTracker
from trainer.ops.hash_table import HashTable, extended

CPU = torch.device("cpu")
FIRST_SIZE = 1024
BUCKETS_PER_ENTRY = 3


class DiskIndex:
    """Gives each key that is ever stored an entry number from 1, a location and a dirty level.

    The level says which kinds of save still lack the row. An entry takes 17 bytes, and 12 to 18
    more in hash buckets: at most 35, even during growth, as unused capacity is never touched.
    """

    def __init__(self) -> None:
        self.count = 0
        self._hash_table = HashTable(FIRST_SIZE, BUCKETS_PER_ENTRY, CPU)
        # An entry's position in the log or, negated, its record in the host cache.
        self.where = np.zeros(FIRST_SIZE + 1, np.int64)
        self.dirty = DirtyTracker(FIRST_SIZE + 1, CPU)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's entry, or 0 if it has none."""
        return self._hash_table.find(torch.from_numpy(keys)).numpy()

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Return the entries of distinct keys, making those that are new."""
        entries = self.find(keys)
        (new,) = np.nonzero(entries == 0)
        entries[new] = np.arange(1, len(new) + 1) + self.count
        self.count += len(new)
        if self.count >= len(self.where):
            size = self.count * 3 // 2
            self._hash_table.drop_buckets()
            self.where = extended(torch.from_numpy(self.where), size + 1).numpy()
            self.dirty.grow(size + 1)
            self._hash_table.grow(size)
        self._hash_table.put(torch.from_numpy(entries[new]), torch.from_numpy(keys[new]))
        return entries

    def keys(self, entries: np.ndarray) -> Tensor:
        """Return the key of each entry."""
        return torch.from_numpy(self._hash_table.keys.numpy()[entries])
