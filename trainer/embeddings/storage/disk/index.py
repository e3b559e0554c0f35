"""The in-memory index of a `DiskStore`: a hash table of 12-byte entries that grows without a pause.

It is cut into partitions, each a table with linear probing that grows in place and by itself. Their
sizes are staggered, so that they take turns, and the whole stays about 82% full. A key's partition
gives its lowest bits away, so an entry holds only the others.
"""

import math
from collections.abc import Iterator

import numpy as np

from trainer.core.errors import RunError
from trainer.embeddings.tables.dirty import TOUCHED, Since, flags_kept, is_taken
from trainer.runtime.host_memory import mapped_zeros
from trainer.runtime.memory_stats import node_ram
from trainer.runtime.pointers import compiled, high_product, kernel, mix, prefetch

BYTES_PER_KEY = 16  # at most, also while it grows, beyond 2 MiB of pages that are partly used
PARTITION_BITS = 9
PARTITIONS = 2**PARTITION_BITS
MAX_LOAD = 0.88
GROWTH = 1.15
SCAN_ENTRIES = 2**18  # are searched at a time, which bounds the temporaries
MAX_USES = 15
MAX_LOCATION = 2**33 - 1

# From its lowest bit up, `word` has 4 dirty flags, 4 bits of uses, the top 2 bits of the location,
# and the key without its lowest 9 bits. Uses are at least 1, so only an empty entry's word is 0.
_ENTRY = np.dtype([("word", "i8"), ("location", "u4")])
_USES_SHIFT = 4
_LOCATION_SHIFT = 8
_KEY_SHIFT = 10
_KEY_MASK = 2 ** (64 - _KEY_SHIFT) - 1
_ALL_FLAGS = np.arange(TOUCHED + 1)
_AHEAD = 12  # keys whose entries are on their way into the processor's cache


