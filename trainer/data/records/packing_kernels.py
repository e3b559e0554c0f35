"""The compiled code of `packing`: from Arrow columns to records, with their ids hashed.

It reads a record batch through Arrow's C data interface, so its cost in Python does not depend on
the number of columns. An `array` here is the address of such an `ArrowArray`.

It takes only values that are plainly right, and gives the result that `trainer.data.transforms`
would. For any other value it declines the whole column, which the transforms then convert or
refuse.
"""

from typing import Any

import numpy as np

from trainer.data.records.arrow_arrays import (
    Kind,
    bit_at,
    bound_at,
    buffer_of,
    child_of,
    dictionary_of,
    float_at,
    length_of,
    offset_of,
    read_integers,
    validity_of,
)
from trainer.data.records.packing_steps import Nesting, Role, list_start, values_of
from trainer.data.records.packing_texts import measure_texts, write_texts
from trainer.data.records.text_parsing import (
    INTEGER,
    MISSING,
    TEXT,
    UNSEEN,
    parse_id,
    parse_number,
)
from trainer.runtime.pointers import (
    SIGNED_GOLDEN,
    compiled,
    copy_bytes,
    kernel,
    mix,
    prefetch_range,
    store,
)

TILE_ROWS = 128  # all columns are written to so many records at a time, which stay in the cache

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@kernel
def measure(batch: int, steps: np.ndarray, header_bytes: int, offsets: np.ndarray) -> Any:
    """Write 0 and then each record's size, as if all values were ids. Return their total."""
    fixed_bytes = header_bytes
    offsets[:] = 0
    sizes = offsets[1:]
    index = np.empty(1, np.int64)
    for step in steps:
        if step.role < Role.HASHED_IDS:
            continue
        if step.role == Role.TEXTS:
            measure_texts(child_of(batch, step.column), step, index, sizes)
            continue
        if step.nesting == Nesting.NONE:
            fixed_bytes += step.value_bytes
            continue
        array = child_of(batch, step.column)
        start = list_start(array, step, 0)
        for row in range(len(sizes)):
            stop = list_start(array, step, row + 1)
            sizes[row] += step.value_bytes * min(stop - start, step.max_length)
            start = stop
    total = 0
    for row in range(len(sizes)):
        sizes[row] += fixed_bytes
        total += sizes[row]
    return total


@kernel
def fill(
    batch: int,
    steps: np.ndarray,
    header_bytes: int,
    offsets: np.ndarray,
    data: int,
    spellings: np.ndarray,
) -> np.ndarray:
    """Write the records to `data`, and return the steps whose columns need more care.

    `offsets` [rows + 1] comes as `measure` leaves it, and becomes the records' byte offsets.
    `spellings` has the short texts with a meaning of their own, such as `null`, each as one word.
    """
    # Each entry of a dictionary is parsed once: `memo` has its key and its state.
    memo_starts = np.zeros(len(steps) + 1, np.int64)
    for n in range(len(steps)):
        values = values_of(child_of(batch, steps[n].column), steps[n])
        has_memo = steps[n].index_kind >= 0 and steps[n].role != Role.TEXTS
        entries = length_of(dictionary_of(values)) if has_memo else 0
        memo_starts[n + 1] = memo_starts[n] + entries
    memo = np.zeros((memo_starts[-1], 2), np.int64)
    declined = np.zeros(len(steps), np.bool_)
    keys = np.empty(TILE_ROWS, np.int64)
    narrow = np.empty(TILE_ROWS, np.int32)
    numbers = np.empty(TILE_ROWS, np.float64)
    is_id = np.empty(TILE_ROWS, np.bool_)
    records = np.empty(TILE_ROWS, np.int64)
    ends = np.empty(TILE_ROWS, np.int64)  # where each record's next list goes

    for first in range(0, len(offsets) - 1, TILE_ROWS):
        rows = min(TILE_ROWS, len(offsets) - 1 - first)
        address = data + offsets[first]
        for row in range(rows):
            records[row] = address
            address += offsets[first + row + 1]
            ends[row] = records[row] + header_bytes
        share = (address - records[0]) // len(steps)
        for n in range(len(steps)):
            if declined[n]:
                continue
            step = steps[n]
            # Each column fetches a share of the next tile, so that the waits overlap with work.
            prefetch_range(address + n * share, address + (n + 1) * share)
            array = child_of(batch, step.column)
            values = values_of(array, step)
            start = list_start(array, step, first)
            count = list_start(array, step, first + rows) - start
            if step.role == Role.COPY:
                _copy(values, step, start, records, rows)
            elif step.role == Role.TEXTS:
                write_texts(array, step, first, rows, spellings, keys, ends)
            elif step.role < Role.COPY:
                is_fine = _read_numbers(values, step.kind, start, count, numbers, keys)
                declined[n] = not (is_fine and _write_numbers(step, numbers, records, rows))
            else:
                if count > len(keys):
                    keys = np.empty(2 * count, np.int64)
                    narrow = np.empty(2 * count, np.int32)
                    is_id = np.empty(2 * count, np.bool_)
                own_memo = memo[memo_starts[n] : memo_starts[n + 1]]
                declined[n] = not (
                    _read_keys(values, step, start, count, spellings, own_memo, keys, is_id)
                    and _keys_to_rows(step, count, keys, is_id)
                    and _write_lists(array, step, first, rows, keys, is_id, narrow, records, ends)
                )
        for row in range(rows):  # close the gaps that missing ids have left
            target = data + offsets[first + row]
            if target != records[row]:
                copy_bytes(target, records[row], ends[row] - records[row])
            offsets[first + row + 1] = offsets[first + row] + ends[row] - records[row]
    return np.flatnonzero(declined)


