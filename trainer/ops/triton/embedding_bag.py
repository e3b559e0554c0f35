"""A sum-pooled embedding bag in Triton, and the sort of its ids that `row_update.py` needs.

The tables have one width and are stacked in `rows` [rows, WIDTH]. A `key` is a row's index there,
and `first_keys` [features] is where each feature's table starts, or None if the ids are keys. A
`bag_row` is sample * features + feature. `offsets` lists the bags the other way round, by feature
and then by sample. `BLOCK` is WIDTH rounded up to a power of two.

The sums, and their gradient, are a matrix with `STRIDE` values from one sample to the next. Each
feature begins at one of `first_columns` [features], which are multiples of 4. Without those, the
features lie side by side.

Ids past the last offset are padding, which no kernel reads.
"""

# Triton unrolls static loops, in which a tuple may grow. mypy takes that for a change of type.
# mypy: disable-error-code="assignment"

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.ops import pooling
from trainer.ops.jagged import Bags, index_type
from trainer.ops.triton.jagged import last_start
from trainer.runtime.triton_launcher import Launcher

NO_KEY = tl.constexpr(pooling.NO_KEY)

SUMMED_FLOATS = 512  # by each warp of a lookup
ROWS_AHEAD = 2  # the loads that it keeps in flight for each bag
LABELLED_IDS = 512  # by each program of a sort

launcher = cache(Launcher)  # one for each kernel and number of warps


def sum_features(
    rows: Tensor,
    bags: Bags,
    features: int,
    weights: Tensor | None,
    dtype: torch.dtype,
    first_keys: Tensor | None = None,
    sums: Tensor | None = None,
    first_columns: Tensor | None = None,
) -> Tensor:
    """Return the bags' sums [samples, features * width], or fill some columns of `sums` with them.

    `weights` is [ids].
    """
    count = bags.offsets.numel() - 1
    samples = count // features
    width = rows.shape[1]
    block = triton.next_power_of_2(width)
    at_once = max(SUMMED_FLOATS // max(block, 16), 1)
    if sums is None:
        sums = rows.new_empty((samples, features * width), dtype=dtype)
    launcher(_sum_bags, max(block // SUMMED_FLOATS, 1))(
        -(-count // at_once), sums, first_columns, rows, first_keys, bags.ids, bags.offsets,
        weights, samples, features,
        STRIDE=sums.stride(0), WIDTH=width, BLOCK=block, BAGS=at_once, AHEAD=ROWS_AHEAD,
    )  # fmt: skip
    return sums


def sort_bags(
    bags: Bags, features: int, rows: int, first_keys: Tensor | None = None
) -> pooling.SortedIds:
    """Sort the ids by key, unless the bags come with an order. All keys are below `rows`."""
    keys = bags.ids.new_empty(bags.ids.shape, dtype=index_type(rows - 1))
    unsorted = bag_rows(bags, features, keys, first_keys)
    if (order := bags.order) is None:
        # Falling order puts the padding last, where its length does not shift the update's chunks.
        keys, order = keys.sort(stable=True, descending=True)
    else:
        keys = keys.gather(0, order)
    return pooling.SortedIds(keys, unsorted.gather(0, order))


def bag_rows(
    bags: Bags, features: int, keys: Tensor | None = None, first_keys: Tensor | None = None
) -> Tensor:
    """Return each id's bag row, as int32 [ids]. Given `keys` [ids], fill those too."""
    count = bags.ids.numel()
    samples = (bags.offsets.numel() - 1) // features
    found = bags.ids.new_empty(count, dtype=torch.int32)
    arguments = keys, found, first_keys, bags.ids, bags.offsets, count, samples, features
    launcher(_label_ids)(-(-count // LABELLED_IDS), *arguments, IDS=LABELLED_IDS)
    return found


@triton.jit(do_not_specialize=["samples", "features"], do_not_specialize_on_alignment=["ids"])
def _sum_bags(
    sums: tl.tensor,
    first_columns: tl.tensor,
    rows: tl.tensor,
    first_keys: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    samples: tl.tensor,
    features: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BAGS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """A program sums `BAGS` bags at once, with `AHEAD` loads in flight for each."""
    bag = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    real = bag < samples * features
    column = tl.arange(0, BLOCK)[None, :]
    feature = (bag.to(tl.int32) // samples).to(tl.int64)
    first = tl.zeros((BAGS,), tl.int64)
    if first_keys is not None:
        first = tl.load(first_keys + feature, real, 0)
    start = tl.load(offsets + bag, real, 0)
    length = (tl.load(offsets + bag + 1, real, 0) - start).to(tl.int32)
    total = tl.zeros((BAGS, BLOCK), tl.float32)
    done = 0
    longest = tl.max(length)
    while done < longest:
        keys = ()
        for n in tl.static_range(AHEAD):
            keys += (first + tl.load(ids + start + done + n, done + n < length, 0),)
        found = ()
        for n in tl.static_range(AHEAD):
            there = (done + n < length)[:, None] & (column < WIDTH)
            found += (tl.load(rows + keys[n][:, None] * WIDTH + column, there, 0.0),)
        for n in tl.static_range(AHEAD):
            row = tl.cast(found[n], tl.float32)
            if weights is not None:
                row *= tl.load(weights + start + done + n, done + n < length, 0.0)[:, None]
            total += row
        done += AHEAD
    at = (bag - feature * samples) * STRIDE + first_column(first_columns, feature, real, WIDTH)
    tl.store(sums + at[:, None] + column, total, real[:, None] & (column < WIDTH))


@triton.jit
def first_column(
    first_columns: tl.tensor, feature: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    if first_columns is None:
        return feature * WIDTH
    else:  # or Triton would compile this for None too
        return tl.multiple_of(tl.load(first_columns + feature, real, 0), 4)


@triton.jit(
    do_not_specialize=["count", "samples", "features"], do_not_specialize_on_alignment=["ids"]
)
def _label_ids(
    keys: tl.tensor,
    bag_rows: tl.tensor,
    first_keys: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    samples: tl.tensor,
    features: tl.tensor,
    IDS: tl.constexpr,
) -> None:
    """Fill `keys` and `bag_rows` [count]. A binary search in `offsets` finds each id's bag."""
    index = tl.program_id(0).to(tl.int64) * IDS + tl.arange(0, IDS)
    real = index < tl.load(offsets + samples * features)
    bag = last_start(offsets, samples * features, index)
    feature = bag // samples
    tl.store(bag_rows + index, tl.where(real, bag % samples * features + feature, 0), index < count)
    if keys is not None:
        key = tl.load(ids + index, real, 0)
        if first_keys is not None:
            key += tl.load(first_keys + feature)
        tl.store(keys + index, tl.where(real, key, NO_KEY), index < count)
