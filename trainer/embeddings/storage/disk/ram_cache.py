"""The host cache of a `DiskStore`, which keeps in RAM the rows that are asked for most often.

The index counts how often the device's cache has missed each row, cached here or not. A hand goes
round the records, and evicts the least used of those that it passes. Counts are halved now and
then, so that rows which have gone cold make way.
"""

import numpy as np

from trainer.embeddings.storage.disk.index import PARTITIONS, DiskIndex
from trainer.runtime.host_memory import mapped_zeros

BYTES_PER_RECORD = 22  # beside its row
SAMPLED = 16  # records that the hand passes for each that it evicts
HALF_LIFE = 32  # of the counts: so many misses for each record
_KEEP = 255  # as a record's `uses`: it is not to be evicted


class RamCache:
    """Records from 1 to `capacity`. A cached key has its record, negated, as its index location.

    Batches are numbered from 1. Each array has an item for each record.

    Attributes:
        rows: The rows themselves, [records, floats].
        keys: 0 where a record holds no row.
        positions: Where the log has an equal copy, so that an eviction need not write, or 0.
        needed_by: The last batch for which the record must stay.
        is_loading: Whether a read from the log may still be filling the record.
    """

    def __init__(self, capacity: int, floats: int, index: DiskIndex) -> None:
        def zeros(dtype: type, width: int = 1) -> np.ndarray:
            return mapped_zeros((capacity + 1) * width * np.dtype(dtype).itemsize).view(dtype)

        self.capacity = capacity
        self.rows = zeros(np.float32, floats).reshape(-1, floats)
        self.keys = zeros(np.int64)
        self.positions = zeros(np.int64)
        self.needed_by = zeros(np.int32)
        self.is_loading = zeros(np.bool_)
        self._uses = zeros(np.uint8)  # as in the index, which the hand would be slow to ask
        self._index = index
        self._ever_taken = 0
        self._free: list[np.ndarray] = []
        self._hand = 1
        self._unaged = 0.0  # how many partitions are due to have their counts halved
        self._next_aged = 0

    def take(self, count: int, fetched: int) -> np.ndarray:
        """Return up to so many records: free ones, and then those whose rows should be evicted.

        None is needed by a batch after `fetched`.
        """
        taken = [np.zeros(0, np.int64)]
        while count and self._free:
            free = self._free.pop()
            if len(free) > count:
                self._free.append(free[count:])
            taken.append(free[:count])
            count -= len(taken[-1])
        fresh = 1 + np.arange(self._ever_taken, min(self._ever_taken + count, self.capacity))
        self._ever_taken += len(fresh)
        self._uses[fresh] = _KEEP
        return np.concatenate([*taken, fresh, self._least_used(count - len(fresh), fetched)])

    def assign(self, records: np.ndarray, keys: np.ndarray, entries: np.ndarray) -> None:
        """Give keys that are not cached these records, which hold no row. Their copies stay."""
        self.keys[records] = keys
        self.positions[records] = self._index.locations(entries)
        self._uses[records] = self._index.uses(entries)
        self._index.set_locations(entries, -records)

    def vacate(self, records: np.ndarray) -> None:
        """Note that the records hold no row. The hand will take them once no batch needs them."""
        self.keys[records] = 0
        self.positions[records] = 0
        self._uses[records] = 0

    def free(self, records: np.ndarray) -> None:
        """Like `vacate`, for records that can be taken at once."""
        self.vacate(records)
        self._uses[records] = _KEEP
        if len(records):
            self._free.append(records)

    def count_uses(self, entries: np.ndarray, locations: np.ndarray) -> None:
        """Count a miss of the device's cache for each of these distinct entries."""
        self._index.count_use(entries)
        is_cached = locations < 0
        self._uses[-locations[is_cached]] = self._index.uses(entries[is_cached])

        # With a small cache, halving is put off so that it costs at most one entry for each miss.
        half_life = max(HALF_LIFE * self.capacity, self._index.count, PARTITIONS)
        self._unaged += PARTITIONS * len(entries) / half_life
        while self._unaged >= 1:
            self._index.halve_uses(self._next_aged)
            uses = self._uses[self._next_aged : self._ever_taken + 1 : PARTITIONS]
            uses -= uses // 2 * (uses != _KEEP)
            self._next_aged = (self._next_aged + 1) % PARTITIONS
            self._unaged -= 1

    def positions_of(self, keys: np.ndarray) -> np.ndarray:
        """Return where the log has each key's row, or 0."""
        locations = self._index.locations(self._index.find(keys))
        return np.where(locations < 0, self.positions[-np.minimum(locations, 0)], locations)

    def set_positions(self, keys: np.ndarray, positions: np.ndarray) -> None:
        entries = self._index.find(keys)
        locations = self._index.locations(entries)
        is_cached = locations < 0
        self.positions[-locations[is_cached]] = positions[is_cached]
        self._index.set_locations(entries[~is_cached], positions[~is_cached])

    def _least_used(self, count: int, fetched: int) -> np.ndarray:
        passed = min(SAMPLED * count, self.capacity)
        start = min(self._hand, self.capacity + 1 - passed)
        window = slice(start, start + passed)
        self._hand = window.stop if window.stop <= self.capacity else 1
        uses = np.where(self.needed_by[window] > fetched, _KEEP, self._uses[window])
        chosen = uses.argsort(kind="stable")[:count]  # by radix
        return start + chosen[uses[chosen] != _KEEP]
