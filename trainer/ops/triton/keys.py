"""Triton kernels for `ops/keys/gpu.py`. `ops/keys/interface.py` describes the tables.

Any int64 is a key, so none can mark an empty bucket, and a key and its word cannot be written at
once. A thread therefore claims a bucket by writing its own index in the batch, as `~index` in
`last_seen`. Those who pass by compare their key with the batch's at that index.

All occurrences of a key without a row then lower `last_seen` to their own `~index`. That elects the
last of them, whatever order the threads ran in, and it alone completes the entry.
"""

import triton
import triton.language as tl

from trainer.ops.keys import interface
from trainer.ops.triton.swap import GOLDEN, first_bucket, store_initial

ADDRESS = tl.constexpr(interface.ADDRESS)
BUCKETS = tl.constexpr(interface.BUCKETS)
SALT = tl.constexpr(interface.SALT)
USED = tl.constexpr(interface.USED)
ADMITTED = tl.constexpr(interface.ROWS)
MIN_COUNT = tl.constexpr(interface.MIN_COUNT)
FIRST_ID = tl.constexpr(interface.FIRST_ID)
UNKNOWN_ID = tl.constexpr(interface.UNKNOWN_ID)
TABLE_KEY = tl.constexpr(interface.TABLE_KEY)
SCALE = tl.constexpr(interface.SCALE)
FIELDS = tl.constexpr(interface.FIELDS)
NO_SHARD = tl.constexpr(interface.NO_SHARD)
FREE_ADDRESS = tl.constexpr(interface.FREE_ADDRESS)
FREE_COUNT = tl.constexpr(interface.FREE_COUNT)
END = tl.constexpr(interface.END)
GIVEN = tl.constexpr(interface.GIVEN)
VALUE = tl.constexpr(interface.VALUE)
LAST_SEEN = tl.constexpr(interface.LAST_SEEN)


