"""The compiled code of `collation`: from records to the tensors of batches, in one buffer.

It works on a tile of samples at a time, one column after another. Writing to all features in turn
would have them evict each other from the cache, as their rows lie a power of two apart.
"""

from typing import Any

import numpy as np

from trainer.data.records.dense import write_dense
from trainer.runtime.pointers import (
    compiled,
    copy_bytes,
    kernel,
    load,
    pointer,
    prefetch_range,
    store,
)

# One of a record's lists. A `feature` of -1 means weights.
LIST = np.dtype([("offset", "i8"), ("value_bytes", "i8"), ("feature", "i8")])

_TENSORS = ("dense", "labels", "sample_weights", "lengths", "ids", "weights")
BUFFERED_TENSORS = len(_TENSORS)
# One batch's share of the records and of the buffer.
EXTENT = np.dtype(
    [
        (name, np.int64)
        for name in (
            "real",  # how many records it has
            "size",  # and how many samples, with its padding
            "first",  # the index of its first record
            *_TENSORS,  # the byte at which each begins
            "end",
            "id_count",
            "weight_count",
        )
    ]
)

_TILE_ROWS = 64
_PREFETCHED_BYTES = 2048  # of each record's lists; the CPU follows longer ones by itself


@kernel
def collate(spans: np.ndarray, numbers: Any, slots: Any, outputs: Any) -> None:
    """Fill the `outputs`. Of the extents, only `real` and `size` are given."""
    header_bytes, weight_offset, group_offset, dense_width, alignment = numbers
    label_offsets, dense_slots, is_scaled, lists = slots
    extents, memory, id_counts, groups = outputs
    features = id_counts.shape[1]
    totals = np.empty(len(lists), np.int64)  # of each list's lengths
    targets = np.empty(len(lists), np.int64)  # where each list's next values go
    values = np.empty(_TILE_ROWS, np.float64)
    sources = np.empty(_TILE_ROWS, np.int64)

    first = 0
    start = 0
    for index, extent in enumerate(extents):
        real = extent.real
        size = extent["size"]
        extent.first = first
        extent.dense = start
        extent.labels = _after(extent.dense, 4 * size * dense_width, alignment)
        extent.sample_weights = _after(extent.labels, 4 * size * len(label_offsets), alignment)
        extent.lengths = _after(extent.sample_weights, 4 * size, alignment)
        extent.ids = _after(extent.lengths, 4 * size * features, alignment)
        dense = _matrix(memory[extent.dense :], size, dense_width, np.float32)
        labels = _matrix(memory[extent.labels :], size, len(label_offsets), np.float32)
        sample_weights = _matrix(memory[extent.sample_weights :], 1, size, np.float32)[0]
        lengths = _matrix(memory[extent.lengths :], features, size, np.int32)

        own = spans[first : first + real]
        totals[:] = 0
        for low in range(0, real, _TILE_ROWS):
            tile = own[low : low + _TILE_ROWS]
            for row in range(len(tile)):
                record = tile[row, 0]
                for n in range(len(label_offsets)):
                    labels[low + row, n] = load(record + label_offsets[n], np.float32)
                weight = load(record + weight_offset, np.float32) if weight_offset >= 0 else 1
                sample_weights[low + row] = weight
                if group_offset >= 0:
                    groups[first + low + row] = load(record + group_offset, np.int64)
            write_dense(tile, dense_slots, is_scaled, dense[low:], values)
            later = own[low + _TILE_ROWS : low + 2 * _TILE_ROWS]
            _read_lengths(tile, later, header_bytes, lists, lengths, low, totals)
        labels[real:] = 0
        sample_weights[real:] = 0
        dense[real:] = 0
        lengths[:, real:] = 0

        _place_lists(lists, totals, alignment, extent, id_counts[index], targets)
        targets += np.int64(memory.ctypes.data)
        for low in range(0, real, _TILE_ROWS):
            tile = own[low : low + _TILE_ROWS]
            for row in range(len(tile)):
                sources[row] = tile[row, 0] + header_bytes
            later = own[low + _TILE_ROWS : low + 2 * _TILE_ROWS]
            _copy_lists(tile, later, header_bytes, lists, lengths, low, sources, targets)
        first += real
        start = extent.end