class DiskIndex:
    """Keeps a location, dirty flags and a count of uses for each key from 1 to 2^63 - 1.

    `find` and `add` return **entries**, by which the other methods go. An entry is valid until the
    next `add`. Entry 0 stands for a key that is absent: it reads as zeros, and may not be set.
    A location is any integer within `MAX_LOCATION` of 0, and starts as 0.
    """

    def __init__(self, most_keys: int) -> None:
        """Set addresses aside for so many keys, or for as many as RAM could hold."""
        self.count = 0
        each = min(most_keys, node_ram() // _ENTRY.itemsize) / PARTITIONS
        self._stride = int((each + 8 * math.sqrt(each) + 16) / MAX_LOAD)  # between partitions
        size = (1 + PARTITIONS * self._stride) * _ENTRY.itemsize
        self._table = mapped_zeros(size, huge_pages=False).view(_ENTRY)
        self._sizes = np.ones(PARTITIONS, np.int64)  # the entries that each partition has in use
        self._counts = np.zeros(PARTITIONS, np.int64)  # and its keys
        self._with_flags = np.zeros(len(_ALL_FLAGS), np.int64)  # how many keys have these flags

    def find(self, keys: np.ndarray) -> np.ndarray:
        entries: np.ndarray = _probe(self._table, self._stride, self._sizes, keys, False)
        return entries

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Return the entries of distinct keys, making those that are new."""
        entries = self.find(keys)
        new = keys[entries == 0]
        if not len(new):
            return entries
        self.count += len(new)
        self._with_flags[0] += len(new)
        self._counts += _count_by_partition(new)
        self._grow(np.flatnonzero(self._counts > MAX_LOAD * self._sizes))
        entries = _probe(self._table, self._stride, self._sizes, keys, True)
        return entries

    def keys(self, entries: np.ndarray) -> np.ndarray:
        keys: np.ndarray = _keys(self._table, self._stride, entries)
        return keys

    def locations(self, entries: np.ndarray) -> np.ndarray:
        locations: np.ndarray = _locations(self._table, entries)
        return locations

    def set_locations(self, entries: np.ndarray, locations: np.ndarray | int) -> None:
        _set_locations(self._table, entries, _for_each(entries, locations))

    def flags(self, entries: np.ndarray) -> np.ndarray:
        flags: np.ndarray = _bits(self._table, entries, 0, TOUCHED)
        return flags

    def set_flags(self, entries: np.ndarray, flags: np.ndarray | int) -> None:
        _set_flags(self._table, entries, _for_each(entries, flags), self._with_flags)

    def uses(self, entries: np.ndarray) -> np.ndarray:
        uses: np.ndarray = _bits(self._table, entries, _USES_SHIFT, MAX_USES)
        return uses

    def count_use(self, entries: np.ndarray) -> None:
        _count_use(self._table, entries)

    def halve_uses(self, partition: int) -> None:
        """Halve those of one partition's keys, rounding up."""
        _halve_uses(self._partition(partition))

    def count_dirty(self, since: Since) -> int:
        """Return how many keys this kind of snapshot takes."""
        return int(self._with_flags[is_taken(_ALL_FLAGS, since)].sum())

    def dirty(self, since: Since) -> Iterator[np.ndarray]:
        """Yield the entries that this kind of snapshot takes, in pieces of bounded size."""
        if self.count_dirty(since):
            yield from self._scan(is_taken(_ALL_FLAGS, since))

    def entries(self) -> Iterator[np.ndarray]:
        """Yield all entries, in pieces of bounded size."""
        return self._scan(np.ones(len(_ALL_FLAGS), bool))

    def mark_saved(self, since: Since) -> None:
        """Record that a snapshot of this kind has taken its rows."""
        after = _ALL_FLAGS & flags_kept(since)
        changes = after != _ALL_FLAGS
        if self._with_flags[changes].any():
            for entries in self._scan(changes):
                self.set_flags(entries, after[self.flags(entries)])

    def _scan(self, is_wanted: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the entries for whose flags `is_wanted[flags]` is true."""
        start = 0
        while start < PARTITIONS * self._stride:
            found = np.empty(min(SCAN_ENTRIES, self.count + 1), np.int64)
            count, start = _select(self._table, self._stride, self._sizes, is_wanted, start, found)
            if count:
                yield found[:count]

    def _partition(self, number: int) -> np.ndarray:
        return self._table[1 + number * self._stride :][: self._sizes[number]]

    def _grow(self, partitions: np.ndarray) -> None:
        """Give each the next of its sizes that holds its keys."""
        needed = self._counts[partitions] / MAX_LOAD
        if (needed > self._stride).any():
            raise RunError("The index of a table on disk has outgrown the node's RAM. Add nodes.")
        stagger = partitions / PARTITIONS
        sizes = GROWTH ** (np.ceil(np.log(needed) / np.log(GROWTH) - stagger) + stagger)
        sizes = np.minimum(np.ceil(sizes), self._stride).astype(np.int64)
        _rehash(self._table, self._stride, self._sizes, partitions, sizes)


def _for_each(entries: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    return np.broadcast_to(values, entries.shape).astype(np.int64)


@compiled
def _entry(table: np.ndarray, entries: np.ndarray, n: int) -> np.void:
    """Return a view of `table[entries[n]]`, for a loop that has later ones fetched meanwhile."""
    later = entries[min(n + _AHEAD, len(entries) - 1)]
    prefetch(np.int64(table.ctypes.data) + table.itemsize * later)
    entry: np.void = table[entries[n]]
    return entry


@compiled
def _partition_of(key: int) -> int:
    return int((key ^ mix(key >> PARTITION_BITS)) & (PARTITIONS - 1))


@compiled
def _kept_bits(word: int) -> int:
    """Return the key of an entry's word, shifted down by `PARTITION_BITS`."""
    return word >> _KEY_SHIFT & _KEY_MASK


@kernel
def _probe(
    table: np.ndarray, stride: int, sizes: np.ndarray, keys: np.ndarray, adds: bool
) -> np.ndarray:
    entries = np.zeros(len(keys), np.int64)
    for n in range(len(keys)):
        later = keys[min(n + _AHEAD, len(keys) - 1)]
        partition = _partition_of(later)
        at = 1 + partition * stride + high_product(mix(later >> PARTITION_BITS), sizes[partition])
        prefetch(np.int64(table.ctypes.data) + table.itemsize * at)

        kept = keys[n] >> PARTITION_BITS
        partition = _partition_of(keys[n])
        first = 1 + partition * stride
        end = first + sizes[partition]
        at = first + high_product(mix(kept), sizes[partition])
        while table[at]["word"] and _kept_bits(table[at]["word"]) != kept:
            at = at + 1 if at + 1 < end else first
        if adds and not table[at]["word"]:
            table[at]["word"] = kept << _KEY_SHIFT | 1 << _USES_SHIFT
        if table[at]["word"]:
            entries[n] = at
    return entries


@kernel
def _count_by_partition(keys: np.ndarray) -> np.ndarray:
    counts = np.zeros(PARTITIONS, np.int64)
    for key in keys:
        counts[_partition_of(key)] += 1
    return counts


@kernel
def _rehash(
    table: np.ndarray, stride: int, sizes: np.ndarray, partitions: np.ndarray, new_sizes: np.ndarray
) -> None:
    for n in range(len(partitions)):
        first = 1 + partitions[n] * stride
        words = np.empty(sizes[partitions[n]], np.int64)
        locations = np.empty(len(words), np.uint32)
        for old in range(len(words)):
            words[old] = table[first + old]["word"]
            locations[old] = table[first + old]["location"]
            table[first + old]["word"] = 0
            table[first + old]["location"] = 0
        sizes[partitions[n]] = new_sizes[n]
        for old in range(len(words)):
            if words[old]:
                at = first + high_product(mix(_kept_bits(words[old])), new_sizes[n])
                while table[at]["word"]:
                    at = at + 1 if at + 1 < first + new_sizes[n] else first
                table[at]["word"] = words[old]
                table[at]["location"] = locations[old]


@kernel
def _keys(table: np.ndarray, stride: int, entries: np.ndarray) -> np.ndarray:
    keys = np.empty(len(entries), np.int64)
    for n in range(len(entries)):
        upper = _kept_bits(table[entries[n]]["word"]) << PARTITION_BITS
        keys[n] = upper | (_partition_of(upper) ^ (entries[n] - 1) // stride)
    return keys


@kernel
def _locations(table: np.ndarray, entries: np.ndarray) -> np.ndarray:
    locations = np.empty(len(entries), np.int64)
    for n in range(len(entries)):
        entry = _entry(table, entries, n)
        top = entry["word"] << (64 - _KEY_SHIFT) >> 62  # with its sign
        locations[n] = top << 32 | np.int64(entry["location"])
    return locations


@kernel
def _set_locations(table: np.ndarray, entries: np.ndarray, locations: np.ndarray) -> None:
    for n in range(len(entries)):
        entry = _entry(table, entries, n)
        top = locations[n] >> 32 & 0b11
        entry["word"] = entry["word"] & ~(0b11 << _LOCATION_SHIFT) | top << _LOCATION_SHIFT
        entry["location"] = locations[n] & (2**32 - 1)


@kernel
def _bits(table: np.ndarray, entries: np.ndarray, shift: int, mask: int) -> np.ndarray:
    bits = np.empty(len(entries), np.int64)
    for n in range(len(entries)):
        bits[n] = _entry(table, entries, n)["word"] >> shift & mask
    return bits


@kernel
def _set_flags(
    table: np.ndarray, entries: np.ndarray, flags: np.ndarray, with_flags: np.ndarray
) -> None:
    for n in range(len(entries)):
        entry = _entry(table, entries, n)
        before = entry["word"] & (len(with_flags) - 1)
        with_flags[before] -= 1
        with_flags[flags[n]] += 1
        entry["word"] += flags[n] - before


@kernel
def _count_use(table: np.ndarray, entries: np.ndarray) -> None:
    for n in range(len(entries)):
        entry = _entry(table, entries, n)
        if entry["word"] >> _USES_SHIFT & MAX_USES < MAX_USES:
            entry["word"] += 1 << _USES_SHIFT


@kernel
def _halve_uses(partition: np.ndarray) -> None:
    for n in range(len(partition)):
        uses = partition[n]["word"] >> _USES_SHIFT & MAX_USES
        partition[n]["word"] -= uses // 2 << _USES_SHIFT


@kernel
def _select(
    table: np.ndarray,
    stride: int,
    sizes: np.ndarray,
    is_wanted: np.ndarray,
    start: int,
    found: np.ndarray,
) -> tuple[int, int]:
    """Fill `found` from entry `start + 1` on. Return how many there are, and the next `start`."""
    count = 0
    for partition in range(start // stride, PARTITIONS):
        for at in range(max(start, partition * stride), partition * stride + sizes[partition]):
            word = table[1 + at]["word"]
            if word and is_wanted[word & (len(is_wanted) - 1)]:
                if count == len(found):
                    return count, at
                found[count] = 1 + at
                count += 1
    return count, PARTITIONS * stride
