"""The compiled code that looks up all features of a batch in an export's tables, in one call.

Tables are described by the records below, which have only int64 fields and refer to memory by
address. `gpu_kernels.py` reads the same records on a GPU.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from trainer.runtime.pointers import (
    SIGNED_GOLDEN,
    compiled,
    copy_bytes,
    kernel,
    load,
    mix,
    pointer,
    prefetch_range,
)


class Encoding(IntEnum):
    """How a segment stores its weights."""

    FP32 = 0
    FP16 = 1
    INT8 = 2


class Pooling(IntEnum):
    SUM = 0
    MEAN = 1
    SEQUENCE = 2


def _record(*names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names])


# Some rows of a table, in rising order of their ids. An address is 0 for what it does not have.
SEGMENT = _record(
    "first",  # its first id; with no `ids`, the others follow it without a gap
    "rows",
    "encoding",
    "ids",
    "weights",
    "scale",
    "offset",
    "last_seen",
)
TABLE = _record(
    "dim",  # 0 if the table is on another device, and its features are skipped
    # Indices of segments. The updates come first, the newest leading, and then the export's files.
    "updates",
    "files",
    "end",
    "unknown",  # the address of a keyed table's row for unknown ids
    "horizon_step",
    "horizon_key",
    # For the initial value of a row that no segment has:
    "key",
    "unit",  # the bits of float32(scale / 2^23)
    "rounds_to_fp16",
)
FEATURE = _record(
    "table",
    "pooling",
    "is_weighted",
    "target",  # which of the model's inputs it goes to: 0 for the pooled one, and then sequences
    "column",  # where it starts in a sample's row of that
)

_NOWHERE = -1  # as an id's segment
_AHEAD = 8  # so many ids' rows are on their way from memory
_LEAST_NORMAL_FP16 = np.float32(2**-14)
_FP16_STEP = np.float32(2**-24)  # between its smallest numbers


@kernel
def look_up(
    features: np.ndarray,
    tables: np.ndarray,
    segments: np.ndarray,
    lengths: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    rows: int,
) -> None:
    """Write the embeddings of a batch's `lengths` [features, samples] and `ids` to the `targets`.

    Those are float32 matrices [rows, width], each given as its address and its width. A batch of
    one sample stands for all rows.
    """
    samples = lengths.shape[1]
    found = np.empty((3, len(ids)), np.int64)
    first_id = 0
    first_weight = 0
    for n in range(len(features)):
        feature = features[n]
        table = tables[feature.table]
        count = lengths[n].sum()
        own = ids[first_id : first_id + count]
        own_weights = weights[first_weight:]
        first_id += count
        first_weight += count * feature.is_weighted
        if not table.dim:
            continue
        _find(table, segments, own, found[0], found[1], found[2])
        address, width = targets[feature.target]
        address += 4 * feature.column
        size = width if feature.pooling == Pooling.SEQUENCE else table.dim
        for sample in range(samples):
            values = pointer(address + 4 * sample * width, np.float32)
            for column in range(size):
                values[column] = 0
        _pool(feature, table, segments, lengths[n], own, own_weights, found, address, width)
        for row in range(samples, rows):
            copy_bytes(address + 4 * row * width, address, 4 * size)


@kernel
def stage(
    words: np.ndarray,
    start: int,
    features: np.ndarray,
    lengths: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Write a side's inputs to int64 `words` from `start` on, as `gpu_kernels` reads them."""
    address = np.int64(words.ctypes.data) + 8 * start
    copy_bytes(address, np.int64(features.ctypes.data), features.nbytes)
    offsets = words[start + len(features) :]
    offsets[0] = 0
    for n, length in enumerate(lengths.flat):
        offsets[n + 1] = offsets[n] + length
    address += features.nbytes + 8 * (lengths.size + 1)
    copy_bytes(address, np.int64(ids.ctypes.data), ids.nbytes)
    copy_bytes(address + ids.nbytes, np.int64(weights.ctypes.data), weights.nbytes)


@compiled
def _find(
    table: Any,
    segments: np.ndarray,
    ids: np.ndarray,
    homes: np.ndarray,
    indices: np.ndarray,
    candidates: np.ndarray,
) -> None:
    """Write each id's segment to `homes`, and its index there. `candidates` is scratch."""
    for n in range(len(ids)):
        homes[n] = _NOWHERE
    for update in range(table.updates, table.files):
        for n in range(len(ids)):
            candidates[n] = update
        _search(segments, ids, homes, indices, candidates, segments[update].rows)
    if table.files < table.end:
        longest = 1
        for n in range(len(ids)):
            file = table.files
            span = table.end - table.files
            while span > 1:
                half = span >> 1
                file += half * (segments[file + half].first <= ids[n])
                span -= half
            candidates[n] = file
            longest = max(longest, segments[file].rows)
        if segments[table.files].ids:
            _search(segments, ids, homes, indices, candidates, longest)
        else:
            for n in range(len(ids)):
                if homes[n] == _NOWHERE:
                    homes[n] = candidates[n]
                    indices[n] = ids[n] - segments[candidates[n]].first
    for n in range(len(ids) if table.unknown else 0):
        if homes[n] != _NOWHERE and segments[homes[n]].last_seen:
            seen = load(segments[homes[n]].last_seen + 4 * indices[n], np.int32)
            if seen < table.horizon_step + (ids[n] <= table.horizon_key):
                homes[n] = _NOWHERE


