"""`Vocabulary`: the ids that one shard of a keyed table knows, with their rows, counts and ages.

It lives in RAM, whatever the table's tier. Steps count on through warm starts.
"""

import mmap
import secrets
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from trainer.embeddings.keyed import kernels
from trainer.embeddings.keyed.kernels import ENTRY

MAX_KEY = 2**63 - 1
MAX_LOAD = 0.7  # the share of the buckets that may be in use
MIN_BUCKETS = 1024
# Getting fresh pages can take ten times as long as moving the entries. So once a table of many ids
# is nearly full, a thread gets those of the next.
NEARLY_FULL = 0.6
MANY_IDS = 10**6
SCANNED_BUCKETS = 2**20  # at a time, which bounds the temporaries


class Horizon(NamedTuple):
    """What a table has forgotten. It only moves on, so it stands for all evictions so far."""

    # Every id whose (last step, key) is at most this pair has lost its row or its count.
    step: int = -1
    key: int = MAX_KEY
    count_step: int = -1  # so has every id without a row that was last seen by this step

    def keeps(self, keys: np.ndarray, last_seen: np.ndarray, have_rows: bool) -> np.ndarray:
        """Return a mask [keys] of the ids that are still known."""
        is_later = (last_seen > self.step) | ((last_seen == self.step) & (keys > self.key))
        return is_later if have_rows else is_later & (last_seen > self.count_step)


class Vocabulary:
    """A hash table of keys. Its rows are positive, and `rows` says how many it has."""

    def __init__(self) -> None:
        self.rows = 0
        self._used = 0  # buckets
        self._batch = 0  # the most keys that were counted at once
        self._entries = np.zeros(MIN_BUCKETS, ENTRY)
        self._next: Future[np.ndarray] | None = None  # the larger table, while it is made ready
        # Keys that came in another table's order would pile up, if both had the same hash.
        self._salt = secrets.randbits(63)

    def find(self, keys: np.ndarray, unknown: int, rows: np.ndarray) -> int:
        """Write each key's row, or else `unknown`, to `rows` [keys]. Return how many have none."""
        return kernels.find(self._entries, self._salt, keys, unknown, rows)

    def count(self, keys: np.ndarray, step: int, min_count: int) -> np.ndarray:
        """Note that the keys have come. Return an index for each one that now earns a row.

        `put_rows` must give them those before the next call.
        """
        self._batch = max(self._batch, len(keys))
        self._reserve(len(keys))
        added, admitted = kernels.count(self._entries, self._salt, keys, step, min_count)
        self._used += added
        return admitted

    def put_rows(self, keys: np.ndarray, rows: np.ndarray, last_seen: np.ndarray, new: int) -> None:
        """Set the rows of distinct keys, of which `new` had none."""
        self._put(keys, rows, last_seen)
        self.rows += new

    def put_counts(self, keys: np.ndarray, counts: np.ndarray, last_seen: np.ndarray) -> None:
        """Set the counts of distinct keys that have no rows."""
        self._put(keys, -counts, last_seen)

    @property
    def has_counts(self) -> bool:
        return self._used > self.rows

    def refresh(self, step: int) -> None:
        """Have every id with a row count as seen in this step."""
        for block in self._blocks():
            block["last_seen"][block["value"] > 0] = step

    def last_seen(self, keys: np.ndarray) -> np.ndarray:
        return kernels.last_seen_of(self._entries, self._salt, keys)

    def counts(self, after: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the keys, counts and last steps of ids without rows that came `after` a step."""
        for block in self._blocks():
            found = block[(block["value"] < 0) & (block["last_seen"] > after)]
            if len(found):
                yield found["key"].copy(), -found["value"], found["last_seen"].copy()

    def ages(self) -> np.ndarray:
        """Return the last step [rows] of each id that has a row."""
        return np.concatenate([x["last_seen"][x["value"] > 0] for x in self._blocks()])

    def keys_seen_at(self, step: int) -> np.ndarray:
        """Return the keys of the ids with rows that last came in this step."""
        blocks = self._blocks()
        return np.concatenate(
            [x["key"][(x["value"] > 0) & (x["last_seen"] == step)] for x in blocks]
        )

    def forget(self, horizon: Horizon) -> np.ndarray:
        """Drop the ids beyond the horizon, and return their rows in rising order."""
        return np.sort(self._rebuild(self._used + self._batch, horizon))

    def _put(self, keys: np.ndarray, values: np.ndarray, last_seen: np.ndarray) -> None:
        self._reserve(len(keys))
        as_stored = (x.astype(np.int32, copy=False) for x in (values, last_seen))
        self._used += kernels.put(self._entries, self._salt, keys, *as_stored)

    def _reserve(self, more: int) -> None:
        if self._used + more > MAX_LOAD * len(self._entries):
            self._rebuild(self._used + more, Horizon())
        elif self._used > max(NEARLY_FULL * len(self._entries), MANY_IDS) and not self._next:
            self._next = ThreadPoolExecutor(1, "vocabulary").submit(
                _paged_in, 2 * len(self._entries)
            )

    def _rebuild(self, entries: int, horizon: Horizon) -> np.ndarray:
        """Move into a table with room for so many entries. Return the rows that this frees."""
        old = self._entries
        buckets = max(2 ** int(entries / MAX_LOAD).bit_length(), MIN_BUCKETS)
        if self._next and buckets == 2 * len(old):
            self._entries = self._next.result()
        else:
            self._entries = np.zeros(buckets, ENTRY)
        if buckets != len(old):
            self._next = None
        freed = np.empty(self.rows, np.int64)
        self._used, count = kernels.move(old, self._entries, self._salt, tuple(horizon), freed)
        self.rows -= count
        return freed[:count]

    def _blocks(self) -> Iterator[np.ndarray]:
        starts = range(0, len(self._entries), SCANNED_BUCKETS)
        return (self._entries[start : start + SCANNED_BUCKETS] for start in starts)


def _paged_in(buckets: int) -> np.ndarray:
    entries = np.zeros(buckets, ENTRY)
    entries.view(np.uint8)[:: mmap.PAGESIZE] = 0
    return entries