@kernel
def collate_inputs(
    data: np.ndarray, offsets: np.ndarray, numbers: np.ndarray, dense_slots: Any, lists: Any
) -> Any:
    """Return the dense values, lengths, int64 ids and weights of records that have no labels."""
    count = len(offsets) - 1
    header_bytes, dense_width, is_scaled, features, id_bytes, alignment = numbers
    spans = np.empty((count, 2), np.int64)
    for n in range(count):
        spans[n, 0] = np.int64(data.ctypes.data) + offsets[n]
        spans[n, 1] = offsets[n + 1] - offsets[n]
    fixed_bytes = 4 * (dense_width + 1 + features) * count + BUFFERED_TENSORS * alignment
    memory = np.empty(fixed_bytes + spans[:, 1].sum(), np.uint8)
    extents = np.empty(1, EXTENT)
    # A variable for `extents[0]` would not keep the array alive.
    extents[0].real = count
    extents[0]["size"] = count
    none = np.empty(0, np.int64)
    collate(
        spans,
        (header_bytes, np.int64(-1), np.int64(-1), dense_width, alignment),
        (none, dense_slots, is_scaled != 0, lists),
        (extents, memory, np.empty((1, features), np.int64), none),
    )
    ids = np.empty(extents[0].id_count, np.int64)
    first = np.int64(memory.ctypes.data) + extents[0].ids
    for n in range(len(ids)):
        is_wide = id_bytes == 8
        ids[n] = pointer(first, np.int64)[n] if is_wide else pointer(first, np.int32)[n]
    return (
        _matrix(memory[extents[0].dense :], count, dense_width, np.float32),
        _matrix(memory[extents[0].lengths :], features, count, np.int32),
        ids,
        _matrix(memory[extents[0].weights :], 1, extents[0].weight_count, np.float32)[0],
    )


@compiled
def _after(start: int, size: int, alignment: int) -> int:
    return start + -(-size // alignment) * alignment


@kernel
def _matrix(memory: np.ndarray, rows: int, columns: int, dtype: Any) -> np.ndarray:
    """View the first bytes as values of 4 bytes."""
    return memory[: 4 * rows * columns].view(dtype).reshape(rows, columns)


@compiled
def _read_lengths(
    tile: np.ndarray,
    later: np.ndarray,
    header_bytes: int,
    lists: np.ndarray,
    lengths: np.ndarray,
    low: int,
    totals: np.ndarray,
) -> None:
    """Write the tile's columns of `lengths`, from `low` on, and add to each list's total."""
    for n in range(len(lists)):
        offset = lists[n].offset
        feature = lists[n].feature
        _prefetch_share(later, n, len(lists), 0, header_bytes)
        total = 0
        for row in range(len(tile)):
            length = load(tile[row, 0] + offset, np.int32)
            total += length
            if feature >= 0:
                lengths[np.uint64(feature), np.uint64(low + row)] = length
        totals[n] += total


@compiled
def _place_lists(
    lists: np.ndarray,
    totals: np.ndarray,
    alignment: int,
    extent: Any,
    id_counts: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Find the byte at which each list `starts`, all ids before all weights, and end the extent."""
    id_bytes = 0
    extent.id_count = 0
    for n in range(len(lists)):
        if lists[n].feature >= 0:
            id_counts[lists[n].feature] = totals[n]
            starts[n] = extent.ids + id_bytes
            extent.id_count += totals[n]
            id_bytes += totals[n] * lists[n].value_bytes
    extent.weights = _after(extent.ids, id_bytes, alignment)
    extent.weight_count = 0
    for n in range(len(lists)):
        if lists[n].feature < 0:
            starts[n] = extent.weights + 4 * extent.weight_count
            extent.weight_count += totals[n]
    extent.end = _after(extent.weights, 4 * extent.weight_count, alignment)


@compiled
def _copy_lists(
    tile: np.ndarray,
    later: np.ndarray,
    header_bytes: int,
    lists: np.ndarray,
    lengths: np.ndarray,
    low: int,
    sources: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Copy the tile's lists from each record's source to each list's target, and advance both."""
    skipped = 0  # bytes by which all sources have yet to be advanced
    for n in range(len(lists)):
        offset = lists[n].offset
        feature = lists[n].feature
        value_bytes = lists[n].value_bytes
        _prefetch_share(later, n, len(lists), header_bytes, header_bytes + _PREFETCHED_BYTES)
        target = targets[n]
        if feature >= 0 and value_bytes == 4 and _are_ones(lengths[feature, low : low + len(tile)]):
            for row in range(len(tile)):
                store(target + 4 * row, load(sources[row] + skipped, np.int32))
            skipped += 4
            targets[n] += 4 * len(tile)
            continue
        for row in range(len(tile)):
            source = sources[row] + skipped
            if feature >= 0:  # which spares fetching the header again
                size = value_bytes * lengths[np.uint64(feature), np.uint64(low + row)]
            else:
                size = value_bytes * load(tile[row, 0] + offset, np.int32)
            if size == 4:
                store(target, load(source, np.int32))
            elif size == 8:
                store(target, load(source, np.int64))
            else:
                copy_bytes(target, source, size)
            sources[row] += size
            target += size
        targets[n] = target


@compiled
def _are_ones(lengths: np.ndarray) -> bool:
    differing = 0
    for n in range(len(lengths)):
        differing |= lengths[n] ^ 1
    return differing == 0


@compiled
def _prefetch_share(later: np.ndarray, share: int, shares: int, start: int, stop: int) -> None:
    """Start to fetch some bytes of a share of the next tile, as shuffled records lie far apart.

    Asking for all at once would stall until most have come.
    """
    for row in range(share, len(later), shares):
        prefetch_range(later[row, 0] + start, later[row, 0] + min(later[row, 1], stop))
