"""Makes a batch's dense input from records, in compiled code. `Scaling` says what that is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.data.records.layout import Slot
from trainer.data.transforms.normalize import LIMIT, Scaling
from trainer.runtime.pointers import compiled, load

_SLOT = np.dtype(
    [("offset", "i8"), ("vector_width", "i8"), ("mean", "f8"), ("std", "f8"), ("limit", "f8")]
)
_ROOT_HALF = np.float64(np.sqrt(0.5)).view(np.int64)
_LOG_2 = np.log(2)


def dense_slots(slots: Sequence[Slot], scaling: Scaling | None) -> np.ndarray:
    """Describe the dense columns for `write_dense`."""
    described = np.zeros(len(slots), _SLOT)
    described["offset"] = [slot.offset for slot in slots]
    described["vector_width"] = [getattr(slot.field.type, "list_size", 0) for slot in slots]
    described["mean"] = scaling.mean if scaling else 0
    described["std"] = scaling.std if scaling else 1
    described["limit"] = LIMIT
    return described


@compiled
def write_dense(
    spans: np.ndarray, slots: np.ndarray, is_scaled: bool, dense: np.ndarray, values: np.ndarray
) -> None:
    """Fill `dense` [records, width], with 0 for a missing value. `values` [records] is scratch."""
    column = 0
    first_flag = dense.shape[1] - len(slots)
    for n in range(len(slots)):
        offset = slots[n].offset
        width = slots[n].vector_width
        mean = slots[n].mean
        std = slots[n].std
        limit = slots[n].limit
        if width:
            for row in range(len(spans)):
                values[row] = 0  # NaN, if any of the vector's numbers is missing
                for index in range(width):
                    value = np.float64(load(spans[row, 0] + offset + 4 * index, np.float32))
                    values[row] = value if np.isnan(value) else values[row]
                    dense[row, column + index] = 0 if np.isnan(value) else value / std
        else:
            for row in range(len(spans)):
                values[row] = load(spans[row, 0] + offset, np.float64)
            for row in range(len(spans) if is_scaled else 0):
                value = values[row]
                scaled = (np.copysign(_log1p(abs(value)), value) - mean) / std
                values[row] = value if np.isnan(value) else min(max(scaled, -limit), limit)
            for row in range(len(spans)):
                dense[row, column] = 0 if np.isnan(values[row]) else values[row]
        column += max(width, 1)
        for row in range(len(spans) if is_scaled else 0):
            dense[row, first_flag + n] = np.isnan(values[row])


@compiled
def _log1p(value: Any) -> Any:
    """Return log(1 + value) for a value of 0 or more, to float64's precision.

    The C library's would take most of a batch's time, as a loop over it cannot use vector
    instructions. Here 1 + value = 2^exponent * m with m near 1, and log m = 2 atanh((m-1) / (m+1)).
    """
    total = 1 + value
    bits = np.float64(total).view(np.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for odd in (21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1):
        series = series * (ratio * ratio) + 1 / odd
    rounded_off = (value - (total - 1)) / total
    return (
        value if value == np.inf else np.int32(exponent) * _LOG_2 + 2 * ratio * series + rounded_off
    )
