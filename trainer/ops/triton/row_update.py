"""Sums each row's gradients in Triton, and applies an optimizer to the row or just stores the sum.

The sorted `keys` are cut into chunks, so that a hot row gives a program no more work than cold ones
do. A run of equal keys that crosses a chunk's boundary leaves its partial sum in `edges` [chunks,
2, BLOCK]: at index 0 if it began in an earlier chunk, and at index 1 if it begins in this one.

    _update_within_chunks   updates the rows whose run lies in one chunk, and fills `edges`
    _sum_spans              adds up each `SPAN` of chunks that lies wholly inside one run
    _update_across_chunks   adds up the rest of each longer run, and updates its row

No kernel waits for another program or uses an atomic, so the same batch always gives the same bits.
`embedding_bag.py` explains keys and bag rows. In the kernels, a `table` is the weights [rows,
WIDTH] and two optimizer states, of which an optimizer reads only those that it has.
"""

# Triton unrolls static loops, in which a tuple may grow. mypy takes that for a change of type.
# mypy: disable-error-code="assignment"

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.ops.pooling import SortedIds
from trainer.ops.triton.embedding_bag import NO_KEY, first_column, launcher

STORE_SUM = tl.constexpr("store_sum")
ADAGRAD = tl.constexpr("adagrad")
ROWWISE_ADAGRAD = tl.constexpr("rowwise_adagrad")
ADAM = tl.constexpr("adam")

# Keys per program. Narrow rows wait for latency and not for bandwidth, so they get more programs.
CHUNK = 128
NARROW_CHUNK = 32
NARROW_WIDTH = 32
SPAN = 64  # chunks
WARP_COLUMNS = 256  # a warp must fit several rows in its registers
# The loads that a warp keeps in flight.
GRADIENTS_AHEAD = 4
EDGES_AHEAD = 32


class Step(NamedTuple):
    """An optimizer's step. Whatever changes from step to step is on the device."""

    optimizer: str
    columns: int  # the width without its padding, whose gradient is 0
    # fp32 [6]: the learning rate, eps, and Adam's two betas and two bias corrections.
    settings: Tensor
    seed: Tensor | None  # int64 []: with one, fp16 weights are rounded stochastically


