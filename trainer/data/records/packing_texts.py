"""The kernels of `packing` that append the texts of a keyed table's ids to their records."""

from typing import Any

import numpy as np

from trainer.data.records.arrow_arrays import (
    Kind,
    bit_at,
    bound_at,
    buffer_of,
    dictionary_of,
    length_of,
    offset_of,
    read_integers,
    validity_of,
)
from trainer.data.records.layout import LENGTH_BYTES
from trainer.data.records.packing_steps import list_start, values_of
from trainer.data.records.text_parsing import (
    INTEGER,
    MISSING,
    parse_id,
    text_entry_bytes,
)
from trainer.runtime.pointers import (
    compiled,
    copy_bytes,
    store,
)


@compiled
def _text_at(array: int, step: Any, n: int, index: np.ndarray) -> tuple[Any, Any]:
    """Return the address and size of a value's text, or 0 for a null. `index` is scratch."""
    if validity_of(array) and not bit_at(validity_of(array), offset_of(array) + n):
        return 0, 0
    if step.index_kind >= 0:
        read_integers(array, step.index_kind, n, 1, index)
        array = dictionary_of(array)
        n = index[0]
        if not 0 <= n < length_of(array):  # the step that reads the keys declines this
            return 0, 0
    is_large = step.kind == Kind.LARGE_STRING
    begin = bound_at(buffer_of(array, 1), is_large, offset_of(array) + n)
    end = bound_at(buffer_of(array, 1), is_large, offset_of(array) + n + 1)
    return buffer_of(array, 2) + begin, end - begin


@compiled
def measure_texts(array: int, step: Any, index: np.ndarray, sizes: np.ndarray) -> None:
    for row in range(len(sizes)):
        for n in range(list_start(array, step, row), list_start(array, step, row + 1)):
            sizes[row] += text_entry_bytes(_text_at(values_of(array, step), step, n, index)[1])


@compiled
def write_texts(
    array: int,
    step: Any,
    first: int,
    rows: int,
    spellings: np.ndarray,
    index: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Append to each record those of its last `max_length` ids that are text, the last first."""
    validity = validity_of(array)
    for row in range(rows):
        if validity and not bit_at(validity, offset_of(array) + first + row):
            continue
        lowest = list_start(array, step, first + row)
        n = list_start(array, step, first + row + 1)
        kept = 0
        while n > lowest and kept < step.max_length:
            n -= 1
            text, size = _text_at(values_of(array, step), step, n, index)
            key, state = parse_id(text, size, text + size, spellings)
            if state == MISSING or (step.is_padded and key == step.padding):
                continue
            kept += 1
            if state != INTEGER:
                end = ends[row] + text_entry_bytes(size)
                store(end - 4, np.int32(0))  # so that equal samples have equal bytes
                store(ends[row], np.int32(size))
                copy_bytes(ends[row] + LENGTH_BYTES, text, size)
                ends[row] = end
