"""Triton kernels for `ops/swap_gpu.py`. `ops/swap.py` gives the contract of each.

Pointers may be to device memory or to pinned host memory (UVA). Index 0 means none, and is masked.
`first` and `second` are the cache's optimizer states [slots, STATE], or None. `COLUMNS` and
`STATE_COLUMNS` are `WIDTH` and `STATE` rounded up to powers of two.
"""

import triton
import triton.language as tl

from trainer.core import hashing

GOLDEN = tl.constexpr(hashing.GOLDEN)
SHIFT_1, MULTIPLIER_1 = map(tl.constexpr, hashing.MIX_ROUNDS[0])
SHIFT_2, MULTIPLIER_2 = map(tl.constexpr, hashing.MIX_ROUNDS[1])
SHIFT_3 = tl.constexpr(hashing.MIX_LAST_SHIFT)


@triton.jit
def mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> SHIFT_1)) * MULTIPLIER_1
    words = (words ^ (words >> SHIFT_2)) * MULTIPLIER_2
    return words ^ (words >> SHIFT_3)


@triton.jit
def first_bucket(keys: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Scale a key's hash to [0, size) by a high multiply, which is far cheaper than a modulo."""
    hashed = mix(keys.to(tl.uint64))
    return tl.umulhi(hashed, tl.zeros_like(hashed) + size.to(tl.uint64)).to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def scatter(
    target: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    STEP: tl.constexpr,  # from one of the values to the next
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + at, at < count, 0)
    tl.store(target + index, tl.load(values + at * STEP, index != 0), index != 0)


@triton.jit(do_not_specialize=["size", "count"])
def find(
    buckets: tl.tensor,
    size: tl.tensor,
    keys: tl.tensor,
    wanted: tl.tensor,
    found: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(wanted + index, index < count, 0)
    at = first_bucket(key, size)
    probing = key != 0
    position = tl.zeros_like(key)
    while tl.max(probing.to(tl.int32)) > 0:
        position = tl.where(probing, tl.load(buckets + at, probing, 0).to(tl.int64), position)
        probing = probing & (position != 0)
        probing = probing & (tl.load(keys + position, probing, 0) != key)
        at = tl.where(at + 1 == size, 0, at + 1)
    tl.store(found + index, position, index < count)


@triton.jit(do_not_specialize=["size", "count"])
def insert(
    buckets: tl.tensor,
    size: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + index, index < count, 0)
    position = tl.load(positions + index, index < count, 0).to(buckets.dtype.element_ty)
    at = first_bucket(key, size)
    waiting = key != 0
    while tl.max(waiting.to(tl.int32)) > 0:
        # The larger position keeps the bucket, and the smaller probes on. Triton's
        # compare-and-swap takes no mask, and its exchange zeroes an operand that a loop carries.
        found = tl.atomic_max(buckets + at, position, waiting, sem="relaxed")
        waiting = waiting & (found != 0) & (found != position)
        position = tl.minimum(position, found)
        at = tl.where(at + 1 == size, 0, at + 1)


@triton.jit
def _load(
    base: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(
        base + rows[:, None] * STRIDE + columns, (rows[:, None] != 0) & (columns < WIDTH)
    )


@triton.jit
def _store(
    base: tl.tensor, rows: tl.tensor, values: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    where = (rows[:, None] != 0) & (columns < WIDTH)
    tl.store(base + rows[:, None] * STRIDE + columns, values, where)


@triton.jit
def swap(
    records: tl.tensor,
    weights: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    slots: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    order: tl.tensor,
    count_on_device: tl.tensor,
    RECORD: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STATE: tl.constexpr,
    STATE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Make the first `count_on_device` moves in `order`, between the cache and `records`.

    The programs advance through the list together, so that they share address translations.
    """
    count = tl.load(count_on_device)
    start = tl.program_id(0).to(tl.int64) * ROWS
    while start < count:
        index = start + tl.arange(0, ROWS)
        real = index < count
        move = tl.load(order + index, real, 0)
        source = tl.load(sources + move, real, 0)
        target = tl.load(targets + move, real, 0)
        slot = tl.load(slots + move, real, 0)
        filled = tl.where(source != 0, slot, 0)
        emptied = tl.where(target != 0, slot, 0)

        # Load everything before storing anything. That makes one round trip over the bus, and
        # lets a record be both source and target.
        weights_in = _load(records, source, RECORD, WIDTH, COLUMNS)
        weights_out = _load(weights, emptied, WIDTH, WIDTH, COLUMNS)
        if first is not None:
            first_in = _load(records + WIDTH, source, RECORD, STATE, STATE_COLUMNS)
            first_out = _load(first, emptied, STATE, STATE, STATE_COLUMNS)
        if second is not None:
            second_in = _load(records + WIDTH + STATE, source, RECORD, STATE, STATE_COLUMNS)
            second_out = _load(second, emptied, STATE, STATE, STATE_COLUMNS)
        tl.debug_barrier()
        _store(weights, filled, weights_in, WIDTH, WIDTH)
        if first is not None:
            _store(first, filled, first_in, STATE, STATE)
        if second is not None:
            _store(second, filled, second_in, STATE, STATE)
        tl.debug_barrier()
        _store(records, target, weights_out, RECORD, WIDTH)
        if first is not None:
            _store(records + WIDTH, target, first_out, RECORD, STATE)
        if second is not None:
            _store(records + WIDTH + STATE, target, second_out, RECORD, STATE)
        start += tl.num_programs(0) * ROWS


@triton.jit(do_not_specialize=["count"])
def make_rows(
    weights: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    slots: tl.tensor,
    new: tl.tensor,
    count: tl.tensor,
    shards: tl.tensor,
    first_keys: tl.tensor,
    first_rows: tl.tensor,
    first_columns: tl.tensor,
    table_keys: tl.tensor,
    scales: tl.tensor,
    TRUE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STATE: tl.constexpr,
    STATE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Initialise the slot of each non-zero `new` key."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    key = tl.load(new + index, index < count, 0)
    if tl.max(key) > 0:
        slot = tl.load(slots + index, key != 0, 0)
        shard = tl.load(shards + index, key != 0, 0)
        row = key - tl.load(first_keys + shard) + tl.load(first_rows + shard)
        seed = row.to(tl.uint64) * GOLDEN + tl.load(table_keys + shard).to(tl.uint64)
        store_initial(
            weights, first, second, slot, seed, tl.load(first_columns + shard),
            tl.load(scales + shard), TRUE_WIDTH, WIDTH, COLUMNS, STATE, STATE_COLUMNS,
        )  # fmt: skip


@triton.jit
def store_initial(
    weights: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    slot: tl.tensor,
    seed: tl.tensor,
    first_column: tl.tensor,
    unit: tl.tensor,
    TRUE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STATE: tl.constexpr,
    STATE_COLUMNS: tl.constexpr,
) -> None:
    """Give each slot `initializer.initial_values`, bit for bit, and zero state."""
    columns = tl.arange(0, COLUMNS)[None, :]
    column_numbers = first_column[:, None] + columns + 1
    bits = mix(mix(seed)[:, None] + column_numbers.to(tl.uint64) * GOLDEN).to(tl.int64)
    values = (bits >> 40).to(tl.float32) * unit[:, None]
    _store(weights, slot, tl.where(columns < TRUE_WIDTH, values, 0.0), WIDTH, WIDTH)
    if first is not None:
        _store(first, slot, tl.zeros((slot.shape[0], STATE_COLUMNS), tl.float32), STATE, STATE)
    if second is not None:
        _store(second, slot, tl.zeros((slot.shape[0], STATE_COLUMNS), tl.float32), STATE, STATE)
