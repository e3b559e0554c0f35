"""The compiled code of `vocabulary`: a hash table with linear probing, whose size is 2^n.

A key's first bucket is the top bits of its hash. So entries lie nearly in the order of their
hashes, and moving them to a table of another size is one pass through both.
"""

from typing import Any

import numpy as np

from trainer.runtime.pointers import compiled, high_product, kernel, mix, prefetch

# A `value` is the id's row if it is positive, and else minus its count. 0 is an empty bucket.
ENTRY = np.dtype([("key", np.int64), ("value", np.int32), ("last_seen", np.int32)])
ADMITTED = -(2**31)  # the value of an id that is about to get its row

_AHEAD = 12  # keys whose buckets are on their way into the processor's cache


@kernel
def find(entries: np.ndarray, salt: int, keys: np.ndarray, unknown: int, rows: np.ndarray) -> int:
    """Write each key's row, or `unknown` if it has none. Return how many have none."""
    missing = 0
    for n in range(len(keys)):
        _prefetch_ahead(entries, salt, keys, n)
        value = entries[_bucket(entries, salt, keys[n])].value
        rows[n] = value if value > 0 else unknown
        missing += value <= 0
    return missing


@kernel
def count(
    entries: np.ndarray, salt: int, keys: np.ndarray, step: int, min_count: int
) -> tuple[int, np.ndarray]:
    """Count the keys. Return the entries added, and the index of each key that is `ADMITTED`."""
    added = 0
    admitted = np.empty(len(keys), np.int64)
    found = 0
    for n in range(len(keys)):
        _prefetch_ahead(entries, salt, keys, n)
        entry = entries[_bucket(entries, salt, keys[n])]
        added += entry.value == 0
        entry.key = keys[n]
        entry.last_seen = step
        if ADMITTED < entry.value <= 0:
            entry.value -= 1
            if -entry.value >= min_count:
                entry.value = ADMITTED
                admitted[found] = n
                found += 1
    return added, admitted[:found]


@kernel
def put(
    entries: np.ndarray, salt: int, keys: np.ndarray, values: np.ndarray, last_seen: np.ndarray
) -> int:
    """Set the keys' entries, and return how many of those are new."""
    added = 0
    for n in range(len(keys)):
        _prefetch_ahead(entries, salt, keys, n)
        entry = entries[_bucket(entries, salt, keys[n])]
        added += entry.value == 0
        entry.key = keys[n]
        entry.value = values[n]
        entry.last_seen = last_seen[n]
    return added


@kernel
def last_seen_of(entries: np.ndarray, salt: int, keys: np.ndarray) -> np.ndarray:
    steps = np.empty(len(keys), np.int32)
    for n in range(len(keys)):
        _prefetch_ahead(entries, salt, keys, n)
        steps[n] = entries[_bucket(entries, salt, keys[n])].last_seen
    return steps


@kernel
def move(
    old: np.ndarray, new: np.ndarray, salt: int, horizon: Any, freed: np.ndarray
) -> tuple[int, int]:
    """Move all entries but those beyond the `Horizon`, whose rows are written to `freed`.

    Return how many entries were moved, and how many rows were freed.
    """
    step, key, count_step = horizon
    moved = 0
    found = 0
    for n in range(len(old)):
        entry = old[n]
        if entry.value == 0 or (entry.value < 0 and entry.last_seen <= count_step):
            continue
        if entry.last_seen > step or (entry.last_seen == step and entry.key > key):
            new[_bucket(new, salt, entry.key)] = entry
            moved += 1
        elif entry.value > 0:
            freed[found] = entry.value
            found += 1
    return moved, found


@compiled
def _first_bucket(entries: np.ndarray, salt: int, key: int) -> Any:
    return high_product(mix(key + salt), len(entries))


@compiled
def _bucket(entries: np.ndarray, salt: int, key: int) -> Any:
    """Return the bucket that has the key or, if none has, the empty one that it would get."""
    bucket = _first_bucket(entries, salt, key)
    while entries[bucket].value != 0 and entries[bucket].key != key:
        bucket = (bucket + 1) & (len(entries) - 1)
    return bucket


@compiled
def _prefetch_ahead(entries: np.ndarray, salt: int, keys: np.ndarray, n: int) -> None:
    if n + _AHEAD < len(keys):
        bucket = _first_bucket(entries, salt, keys[n + _AHEAD])
        prefetch(np.int64(entries.ctypes.data) + entries.itemsize * bucket)