@compiled
def _copy(values: int, step: Any, start: int, records: np.ndarray, rows: int) -> None:
    size = step.value_bytes * max(step.list_size, 1)
    source = buffer_of(values, 1) + step.value_bytes * (offset_of(values) + start)
    for row in range(rows):
        copy_bytes(records[row] + step.offset, source + row * size, size)


@compiled
def _read_numbers(
    array: int, kind: int, start: int, count: int, found: np.ndarray, scratch: np.ndarray
) -> bool:
    """Read values as float64, with NaN for a missing one. Return False to decline them."""
    first = offset_of(array) + start
    validity = validity_of(array)
    data = buffer_of(array, 1)
    if not validity and kind in (Kind.FLOAT64, Kind.FLOAT32):  # by vector instructions
        for n in range(count):
            found[n] = float_at(data, kind, first + n)
        return True
    if kind < Kind.FLOAT64:
        read_integers(array, kind, start, count, scratch)
    for n in range(count):
        if validity and not bit_at(validity, first + n):
            found[n] = np.nan
        elif kind == Kind.UINT64:
            found[n] = np.uint64(scratch[n])
        elif kind < Kind.FLOAT64:
            found[n] = scratch[n]
        elif kind < Kind.STRING:
            found[n] = float_at(data, kind, first + n)
        else:
            begin = bound_at(data, kind == Kind.LARGE_STRING, first + n)
            size = bound_at(data, kind == Kind.LARGE_STRING, first + n + 1) - begin
            found[n] = parse_number(buffer_of(array, 2) + begin, size)
            if found[n] == np.inf:
                return False
    return True


@compiled
def _write_numbers(step: Any, numbers: np.ndarray, records: np.ndarray, rows: int) -> bool:
    role = step.role
    offset = step.offset
    negative_label = -1 if role == Role.SIGNED_LABEL else 0
    is_fine = True
    for row in range(rows):
        value = numbers[row]
        target = records[row] + offset
        if role == Role.NUMBER:
            store(target, value)
        elif role == Role.SAMPLE_WEIGHT:
            is_fine &= (value >= 0) & (value <= _FLOAT32_MAX)
            store(target, np.float32(value))
        else:
            is_fine &= (value == 1) | (value == negative_label)
            store(target, np.float32(value == 1))
    return is_fine


@compiled
def _read_keys(
    array: int,
    step: Any,
    start: int,
    count: int,
    spellings: np.ndarray,
    memo: np.ndarray,
    keys: np.ndarray,
    is_id: np.ndarray,
) -> bool:
    """Read values as `parsing.ids.id_keys` does. Return False to decline them.

    Weights keep their 32 bits, as if they were ids.
    """
    first = offset_of(array) + start
    validity = validity_of(array)
    for n in range(count):
        is_id[n] = not validity or bit_at(validity, first + n) == 1
    kind = step.kind
    if kind < Kind.FLOAT64:
        read_integers(array, kind, start, count, keys)
        if kind == Kind.UINT64:
            for n in range(count):
                if is_id[n] and keys[n] < 0:
                    return False
    elif kind < Kind.STRING:
        exact_up_to = 2.0**53 if kind == Kind.FLOAT64 else 2.0**24
        for n in range(count):
            value = float_at(buffer_of(array, 1), kind, first + n)
            is_id[n] &= value == value
            if is_id[n] and not (abs(value) <= exact_up_to and value == np.floor(value)):
                return False
            keys[n] = np.int64(value) if is_id[n] else 0
    else:
        is_coded = step.index_kind >= 0
        texts = dictionary_of(array) if is_coded else array
        if is_coded:
            read_integers(array, step.index_kind, start, count, keys)
        is_large = kind == Kind.LARGE_STRING
        base = offset_of(texts)
        bounds = buffer_of(texts, 1)
        data = buffer_of(texts, 2)
        data_end = data + bound_at(bounds, is_large, base + length_of(texts))
        worst = INTEGER if step.role == Role.DIRECT_IDS else TEXT
        for n in range(count):
            if not is_id[n]:
                continue
            index = keys[n] if is_coded else start + n
            if is_coded and not 0 <= index < len(memo):  # Parquet's reader does not check
                return False
            if is_coded and memo[index, 1] != UNSEEN:
                key = memo[index, 0]
                state = memo[index, 1]
            else:
                begin = bound_at(bounds, is_large, base + index)
                size = bound_at(bounds, is_large, base + index + 1) - begin
                key, state = parse_id(data + begin, size, data_end, spellings)
                if is_coded:
                    memo[index, 0] = key
                    memo[index, 1] = state
            if state > worst:
                return False
            keys[n] = key
            is_id[n] = state != MISSING
        # A dictionary with nulls of its own is too rare to read here.
        return not (is_coded and validity_of(texts))
    return True