@triton.jit
def _indices(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _longs(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def _ints(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int32))


@triton.jit
def _take(words: tl.tensor, new: tl.tensor, wanted: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """Write `new` to each `wanted` word that is 0. Return what the words held.

    Triton's compare-and-swap takes no mask. So the other threads swap 0 for 0 at a `spare` word.
    """
    return tl.atomic_cas(
        tl.where(wanted, words, spare), tl.zeros_like(new), tl.where(wanted, new, 0), sem="relaxed"
    )


@triton.jit
def _probe(
    table: tl.tensor,
    buckets: tl.tensor,
    salt: tl.tensor,
    keys: tl.tensor,
    index: tl.tensor,
    wanted: tl.tensor,
    claims: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the bucket of each `wanted` key, the word found there, and whether it was claimed."""
    own = keys + tl.where(wanted, index, 0)
    key = tl.load(own)
    bucket = first_bucket(key + salt, buckets)
    word = tl.zeros_like(key)
    has_claimed = word != 0
    probing = wanted
    while _any(probing):
        entry = table + 2 * bucket
        held = tl.load(entry, probing, 0)
        found = tl.load(entry + 1, probing, 0)
        claiming = probing & claims & (found == 0)
        if _any(claiming):
            found = tl.where(claiming, _take(entry + 1, ~index << 32, claiming, own), found)
            has_claimed |= claiming & (found == 0)
        is_claim = probing & (found < 0)
        held = tl.where(is_claim, tl.load(keys + ~(found >> 32), is_claim, 0), held)
        word = tl.where(probing, found, word)
        probing &= (found != 0) & (held != key)
        bucket = tl.where(probing, (bucket + 1) & (buckets - 1), bucket)
    return bucket, word, has_claimed


@triton.jit
def _tally(counters: tl.tensor, shard: tl.tensor, counted: tl.tensor) -> None:
    """Add the `counted` keys to their shards' counters. As a rule, a program's all have one."""
    usual = tl.max(tl.where(counted, shard, NO_SHARD))
    if usual != NO_SHARD:
        total = tl.sum((counted & (shard == usual)).to(tl.int64))
        tl.atomic_add(counters + usual * FIELDS, total, sem="relaxed")
        tl.atomic_add(counters + shard * FIELDS, 1, counted & (shard != usual), sem="relaxed")


@triton.jit(do_not_specialize=["size", "buckets", "salt"])
def locate(
    size: tl.tensor,
    entries: tl.tensor,
    buckets: tl.tensor,
    salt: tl.tensor,
    keys: tl.tensor,
    found: tl.tensor,
    values: tl.tensor,
    CLAIMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = _indices(BLOCK)
    real = index < size
    bucket, word, _ = _probe(entries, buckets, salt, keys, index, real, real & CLAIMS)
    tl.store(found + index, bucket, real)
    tl.store(values + index, word.to(tl.int32), real)


@triton.jit(do_not_specialize=["size", "buckets", "salt"])
def move(
    size: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    buckets: tl.tensor,
    salt: tl.tensor,
    horizon: tl.tensor,
    freed: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`size` is a multiple of `BLOCK`. Every entry is another key's, so none is compared."""
    own = old + 2 * _indices(BLOCK)
    key = tl.load(own)
    word = tl.load(own + 1)
    value = word.to(tl.int32)
    last_seen = word >> 32
    step = tl.load(horizon)
    is_later = (last_seen > step) | ((last_seen == step) & (key > tl.load(horizon + 1)))
    moving = is_later & ((value > 0) | ((value < 0) & (last_seen > tl.load(horizon + 2))))
    tl.atomic_add(counts, tl.sum(moving.to(tl.int64)), sem="relaxed")
    frees = ((value > 0) & ~is_later).to(tl.int64)
    if tl.sum(frees) > 0:
        first = tl.atomic_add(counts + 1, tl.sum(frees), sem="relaxed")
        tl.store(freed + first + tl.cumsum(frees) - 1, value, frees != 0)
    bucket = first_bucket(key + salt, buckets)
    while _any(moving):
        has_moved = moving & (_take(new + 2 * bucket + 1, word, moving, own) == 0)
        tl.store(new + 2 * bucket, key, has_moved)
        moving &= ~has_moved
        bucket = (bucket + 1) & (buckets - 1)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["keys"])
def count(
    size: tl.tensor,
    shards: tl.tensor,
    keys: tl.tensor,
    numbers: tl.tensor,
    repeats: tl.tensor,
    step: tl.tensor,
    ids: tl.tensor,
    waiting: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = _indices(BLOCK)
    shard = tl.load(numbers + index, index < size, NO_SHARD)
    real = shard != NO_SHARD
    fields = shards + tl.maximum(shard, 0) * FIELDS
    counts = real & (tl.load(fields + MIN_COUNT) != 0) & (step is not None)
    table = tl.load(fields + ADDRESS)
    bucket, word, has_claimed = _probe(
        _longs(table), tl.load(fields + BUCKETS), tl.load(fields + SALT), keys, index, real, counts
    )
    entry = table + 16 * bucket
    value = word.to(tl.int32)
    known = tl.where(value > 0, tl.load(fields + FIRST_ID) + value, tl.load(fields + UNKNOWN_ID))
    tl.store(ids + index, tl.where(real, known, tl.load(keys + index, index < size)), index < size)
    if step is not None:
        now = tl.load(step)
        # Most keys are hot, and writes to one entry contend while reads do not.
        tl.store(_ints(entry) + LAST_SEEN, now, counts & (value > 0) & (word >> 32 != now))
        waits = counts & (value <= 0)
        tl.store(waiting + index, tl.where(waits, entry, 0), index < size)
        more = tl.full((BLOCK,), 1, tl.int32)
        if repeats is not None:
            more = tl.load(repeats + index, waits, 0)
        tl.atomic_add(_ints(entry) + VALUE, -more, waits, sem="relaxed")
        tl.atomic_min(_ints(entry) + LAST_SEEN, ~index.to(tl.int32), waits, sem="relaxed")
        _tally(shards + USED, shard, has_claimed)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["keys"])
def elect(
    size: tl.tensor,
    shards: tl.tensor,
    keys: tl.tensor,
    numbers: tl.tensor,
    step: tl.tensor,
    waiting: tl.tensor,
    is_new: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Complete the entries that `count` has left claimed."""
    index = _indices(BLOCK)
    entry = tl.load(waiting + index, index < size, 0)
    word = tl.load(_longs(entry) + 1, entry != 0, 0)
    is_elected = word >> 32 == ~index
    tl.store(_longs(entry), tl.load(keys + index, is_elected), is_elected)
    tl.store(_ints(entry) + LAST_SEEN, tl.load(step), is_elected)
    shard = tl.load(numbers + index, is_elected, 0)
    earns = is_elected & (-word.to(tl.int32) >= tl.load(shards + shard * FIELDS + MIN_COUNT))
    tl.store(is_new + index, 1, earns)
    _tally(shards + ADMITTED, shard, earns)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["keys", "bounds"])
def give_rows(
    size: tl.tensor,
    keys: tl.tensor,
    numbers: tl.tensor,
    waiting: tl.tensor,
    is_new: tl.tensor,
    places: tl.tensor,
    supply: tl.tensor,
    new_rows: tl.tensor,
    new_keys: tl.tensor,
    new_shards: tl.tensor,
    bounds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`places` is the running sum of `is_new`, and `bounds` begins with this store's."""
    index = _indices(BLOCK)
    first = tl.load(bounds)
    if tl.program_id(0) == 0:
        tl.store(bounds + 1, first + tl.load(places + size - 1))
    own = tl.load(is_new + index, index < size, 0) != 0
    place = tl.load(places + index, own, 1) - 1
    ticket = tl.load(supply + GIVEN) + place
    beyond = ticket - tl.load(supply + FREE_COUNT)
    reused = tl.load(_longs(tl.load(supply + FREE_ADDRESS) + 8 * ticket), own & (beyond < 0), 0)
    row = tl.where(beyond < 0, reused, tl.load(supply + END) + beyond)
    tl.store(_ints(tl.load(waiting + index, own, 0)) + VALUE, row, own)
    tl.store(new_rows + first + place, row, own)
    tl.store(new_keys + first + place, tl.load(keys + index, own), own)
    tl.store(new_shards + first + place, tl.load(numbers + index, own), own)


@triton.jit(do_not_specialize=["size"])
def answer_waiting(
    size: tl.tensor,
    shards: tl.tensor,
    numbers: tl.tensor,
    ids: tl.tensor,
    waiting: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = _indices(BLOCK)
    entry = tl.load(waiting + index, index < size, 0)
    value = tl.load(_ints(entry) + VALUE, entry != 0, 0)
    shard = tl.load(numbers + index, value > 0, 0)
    tl.store(ids + index, tl.load(shards + shard * FIELDS + FIRST_ID) + value, value > 0)


@triton.jit(do_not_specialize_on_alignment=["bounds"])
def reset(
    weights: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    shards: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    numbers: tl.tensor,
    bounds: tl.tensor,
    TRUE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STATE: tl.constexpr,
    STATE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`bounds` begins with this store's. `triton/swap.py` explains the rows' arguments."""
    start = tl.load(bounds) + tl.program_id(0) * ROWS
    end = tl.load(bounds + 1)
    while start < end:
        index = start + tl.arange(0, ROWS)
        real = index < end
        fields = shards + tl.load(numbers + index, real, 0) * FIELDS
        key = tl.load(keys + index, real, 0).to(tl.uint64)
        seed = key * GOLDEN + tl.load(fields + TABLE_KEY).to(tl.uint64)
        unit = (tl.load(fields + SCALE).to(tl.float64, bitcast=True) / 2**23).to(tl.float32)
        store_initial(
            weights, first, second, tl.load(slots + index, real, 0), seed, tl.zeros_like(index),
            unit, TRUE_WIDTH, WIDTH, COLUMNS, STATE, STATE_COLUMNS,
        )  # fmt: skip
        start += tl.num_programs(0) * ROWS
