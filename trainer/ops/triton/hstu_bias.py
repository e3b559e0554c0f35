"""Triton kernels for HSTU's biases: each pair of tokens' bias, and the biases' gradients.

The heads share the biases, so both are computed once for all heads, outside the attention kernels.
A program takes SIDE queries of one entry of the work list, and every SPLITS-th square of SIDE
keys. Far from the diagonal, a square lies in one or two buckets, which is quick.
"""

import triton
import triton.language as tl

from trainer.ops.attention.buckets import DISTANCES, GAPS
from trainer.ops.triton.hstu import pair_row, read_entry

SIDE = tl.constexpr(32)
SPLITS = tl.constexpr(4)
FEW_EDGES = tl.constexpr(4)  # comparing with so many is quicker than computing each pair's bucket
BUCKETS = tl.constexpr(triton.next_power_of_2(max(DISTANCES.size, GAPS.size)))
_DISTANCE_SIZE, _DISTANCE_BITS = map(tl.constexpr, DISTANCES)
_GAP_SIZE, _GAP_BITS = map(tl.constexpr, GAPS)


def programs_of(block: int) -> int:
    """Return how many programs share an entry of the work list."""
    return int(block // SIDE.value * SPLITS.value)


@triton.jit
def _clamped(number: tl.tensor) -> tl.tensor:
    """Return an int32 of the same bucket."""
    return tl.minimum(tl.maximum(number, 0), 2**31 - 1).to(tl.int32)


@triton.jit
def _bucket(number: tl.tensor, SIZE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """`LogBuckets.of`: a float's exponent and first bits are the bucket."""
    number = _clamped(number)
    unrounded = tl.where(number < 2**24, number, number & -256).to(tl.float32)
    bucket = (unrounded.to(tl.int32, bitcast=True) >> (23 - BITS)) - (126 + BITS) * 2**BITS
    return tl.where(number < 2**BITS, number, tl.minimum(bucket, SIZE - 1))


@triton.jit
def _edge(bucket: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`LogBuckets.edges`: the least number in a bucket."""
    bucket = tl.cast(bucket, tl.int32)
    beyond = (2**BITS + (bucket & (2**BITS - 1))) << tl.maximum((bucket >> BITS) - 1, 0)
    return tl.where(bucket < 2**BITS, bucket, beyond)


@triton.jit
def _bounds(
    keys: tl.tensor, queries: tl.tensor, SIZE: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the least and the greatest bucket of a square, given its tokens' places or times."""
    least = _bucket(tl.min(queries) - tl.max(keys), SIZE, BITS)
    return least, _bucket(tl.max(queries) - tl.min(keys), SIZE, BITS)


@triton.jit
def _looked_up(
    bias: tl.tensor, keys: tl.tensor, queries: tl.tensor, SIZE: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Return a square's bias [keys, queries]."""
    least, greatest = _bounds(keys, queries, SIZE, BITS)
    differences = queries[None, :] - keys[:, None]
    if greatest > least + FEW_EDGES:
        found = tl.load(bias + _bucket(differences, SIZE, BITS))
    else:
        found = tl.zeros((SIDE, SIDE), tl.float32) + tl.load(bias + least)
        for bucket in range(least + 1, greatest + 1):
            found = tl.where(differences >= _edge(bucket, BITS), tl.load(bias + bucket), found)
    return found


@triton.jit
def _summed_by_bucket(
    square: tl.tensor,
    total: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Return the sum [BUCKETS] of a square [keys, queries] in each bucket, given its `total`.

    That is the difference of two sums from an edge on, which is exactly 0 for an empty bucket.
    """
    least, greatest = _bounds(keys, queries, SIZE, BITS)
    sums = tl.zeros((BUCKETS,), tl.float32)
    if greatest > least:
        differences = _clamped(queries[None, :] - keys[:, None])
        for bucket in range(least, greatest):
            beyond = tl.sum(tl.where(differences >= _edge(bucket + 1, BITS), square, 0))
            sums = tl.where(tl.arange(0, BUCKETS) == bucket, total - beyond, sums)
            total = beyond
    return tl.where(tl.arange(0, BUCKETS) == greatest, total, sums)


@triton.jit
def _share(
    work: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's entry, with its own first query, and where its keys start and end."""
    strip = tl.program_id(0) // SPLITS
    start, length, query, first_tile = read_entry(work, strip // (BLOCK // SIDE), BLOCK, True)
    query += strip % (BLOCK // SIDE) * SIDE
    end = tl.where((first_tile < 0) | (query >= length), 0, query + 1)
    return start, length, query, first_tile, tl.program_id(0) % SPLITS * SIDE, end


@triton.jit
def _times(times: tl.tensor, start: tl.tensor, length: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.load(times + start + tl.minimum(places, length - 1))


@triton.jit
def _square(
    first_tile: tl.tensor, key: tl.tensor, query: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return where a square [keys, queries] lies in a matrix of pairs."""
    corner = pair_row(first_tile, key, query, BLOCK).to(tl.int64) * BLOCK + query % BLOCK
    return tl.multiple_of(corner, SIDE) + (tl.arange(0, SIDE)[:, None] * BLOCK + tl.arange(0, SIDE))


@triton.jit
def fill(
    half_bias: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    times: tl.tensor,
    work: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write half of each pair's bias to a matrix of pairs. Either bias may be None."""
    start, length, query, first_tile, first_key, end = _share(work, BLOCK)
    queries = query + tl.arange(0, SIDE)
    for key in range(first_key, end, SPLITS * SIDE):
        keys = key + tl.arange(0, SIDE)
        bias = tl.zeros((SIDE, SIDE), tl.float32)
        if position_bias is not None:
            bias += _looked_up(position_bias, keys, queries, _DISTANCE_SIZE, _DISTANCE_BITS)
        if time_bias is not None:
            earlier = _times(times, start, length, keys)
            later = _times(times, start, length, queries)
            bias += _looked_up(time_bias, earlier, later, _GAP_SIZE, _GAP_BITS)
        tl.store(half_bias + _square(first_tile, key, query, BLOCK), bias / 2)


@triton.jit(do_not_specialize=["tiles"])
def gradients(
    sums: tl.tensor,
    score_grad: tl.tensor,
    times: tl.tensor,
    work: tl.tensor,
    tiles: tl.int32,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum `score_grad` over its HEADS into `sums` [programs, 2, BUCKETS], by distance and by gap.

    `times` may be None. Without atomic additions, the result is the same in every run.
    """
    start, length, query, first_tile, first_key, end = _share(work, BLOCK)
    queries = query + tl.arange(0, SIDE)
    by_distance = tl.zeros((BUCKETS,), tl.float32)
    by_gap = tl.zeros((BUCKETS,), tl.float32)
    for key in range(first_key, end, SPLITS * SIDE):
        keys = key + tl.arange(0, SIDE)
        square = tl.zeros((SIDE, SIDE), tl.float32)
        for head in tl.static_range(HEADS):
            square += tl.load(score_grad + _square(head * tiles + first_tile, key, query, BLOCK))
        total = tl.sum(square)
        by_distance += _summed_by_bucket(
            square, total, keys, queries, _DISTANCE_SIZE, _DISTANCE_BITS
        )
        if times is not None:
            earlier = _times(times, start, length, keys)
            later = _times(times, start, length, queries)
            by_gap += _summed_by_bucket(square, total, earlier, later, _GAP_SIZE, _GAP_BITS)
    sums += tl.program_id(0).to(tl.int64) * 2 * BUCKETS + tl.arange(0, BUCKETS)
    tl.store(sums, by_distance)
    tl.store(sums + BUCKETS, by_gap)
