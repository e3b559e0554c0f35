"""`lookup_kernels.look_up` in Triton, for the tables on a GPU. It reads the same records.

A side's inputs lie in one int64 buffer, `staged`, each from an index on: its `FEATURE` records, the
offsets of its bags (by feature and then by sample), their ids, and any weights as float32.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from trainer.ops.triton.swap import GOLDEN, mix
from trainer.runtime.triton_launcher import Launcher
from trainer.serving.lookup_kernels import FEATURE, SEGMENT, TABLE, Encoding, Pooling

MAX_COLUMNS = 128  # that one program sums
IDS_AT_ONCE = 16
COPIED_FLOATS = 1024  # by one program at a time


def _indices(record: np.dtype[Any]) -> list[tl.constexpr]:
    """Return each field's index in a record, and then the record's length."""
    return list(map(tl.constexpr, range(record.itemsize // 8 + 1)))


F_TABLE, F_POOLING, F_WEIGHTED, F_TARGET, F_COLUMN, F_SIZE = _indices(FEATURE)
S_FIRST, S_ROWS, S_ENCODING, S_IDS, S_WEIGHTS, S_SCALE, S_OFFSET, S_SEEN, S_SIZE = _indices(SEGMENT)
T_DIM, T_UPDATES, T_FILES, T_END, T_UNKNOWN, T_STEP, T_STEP_KEY, *_INITIAL = _indices(TABLE)
T_KEY, T_UNIT, T_FP16, T_SIZE = _INITIAL
FP32, FP16, INT8 = (tl.constexpr(int(x)) for x in Encoding)
MEAN = tl.constexpr(int(Pooling.MEAN))
SEQUENCE = tl.constexpr(int(Pooling.SEQUENCE))


class StagedBags(NamedTuple):
    """Where one side's inputs start in the staged buffer."""

    features: int
    offsets: int
    ids: int
    weights: int


