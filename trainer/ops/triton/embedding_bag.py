"""Triton kernels for `TritonBackend`: a sum-pooled embedding bag, and its fused optimizer.

The tables have one width and are stacked in `weights` [rows, WIDTH]. A `key` is a row's index
there, and `first_keys` [features] is where each feature's table starts. A `bag_row` is a bag's row
in the output [samples * features, WIDTH], and so in its gradient. `offsets` lists the bags the
other way round, by feature and then by sample. `BLOCK` is WIDTH rounded up to a power of two.

An update is `label_ids`, a sort by key, `update_within_chunks` and `update_across_chunks`. No
kernel waits for another program or uses an atomic, so the same batch always gives the same bits.
"""

# Triton unrolls static loops, in which a tuple may grow. mypy takes that for a change of type.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

ADAGRAD = tl.constexpr("adagrad")
ROWWISE_ADAGRAD = tl.constexpr("rowwise_adagrad")
NO_KEY = tl.constexpr(-1)


@triton.jit(do_not_specialize=["samples", "features"], do_not_specialize_on_alignment=["ids"])
def sum_bags(
    sums: tl.tensor,
    weights: tl.tensor,
    first_keys: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    samples: tl.tensor,
    features: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BAGS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Fill `sums` [samples, features, WIDTH].

    A program sums `BAGS` bags at once, with `AHEAD` loads in flight for each.
    """
    bag = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    real = bag < samples * features
    column = tl.arange(0, BLOCK)[None, :]
    feature = (bag.to(tl.int32) // samples).to(tl.int64)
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
        rows = ()
        for n in tl.static_range(AHEAD):
            there = (done + n < length)[:, None] & (column < WIDTH)
            rows += (tl.load(weights + keys[n][:, None] * WIDTH + column, there, 0.0),)
        for n in tl.static_range(AHEAD):
            total += rows[n]
        done += AHEAD
    bag_row = (bag - feature * samples) * features + feature
    tl.store(sums + bag_row[:, None] * WIDTH + column, total, real[:, None] & (column < WIDTH))


@triton.jit(
    do_not_specialize=["count", "samples", "features"], do_not_specialize_on_alignment=["ids"]
)
def label_ids(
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
    bag = tl.zeros((IDS,), tl.int32)
    among = samples * features
    while among > 1:
        half = among // 2
        bag = tl.where(tl.load(offsets + bag + half) <= index, bag + half, bag)
        among -= half
    feature = bag // samples
    real = index < count
    tl.store(keys + index, tl.load(first_keys + feature) + tl.load(ids + index, real, 0), real)
    tl.store(bag_rows + index, bag % samples * features + feature, real)


@triton.jit(do_not_specialize=["count"])
def update_within_chunks(
    weights: tl.tensor,
    state: tl.tensor,
    edges: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    rate: tl.tensor,
    eps: tl.tensor,
    gradient: tl.tensor,
    bag_rows: tl.tensor,
    OPTIMIZER: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Sum the gradient of each run of equal sorted `keys`, and update rows that lie in one chunk.

    A warp takes `CHUNK` keys, so a hot row gives it no more work than cold ones do. A run that
    crosses a chunk's boundary leaves its partial sum in `edges` [chunks, 2, BLOCK]: at index 0 if
    it began in an earlier chunk, and at index 1 if it begins in this one.
    """
    chunk = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    at = chunk * CHUNK
    within = column < WIDTH
    end = tl.minimum(at + CHUNK, count)
    edges = edges + chunk * 2 * BLOCK + column
    inherited = tl.load(keys + at - 1, at > 0, NO_KEY)
    total = tl.zeros((BLOCK,), tl.float32)
    while at < end:
        key = ()
        parts = ()
        rows = ()
        states = ()
        for n in tl.static_range(AHEAD + 1):
            key += (tl.load(keys + at + n, at + n < count, NO_KEY),)
        for n in tl.static_range(AHEAD):
            bag_row = tl.load(bag_rows + at + n, at + n < count, 0).to(tl.int64)
            parts += (tl.load(gradient + bag_row * WIDTH + column, within, 0.0),)
        for n in tl.static_range(AHEAD):
            steps = (key[n] != key[n + 1]) & (key[n] != inherited)
            row, old = _load(weights, state, key[n], steps, OPTIMIZER, WIDTH, BLOCK)
            rows, states = rows + (row,), states + (old,)  # noqa: RUF005
        for n in tl.static_range(AHEAD):
            total += parts[n].to(tl.float32)
            if key[n] != key[n + 1]:
                if key[n] == inherited:
                    tl.store(edges, total)
                else:
                    _step(
                        weights, state, key[n], rows[n], states[n], total, rate, eps,
                        OPTIMIZER, COLUMNS, WIDTH, BLOCK,
                    )  # fmt: skip
                total = tl.zeros((BLOCK,), tl.float32)
        at += AHEAD
    last = tl.load(keys + end - 1)
    if last == tl.load(keys + end, end < count, NO_KEY):
        tl.store(edges + tl.where(last == inherited, 0, BLOCK), total)


@triton.jit(do_not_specialize=["count"])
def update_across_chunks(
    weights: tl.tensor,
    state: tl.tensor,
    edges: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    rate: tl.tensor,
    eps: tl.tensor,
    OPTIMIZER: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Update the row whose run begins in this chunk and continues past it, if there is one.

    Its gradient is the sum of its partial sums in `edges`, which are loaded `AHEAD` at a time.
    """
    chunk = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    start = chunk * CHUNK
    key = tl.load(keys + start + CHUNK - 1, start + CHUNK < count, NO_KEY)
    goes_on = key == tl.load(keys + start + CHUNK, start + CHUNK < count, NO_KEY - 1)
    if goes_on & (key != tl.load(keys + start - 1, start > 0, NO_KEY)):
        row, old = _load(weights, state, key, goes_on, OPTIMIZER, WIDTH, BLOCK)
        total = tl.load(edges + (chunk * 2 + 1) * BLOCK + column)
        # Find the run's last chunk first, so that the loads of partial sums are independent.
        at = chunk + 1
        end = chunk + 1
        while tl.load(keys + end * CHUNK, end * CHUNK < count, NO_KEY) == key:
            starts = (end + tl.arange(0, 8 * AHEAD)) * CHUNK
            end += tl.sum((tl.load(keys + starts, starts < count, NO_KEY) == key).to(tl.int64))
        while at < end:
            for n in tl.static_range(AHEAD):
                total += tl.load(edges + (at + n) * 2 * BLOCK + column, at + n < end, 0.0)
            at += AHEAD
        _step(weights, state, key, row, old, total, rate, eps, OPTIMIZER, COLUMNS, WIDTH, BLOCK)


@triton.jit
def _load(
    weights: tl.tensor,
    state: tl.tensor,
    key: tl.tensor,
    wanted: tl.tensor,
    OPTIMIZER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a row's weights and its optimizer state, or zeros unless it is `wanted`."""
    column = tl.arange(0, BLOCK)
    at = key.to(tl.int64) * WIDTH + column
    there = wanted & (column < WIDTH)
    if OPTIMIZER == ADAGRAD:
        old = tl.load(state + at, there, 0.0)
    else:
        old = tl.load(state + key, wanted & (OPTIMIZER == ROWWISE_ADAGRAD), 0.0)
    return tl.load(weights + at, there, 0.0), old


@triton.jit
def _step(
    weights: tl.tensor,
    state: tl.tensor,
    key: tl.tensor,
    row: tl.tensor,
    old: tl.tensor,
    gradient: tl.tensor,
    rate: tl.tensor,
    eps: tl.tensor,
    OPTIMIZER: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply the optimizer to one `row`, whose state is `old`, and store both.

    `COLUMNS` is the width without its padding, whose gradient is 0.
    """
    column = tl.arange(0, BLOCK)
    at = key.to(tl.int64) * WIDTH + column
    within = column < WIDTH
    if OPTIMIZER == ADAGRAD:
        squares = old + gradient * gradient
        tl.store(state + at, squares, within)
        gradient /= tl.sqrt(squares) + eps
    elif OPTIMIZER == ROWWISE_ADAGRAD:
        squares = old + tl.sum(gradient * gradient) / COLUMNS
        tl.store(state + key, squares)
        gradient *= 1 / (tl.sqrt(squares) + eps)
    tl.store(weights + at, row - rate * gradient, within)
