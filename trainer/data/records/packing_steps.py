"""A step: how the kernels of `packing` are to read one column, and where its values lie."""

from enum import IntEnum
from typing import Any

import numpy as np

from trainer.data.records.arrow_arrays import (
    bound_at,
    buffer_of,
    child_of,
    offset_of,
)
from trainer.runtime.pointers import (
    compiled,
)


class Role(IntEnum):
    """What a column's values become."""

    LABEL = 0
    SIGNED_LABEL = 1
    SAMPLE_WEIGHT = 2
    NUMBER = 3
    COPY = 4  # values of a fixed size, which are already as the record has them
    # The rest become lists.
    HASHED_IDS = 5
    DIRECT_IDS = 6
    ID_WEIGHTS = 7
    KEYS = 8
    TEXTS = 9  # of the ids that a step with KEYS reads; these steps come last


class Nesting(IntEnum):
    """Which of Arrow's types of list a column has, if any."""

    NONE = 0
    LIST = 1
    LARGE_LIST = 2
    FIXED_SIZE_LIST = 3


# How to pack one column.
STEP = np.dtype(
    [
        (name, np.int64)
        for name in (
            "role",
            "column",  # its index in the record batch
            "nesting",
            "list_size",  # under FIXED_SIZE_LIST
            "kind",  # of the values, or of their dictionary's
            "index_kind",  # of a dictionary's indices, or -1
            "offset",  # in the record's header
            "value_bytes",  # of one value in the record
            "rows",  # of the table
            "max_length",
            "most_ids",  # the limit of a bag
            "is_padded",
            "padding",  # the key that is no id
        )
    ]
)


@compiled
def values_of(array: int, step: Any) -> Any:
    return array if step.nesting == Nesting.NONE else child_of(array, 0)


@compiled
def list_start(array: int, step: Any, row: int) -> Any:
    """Return the index of a row's first value in `values_of`. A scalar counts as a list of one."""
    if step.nesting == Nesting.NONE:
        return row
    index = offset_of(array) + row
    if step.nesting == Nesting.FIXED_SIZE_LIST:
        return index * step.list_size
    return bound_at(buffer_of(array, 1), step.nesting == Nesting.LARGE_LIST, index)