def look_up(
    staged: Tensor,
    at: StagedBags,
    shape: tuple[int, int],
    described: tuple[Tensor, Tensor],
    targets: Tensor,
    rows: int,
    widest: int,
) -> None:
    """Write the embeddings of bags of the `shape` [features, samples] to the `targets`.

    `described` are the tables and their segments, and `widest` the largest dim among them. One
    sample stands for all `rows`.
    """
    features, samples = shape
    columns = min(triton.next_power_of_2(widest), MAX_COLUMNS)
    blocks = -(-widest // columns)
    arguments = staged, *described, targets, *at, samples
    _LOOK_UP(
        features * samples * blocks, *arguments, IDS=IDS_AT_ONCE, COLUMNS=columns, BLOCKS=blocks
    )
    if samples < rows:
        copied = staged, described[0], targets, at.features, features
        _REPEAT(features * (rows - 1), *copied, FLOATS=COPIED_FLOATS)


@triton.jit
def _floats(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=["features_at", "offsets_at", "ids_at", "weights_at", "samples"])
def _look_up(
    staged: tl.tensor,
    tables: tl.tensor,
    segments: tl.tensor,
    targets: tl.tensor,
    features_at: tl.tensor,
    offsets_at: tl.tensor,
    ids_at: tl.tensor,
    weights_at: tl.tensor,
    samples: tl.tensor,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A program handles one of the `BLOCKS` of one bag's columns."""
    bag = tl.program_id(0) // BLOCKS
    first_column = tl.program_id(0) % BLOCKS * COLUMNS
    feature = staged + features_at + bag // samples * F_SIZE
    table = tables + tl.load(feature + F_TABLE) * T_SIZE
    dim = tl.load(table + T_DIM)
    if first_column < dim:
        pooling = tl.load(feature + F_POOLING)
        is_weighted = tl.load(feature + F_WEIGHTED) != 0
        target = targets + 2 * tl.load(feature + F_TARGET)
        width = tl.load(target + 1)
        output = _floats(tl.load(target)) + bag % samples * width + tl.load(feature + F_COLUMN)
        offsets = staged + offsets_at
        start = tl.load(offsets + bag)
        length = tl.load(offsets + bag + 1) - start
        first_weight = start  # only the weighted features have any
        earlier = 0
        while is_weighted & (earlier < bag // samples):
            count = tl.load(offsets + (earlier + 1) * samples) - tl.load(
                offsets + earlier * samples
            )
            first_weight -= count * (
                1 - tl.load(staged + features_at + earlier * F_SIZE + F_WEIGHTED)
            )
            earlier += 1
        weights = (staged + weights_at).to(tl.pointer_type(tl.float32)) + first_weight

        column = first_column + tl.arange(0, COLUMNS)
        places = tl.where(pooling == SEQUENCE, width // dim, length)
        total = tl.zeros((COLUMNS,), tl.float32)
        done = 0
        while done < places:
            place = done + tl.arange(0, IDS)
            is_id = place < length
            ids = tl.load(staged + ids_at + start + place, is_id, 0)
            home, index = _find(table, segments, ids, is_id)
            rows = _rows(table, segments, ids, is_id, home, index, column)
            rows *= tl.load(weights + place, is_id & is_weighted, 1.0)[:, None]
            if pooling == SEQUENCE:
                is_cell = (place < places)[:, None] & (column < dim)[None, :]
                tl.store(output + place[:, None] * dim + column[None, :], rows, is_cell)
            else:
                total += tl.sum(rows, 0)
            done += IDS
        if pooling != SEQUENCE:
            divisor = tl.where(pooling == MEAN, tl.maximum(length, 1), 1).to(tl.float32)
            tl.store(output + column, total / divisor, column < dim)


@triton.jit
def _find(
    table: tl.tensor, segments: tl.tensor, ids: tl.tensor, is_id: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each id's segment, or -1 if it has none or is evicted, and its index there."""
    home = tl.zeros_like(ids) - 1
    index = tl.zeros_like(ids)
    update = tl.load(table + T_UPDATES)
    files = tl.load(table + T_FILES)
    while update < files:
        candidate = tl.zeros_like(ids) + update
        home, index = _search(segments, ids, is_id & (home < 0), candidate, home, index)
        update += 1
    span = tl.load(table + T_END) - files
    if span > 0:
        file = tl.zeros_like(ids) + files
        while span > 1:
            half = span // 2
            is_before = tl.load(segments + (file + half) * S_SIZE + S_FIRST) <= ids
            file = tl.where(is_before, file + half, file)
            span -= half
        is_open = is_id & (home < 0)
        if tl.load(segments + files * S_SIZE + S_IDS) != 0:
            home, index = _search(segments, ids, is_open, file, home, index)
        else:
            home = tl.where(is_open, file, home)
            index = tl.where(is_open, ids - tl.load(segments + file * S_SIZE + S_FIRST), index)
    if tl.load(table + T_UNKNOWN) != 0:
        steps = tl.load(segments + home * S_SIZE + S_SEEN, home >= 0, 0)
        seen = tl.load(steps.to(tl.pointer_type(tl.int32)) + index, steps != 0, 0)
        limit = tl.load(table + T_STEP) + (ids <= tl.load(table + T_STEP_KEY)).to(tl.int64)
        home = tl.where((steps != 0) & (seen < limit), -1, home)
    return home, index


@triton.jit
def _search(
    segments: tl.tensor,
    ids: tl.tensor,
    is_open: tl.tensor,
    candidate: tl.tensor,
    home: tl.tensor,
    index: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `home` and `index` with the ids that are open and in their `candidate` segment."""
    known = tl.load(segments + candidate * S_SIZE + S_IDS).to(tl.pointer_type(tl.int64))
    count = tl.load(segments + candidate * S_SIZE + S_ROWS, is_open, 0)
    low = tl.zeros_like(ids)
    span = tl.max(count)
    while span > 1:
        half = span // 2
        probe = tl.minimum(low + half, count - 1)
        low = tl.where(is_open & (tl.load(known + probe, is_open, 0) <= ids), probe, low)
        span -= half
    is_found = is_open & (tl.load(known + low, is_open, 0) == ids)
    return tl.where(is_found, candidate, home), tl.where(is_found, low, index)


@triton.jit
def _rows(
    table: tl.tensor,
    segments: tl.tensor,
    ids: tl.tensor,
    is_id: tl.tensor,
    home: tl.tensor,
    index: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """Return the values [ids, columns] in float32, with zeros where there is no id."""
    dim = tl.load(table + T_DIM)
    in_row = (column < dim)[None, :]
    segment = segments + home * S_SIZE
    encoding = tl.load(segment + S_ENCODING, home >= 0, -1)
    weights = tl.load(segment + S_WEIGHTS, home >= 0, 0)
    cell = (index * dim)[:, None] + column[None, :]
    rows = tl.load(_floats(weights)[:, None] + cell, (encoding == FP32)[:, None] & in_row, 0.0)
    if tl.max(encoding) > FP32:
        halves = weights.to(tl.pointer_type(tl.float16))[:, None] + cell
        rows += tl.load(halves, (encoding == FP16)[:, None] & in_row, 0.0).to(tl.float32)
        is_int8 = encoding == INT8
        scale = tl.load(_floats(tl.load(segment + S_SCALE, is_int8, 0)) + index, is_int8, 0.0)
        offset = tl.load(_floats(tl.load(segment + S_OFFSET, is_int8, 0)) + index, is_int8, 0.0)
        codes = weights.to(tl.pointer_type(tl.int8))[:, None] + cell
        steps = tl.load(codes, is_int8[:, None] & in_row, 0).to(tl.float32)
        rows += offset[:, None] + scale[:, None] * steps
    is_missing = is_id & (home < 0)
    if tl.max(is_missing.to(tl.int32)) > 0:
        unknown = tl.load(table + T_UNKNOWN)
        if unknown != 0:
            row = tl.load(_floats(unknown) + column, column < dim, 0.0)
            rows = tl.where(is_missing[:, None], row[None, :], rows)
        else:
            seed = mix(tl.load(table + T_KEY).to(tl.uint64) + ids.to(tl.uint64) * GOLDEN)
            bits = mix(seed[:, None] + (column[None, :] + 1).to(tl.uint64) * GOLDEN).to(tl.int64)
            unit = tl.load(table + T_UNIT).to(tl.int32).to(tl.float32, bitcast=True)
            initial = (bits >> 40).to(tl.float32) * unit
            if tl.load(table + T_FP16) != 0:
                initial = initial.to(tl.float16).to(tl.float32)
            rows = tl.where(is_missing[:, None], initial, rows)
    return rows


@triton.jit(do_not_specialize=["features_at", "features"])
def _repeat(
    staged: tl.tensor,
    tables: tl.tensor,
    targets: tl.tensor,
    features_at: tl.tensor,
    features: tl.tensor,
    FLOATS: tl.constexpr,
) -> None:
    """A program copies one feature's embeddings from the first row to one of the others."""
    feature = staged + features_at + tl.program_id(0) % features * F_SIZE
    row = tl.program_id(0) // features + 1
    dim = tl.load(tables + tl.load(feature + F_TABLE) * T_SIZE + T_DIM)
    target = targets + 2 * tl.load(feature + F_TARGET)
    width = tl.load(target + 1)
    first = _floats(tl.load(target)) + tl.load(feature + F_COLUMN)
    size = tl.where((tl.load(feature + F_POOLING) == SEQUENCE) & (dim > 0), width, dim)
    done = 0
    while done < size:
        column = done + tl.arange(0, FLOATS)
        tl.store(
            first + row * width + column, tl.load(first + column, column < size), column < size
        )
        done += FLOATS


_LOOK_UP = Launcher(_look_up, warps=2)
_REPEAT = Launcher(_repeat)