@compiled
def _search(
    segments: np.ndarray,
    ids: np.ndarray,
    homes: np.ndarray,
    indices: np.ndarray,
    candidates: np.ndarray,
    longest: int,
) -> None:
    """Look for each id that has no home yet in its candidate, which has at most `longest` rows.

    All binary searches take each step together, so that their waits for memory overlap.
    """
    for n in range(len(ids)):
        if homes[n] == _NOWHERE:
            indices[n] = 0
    while longest > 1:
        half = longest >> 1
        for n in range(len(ids)):
            if homes[n] == _NOWHERE:
                segment = segments[candidates[n]]
                probe = min(indices[n] + half, segment.rows - 1)
                is_before = load(segment.ids + 8 * probe, np.int64) <= ids[n]
                indices[n] += (probe - indices[n]) * is_before
        longest -= half
    for n in range(len(ids)):
        there = segments[candidates[n]].ids + 8 * indices[n]
        if homes[n] == _NOWHERE and load(there, np.int64) == ids[n]:
            homes[n] = candidates[n]


@compiled
def _pool(
    feature: Any,
    table: Any,
    segments: np.ndarray,
    lengths: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    found: np.ndarray,
    address: int,
    width: int,
) -> None:
    """Add each id's row to its sample's, or to its own place in a sequence."""
    dim = table.dim
    n = 0
    for sample in range(len(lengths)):
        target = address + 4 * sample * width
        for _ in range(lengths[sample]):
            if n + _AHEAD < len(ids) and found[0, n + _AHEAD] != _NOWHERE:
                later = segments[found[0, n + _AHEAD]]
                row_bytes = dim * (4 >> later.encoding)
                start = later.weights + found[1, n + _AHEAD] * row_bytes
                prefetch_range(start, start + row_bytes)
            weight = weights[n] if feature.is_weighted else np.float32(1)
            sums = pointer(target, np.float32)
            if found[0, n] != _NOWHERE:
                _add_stored(segments[found[0, n]], found[1, n], dim, weight, sums)
            elif table.unknown:
                _add(pointer(table.unknown, np.float32), dim, weight, sums)
            else:
                _add_initial(table, ids[n], weight, sums)
            target += 4 * dim * (feature.pooling == Pooling.SEQUENCE)
            n += 1
        if feature.pooling == Pooling.MEAN and lengths[sample] > 1:
            sums = pointer(target, np.float32)
            divisor = np.float32(lengths[sample])
            for column in range(dim):
                sums[column] /= divisor


@compiled
def _add(row: Any, dim: int, weight: Any, sums: Any) -> None:
    for column in range(dim):
        sums[column] += weight * row[column]


@compiled
def _add_stored(segment: Any, index: int, dim: int, weight: Any, sums: Any) -> None:
    address = segment.weights + index * dim * (4 >> segment.encoding)
    if segment.encoding == Encoding.FP32:
        _add(pointer(address, np.float32), dim, weight, sums)
    elif segment.encoding == Encoding.FP16:
        halves = pointer(address, np.uint16)
        for column in range(dim):
            sums[column] += weight * _from_fp16(halves[column])
    else:
        scale = load(segment.scale + 4 * index, np.float32)
        offset = load(segment.offset + 4 * index, np.float32)
        steps = pointer(address, np.int8)
        for column in range(dim):
            sums[column] += weight * (offset + scale * np.float32(steps[column]))


@compiled
def _add_initial(table: Any, row: int, weight: Any, sums: Any) -> None:
    """Add the values that `trainer.ops.initializer` gives a row."""
    seed = mix(table.key + row * SIGNED_GOLDEN)
    unit = np.int32(table.unit).view(np.float32)
    rounds = table.rounds_to_fp16
    for column in range(table.dim):
        value = np.float32(mix(seed + (column + 1) * SIGNED_GOLDEN) >> 40) * unit
        sums[column] += weight * (_as_fp16(value) if rounds else value)


# Numba has no float16 on a CPU. These two handle its finite values.
@compiled
def _from_fp16(bits: Any) -> Any:
    magnitude = np.int32(bits & 0x7FFF)
    normal = np.int32((magnitude << 13) + (112 << 23)).view(np.float32)
    value = normal if magnitude >= 0x400 else np.float32(magnitude) * _FP16_STEP
    return -value if bits & 0x8000 else value


@compiled
def _as_fp16(value: Any) -> Any:
    """Round a float32 to the nearest float16, and a tie to the even one."""
    if abs(value) < _LEAST_NORMAL_FP16:
        return np.float32(np.rint(value / _FP16_STEP) * _FP16_STEP)
    bits = np.float32(value).view(np.int32)
    return np.int32((bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF).view(np.float32)