@compiled
def _keys_to_rows(step: Any, count: int, keys: np.ndarray, is_id: np.ndarray) -> Any:
    """Turn keys into their table's rows, in place. Return False if a direct id is out of range."""
    if step.is_padded:
        for n in range(count):
            is_id[n] &= keys[n] != step.padding
    rows = step.rows
    is_fine: Any = True
    if step.role == Role.DIRECT_IDS:
        for n in range(count):
            is_fine &= (np.uint64(keys[n]) < np.uint64(rows)) | (not is_id[n])
    elif step.role == Role.HASHED_IDS:
        reciprocal = np.uint64(2**64 - 1) // np.uint64(rows)
        for n in range(count):
            word = np.uint64(mix(keys[n] + SIGNED_GOLDEN)) >> np.uint64(1)
            keys[n] = _remainder(word, np.uint64(rows), reciprocal)
    return is_fine


@compiled
def _remainder(word: Any, divisor: Any, reciprocal: Any) -> Any:
    """Return word % divisor for a word of 63 bits, given (2^64 - 1) // divisor. All are uint64.

    Vector instructions cannot divide integers, but can multiply their halves. The quotient that
    this gives is at most 3 too low.
    """
    half = np.uint64(32)
    low_bits = np.uint64(2**32 - 1)
    quotient = (word >> half) * (reciprocal >> half)
    quotient += ((word >> half) * (reciprocal & low_bits)) >> half
    quotient += ((word & low_bits) * (reciprocal >> half)) >> half
    rest = word - quotient * divisor
    # A difference below zero wraps around, and so is never the lesser.
    rest = min(rest, rest - divisor - divisor)
    return min(rest, rest - divisor)


@compiled
def _write_lists(
    array: int,
    step: Any,
    first: int,
    rows: int,
    keys: np.ndarray,
    is_id: np.ndarray,
    narrow: np.ndarray,
    records: np.ndarray,
    ends: np.ndarray,
) -> bool:
    """Append each row's last `max_length` ids to its record. Return False if one has too many."""
    size = step.value_bytes
    offset = step.offset
    max_length = step.max_length
    if step.nesting == Nesting.NONE and size == 4:
        for row in range(rows):  # a record has space for the id even if it is missing
            store(ends[row], np.int32(keys[row]))
            store(records[row] + offset, np.int32(is_id[row]))
            ends[row] += 4 * is_id[row]
        return True
    if step.nesting == Nesting.NONE:
        for row in range(rows):
            store(ends[row], keys[row])
            store(records[row] + offset, np.int32(is_id[row]))
            ends[row] += 8 * is_id[row]
        return True
    validity = validity_of(array)
    base = list_start(array, step, first)
    count = list_start(array, step, first + rows) - base
    found = 0
    for n in range(count):
        found += is_id[n]
    has_gaps = found < count
    for n in range(count if size == 4 else 0):
        narrow[n] = keys[n]
    source = np.int64(narrow.ctypes.data if size == 4 else keys.ctypes.data)
    stop = 0
    for row in range(rows):
        start = stop
        stop = list_start(array, step, first + row + 1) - base
        if validity and not bit_at(validity, offset_of(array) + first + row):
            start = stop
        if stop - start > max_length:
            lowest = start
            start = stop
            kept = 0
            while start > lowest and kept < max_length:
                start -= 1
                kept += is_id[start]
        end = ends[row]
        if has_gaps:
            for n in range(start, stop):
                if is_id[n]:
                    if size == 4:
                        store(end, narrow[n])
                    else:
                        store(end, keys[n])
                    end += size
        else:
            copy_bytes(end, source + size * start, size * (stop - start))
            end += size * (stop - start)
        length = (end - ends[row]) >> (2 if size == 4 else 3)
        if length > step.most_ids:
            return False
        store(records[row] + offset, np.int32(length))
        ends[row] = end
    return True