def update_rows(
    parts: Sequence[Tensor],
    ids: SortedIds,
    gradient: Tensor,
    step: Step | None,
    first_columns: Tensor | None = None,
) -> None:
    """Apply `step` once to each key's row, with the sum of its gradients. Without, store that sum.

    `parts` are the weights [rows, width] and each optimizer state. The `gradient` [samples,
    columns] may be a slice of a wider matrix.
    """
    count = ids.keys.numel()
    width = parts[0].shape[1]
    block = triton.next_power_of_2(width)
    warps = max(block // WARP_COLUMNS, 1)
    chunk = CHUNK if width > NARROW_WIDTH else NARROW_CHUNK
    chunks = -(-count // chunk)
    edges = gradient.new_empty((chunks, 2, block), dtype=torch.float32)
    optimizer, columns, settings, seed = step or (STORE_SUM.value, width, None, None)
    table = [*parts, parts[0], parts[0]][:3]
    runs = edges, ids.keys, count
    sizes = {"BLOCK": block, "CHUNK": chunk}
    row = {"OPTIMIZER": optimizer, "COLUMNS": columns, "WIDTH": width}
    if gradient.stride(1) != 1:
        gradient = gradient.contiguous()
    features = gradient.shape[1] // width if first_columns is None else len(first_columns)

    launcher(_update_within_chunks, warps)(
        chunks, *table, settings, seed, *runs, gradient, first_columns, ids.bags,
        **row, **sizes, FEATURES=features, STRIDE=gradient.stride(0), AHEAD=GRADIENTS_AHEAD,
    )  # fmt: skip
    if chunks >= 2 * SPAN:
        launcher(_sum_spans, warps)(chunks // SPAN - 1, *runs, **sizes, SPAN=SPAN)
    launcher(_update_across_chunks, warps)(
        chunks, *table, settings, seed, *runs, **row, **sizes, SPAN=SPAN, AHEAD=EDGES_AHEAD
    )


@triton.jit(do_not_specialize=["count"])
def _update_within_chunks(
    weights: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    settings: tl.tensor,
    seed: tl.tensor,
    edges: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    gradient: tl.tensor,
    first_columns: tl.tensor,
    bag_rows: tl.tensor,
    OPTIMIZER: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    FEATURES: tl.constexpr,
    STRIDE: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    at = chunk * CHUNK
    within = column < WIDTH
    end = tl.minimum(at + CHUNK, count)
    table = weights, first, second
    scalars = _load_settings(settings)
    edges = edges + chunk * 2 * BLOCK + column
    inherited = tl.load(keys + at - 1, at > 0, NO_KEY)
    whole = at + tl.arange(0, CHUNK)
    if tl.max(tl.load(keys + whole, whole < count, NO_KEY)) == NO_KEY:
        at = end
    total = tl.zeros((BLOCK,), tl.float32)
    while at < end:
        key = ()
        parts = ()
        rows = ()
        for n in tl.static_range(AHEAD + 1):
            key += (tl.load(keys + at + n, at + n < count, NO_KEY),)
        for n in tl.static_range(AHEAD):
            bag_row = tl.load(bag_rows + at + n, at + n < count, 0)
            real = key[n] != NO_KEY
            sample = gradient + (bag_row // FEATURES).to(tl.int64) * STRIDE
            own = sample + first_column(first_columns, bag_row % FEATURES, real, WIDTH)
            parts += (tl.load(own + column, within & real, 0.0),)
        for n in tl.static_range(AHEAD):
            steps = (key[n] != key[n + 1]) & (key[n] != inherited) & (key[n] != NO_KEY)
            rows += (_load_row(table, key[n], steps, OPTIMIZER, WIDTH, BLOCK),)
        for n in tl.static_range(AHEAD):
            total += parts[n].to(tl.float32)
            if key[n] != key[n + 1]:
                if key[n] == inherited:
                    tl.store(edges, total)
                elif key[n] != NO_KEY:
                    _step(table, key[n], rows[n], total, scalars, seed, OPTIMIZER, COLUMNS, WIDTH)
                total = tl.zeros((BLOCK,), tl.float32)
        at += AHEAD
    last = tl.load(keys + end - 1)
    if (last != NO_KEY) & (last == tl.load(keys + end, end < count, NO_KEY)):
        tl.store(edges + tl.where(last == inherited, 0, BLOCK), total)


@triton.jit(do_not_specialize=["count"])
def _sum_spans(
    edges: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """If all of a span's chunks inherit one run, put the sum of their edges in place of the first.

    The first span has no program, as it inherits nothing.
    """
    start = (tl.program_id(0).to(tl.int64) + 1) * SPAN
    key = tl.load(keys + start * CHUNK - 1)
    if (key != NO_KEY) & (key == _first_key(keys, count, start + SPAN - 1, CHUNK)):
        first = edges + start * 2 * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for n in tl.static_range(SPAN):
            total += tl.load(first + n * 2 * BLOCK)
        tl.store(first, total)


@triton.jit(do_not_specialize=["count"])
def _update_across_chunks(
    weights: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    settings: tl.tensor,
    seed: tl.tensor,
    edges: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    OPTIMIZER: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    SPAN: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Update the row whose run begins in this chunk and continues past it, if there is one."""
    chunk = tl.program_id(0).to(tl.int64)
    start = chunk * CHUNK
    key = tl.load(keys + start + CHUNK - 1, start + CHUNK < count, NO_KEY)
    goes_on = (key != NO_KEY) & (key == _first_key(keys, count, chunk + 1, CHUNK))
    if goes_on & (key != tl.load(keys + start - 1, start > 0, NO_KEY)):
        table = weights, first, second
        scalars = _load_settings(settings)
        row = _load_row(table, key, goes_on, OPTIMIZER, WIDTH, BLOCK)
        columns = edges + tl.arange(0, BLOCK)
        total = tl.load(columns + (chunk * 2 + 1) * BLOCK)
        # Find the run's last chunk first, so that the loads of partial sums are independent.
        at = chunk + 1
        last = _follow_run(keys, count, key, at, CHUNK, SPAN)
        end = _follow_run(keys, count, key, last, CHUNK, 1) + 1
        while at < end:
            # Single chunks up to the start of a span, then whole spans, then single chunks again.
            by_span = (at % SPAN == 0) & (at + SPAN <= end)
            stride = tl.where(by_span, SPAN, 1)
            stop = tl.where(by_span, end - end % SPAN, tl.minimum(at - at % SPAN + SPAN, end))
            left = (stop - at).to(tl.int32)
            ahead = columns + at * 2 * BLOCK
            for n in tl.static_range(AHEAD):
                total += tl.load(ahead + n * stride * 2 * BLOCK, n * stride < left, 0.0)
            at = tl.minimum(at + AHEAD * stride, stop)
        _step(table, key, row, total, scalars, seed, OPTIMIZER, COLUMNS, WIDTH)


@triton.jit
def _first_key(
    keys: tl.tensor, count: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    return tl.load(keys + chunk * CHUNK, chunk * CHUNK < count, NO_KEY)


@triton.jit
def _follow_run(
    keys: tl.tensor,
    count: tl.tensor,
    key: tl.tensor,
    chunk: tl.tensor,
    CHUNK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Advance from `chunk` by `STRIDE` at a time, to the last one that begins with `key`."""
    while _first_key(keys, count, chunk + STRIDE, CHUNK) == key:
        later = chunk + tl.arange(1, 65) * STRIDE
        chunk += STRIDE * tl.sum((_first_key(keys, count, later, CHUNK) == key).to(tl.int32))
    return chunk


@triton.jit
def _load_settings(settings: tl.tensor) -> tuple[tl.tensor, ...]:
    scalars = ()
    for n in tl.static_range(6):
        scalars += (0.0 if settings is None else tl.load(settings + n),)
    return scalars


@triton.jit
def _load_row(
    table: tl.tuple,
    key: tl.tensor,
    wanted: tl.tensor,
    OPTIMIZER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a row's weights and two states. Those that are not `wanted` or not used are zeros."""
    column = tl.arange(0, BLOCK)
    at = key.to(tl.int64) * WIDTH + column
    there = wanted & (column < WIDTH)
    weights = tl.zeros((BLOCK,), tl.float32)
    first = weights
    second = weights
    if OPTIMIZER != STORE_SUM:
        weights = tl.load(table[0] + at, there, 0.0)
    if OPTIMIZER == ROWWISE_ADAGRAD:
        first = tl.load(table[1] + key, wanted, 0.0)
    if OPTIMIZER == ADAGRAD or OPTIMIZER == ADAM:  # noqa: SIM109 (Triton has no `in`)
        first = tl.load(table[1] + at, there, 0.0)
    if OPTIMIZER == ADAM:
        second = tl.load(table[2] + at, there, 0.0)
    return weights, first, second


@triton.jit
def _step(
    table: tl.tuple,
    key: tl.tensor,
    row: tl.tuple,
    gradient: tl.tensor,
    scalars: tl.tuple,
    seed: tl.tensor,
    OPTIMIZER: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Apply the optimizer to what `_load_row` returned, and store the result."""
    column = tl.arange(0, gradient.shape[0])
    at = key.to(tl.int64) * WIDTH + column
    within = column < WIDTH
    weights, first, second = row
    rate, eps, beta1, beta2, correction1, correction2 = scalars
    if OPTIMIZER == ADAGRAD:
        squares = first + gradient * gradient
        tl.store(table[1] + at, squares, within)
        gradient /= tl.sqrt(squares) + eps
    elif OPTIMIZER == ROWWISE_ADAGRAD:
        squares = first + tl.sum(gradient * gradient) / COLUMNS
        tl.store(table[1] + key, squares)
        gradient *= 1 / (tl.sqrt(squares) + eps)
    elif OPTIMIZER == ADAM:
        means = beta1 * first + (1 - beta1) * gradient
        squares = beta2 * second + (1 - beta2) * gradient * gradient
        tl.store(table[1] + at, means, within)
        tl.store(table[2] + at, squares, within)
        gradient = means / correction1 / (tl.sqrt(squares / correction2) + eps)
    result = gradient if OPTIMIZER == STORE_SUM else weights.to(tl.float32) - rate * gradient
    if seed is not None:
        result = _round_to_fp16(result, tl.rand(tl.load(seed), at))
    tl.store(table[0] + at, result, within)


@triton.jit
def _round_to_fp16(values: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """Round up or down to a neighbour in fp16, with the chances that keep the expected value."""
    # The fp32 exponent of fp16's spacing. That has 10 bits of fraction, and is subnormal below -14.
    exponent = tl.maximum((values.to(tl.int32, bitcast=True) >> 23) & 255, 127 - 14) - 10
    spacing = (exponent << 23).to(tl.float32, bitcast=True)
    in_spacings = values * ((2 * 127 - exponent) << 23).to(tl.float32, bitcast=True)
    below = tl.floor(in_spacings)
    return tl.where(uniform < in_spacings - below, below + 1, below) * spacing
