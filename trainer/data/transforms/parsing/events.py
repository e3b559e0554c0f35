"""What a sequence knows of each id beside its row: when it came, and with which action."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.schema import FeatureConfig
from trainer.data.sql.column_types import DATE, without_gaps
from trainer.data.transforms.parsing.ids import feature_keys, feature_values, flatten, keep
from trainer.data.transforms.parsing.times import timestamps
from trainer.data.transforms.parsing.values import (
    BadValueError,
    as_numpy,
    may_hold,
    numbers,
    plain,
    refuse,
    within_lists,
)
from trainer.data.transforms.parsing.weights import list_sums, of_present_ids

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# The year 5138. A clock's milliseconds, taken for seconds, have been beyond it since 1973.
MAX_SECONDS = 10**11

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# How pandas prints a time in a list, and how databases print a list of times.
_PANDAS = r"Timestamp\(('[^']*')[^)]*\)"
_UNQUOTED = rf"([\[{{,]\s*)({DATE}[^,\]}}]*)"
_BRACKETS = r"^\s*[\[{]"


class Present(NamedTuple):
    """Which values of a feature's lists are ids, and neither gaps nor padding."""

    offsets: np.ndarray  # [samples + 1]
    is_id: np.ndarray  # [values]


def sequence_times(
    column: pa.Array, id_column: pa.Array, name: str, feature: FeatureConfig
) -> pa.LargeListArray:
    """Return each sample's times as int64 seconds since 1970, one for each id that it keeps."""
    id_offsets, is_id = present_ids(id_column, feature)
    offsets, values = flatten(_as_printed_texts(plain(column)), feature.separator)
    if pa.types.is_string(values.type):
        values = without_gaps(values)
    is_time = ~as_numpy(values.is_null(nan_is_null=True), True)
    needed = of_present_ids(id_offsets, is_id, offsets, is_time, "time", name)
    offsets, kept = keep(offsets, np.arange(len(values)), needed, feature.max_length)
    values = values.take(kept)
    with within_lists(offsets):
        refuse(~is_time[kept], values, f"is no time. Give each id of features.{name} one.")
        seconds = _seconds(values, name, feature.time_unit)
    return pa.LargeListArray.from_arrays(offsets, seconds)


def check_actions(actions: Present, sequence: Present, name: str) -> None:
    """Refuse a row in which the ids of the sequence of this `name` and its actions are no pairs.

    Whole lists are compared, as two that `max_length` has cut may look alike and not be.
    """
    id_offsets, is_id = sequence
    offsets, is_action = actions
    if np.array_equal(offsets, id_offsets) and np.array_equal(is_action, is_id):
        return
    ids = list_sums(id_offsets, is_id).astype(np.int64)
    found = list_sums(offsets, is_action).astype(np.int64)
    if (ids != found).any():
        row = int((ids != found).argmax())
        raise BadValueError(
            row,
            f"the list of actions has length {found[row]}, but features.{name} has length "
            f"{ids[row]}. Give each id one action. Gaps and padding count in neither.",
        )
    # Lists of one length must also have their gaps in the same places.
    rows = np.repeat(np.arange(len(ids)), ids)
    is_shifted = np.flatnonzero(is_action) - np.flatnonzero(is_id) != (offsets - id_offsets)[rows]
    is_shifted &= (np.diff(offsets) == np.diff(id_offsets))[rows]
    if is_shifted.any():
        raise BadValueError(
            int(rows[is_shifted.argmax()]),
            f"its gaps are in other places than those of features.{name}. Give each id one action.",
        )


def present_ids(column: pa.Array, feature: FeatureConfig) -> Present:
    offsets, ids, _ = feature_values(column, feature)
    with within_lists(offsets):
        return Present(offsets, feature_keys(ids, feature, direct=False)[1])


def _as_printed_texts(column: pa.Array) -> pa.Array:
    """Put the times in printed lists into quotes, as the parser of those takes no other words."""
    if not (pa.types.is_string(column.type) and may_hold(column, b"[{")):
        return column
    texts = pc.replace_substring_regex(column, _PANDAS, r"\1")
    texts = pc.replace_substring_regex(texts, _UNQUOTED, r"\1'\2'")
    texts = pc.replace_substring_regex(texts, r"([\[,]\s*)NaT\b", r"\1None")
    return pc.if_else(pc.match_substring_regex(column, _BRACKETS), texts, column)


def _seconds(values: pa.Array, name: str, unit: str) -> np.ndarray:
    """Convert times of any type, which have no gaps, rounding down. Without a zone they are UTC."""
    kind = values.type
    if pa.types.is_date(kind):
        return _seconds(values.cast(pa.timestamp("ms")), name, unit)
    if pa.types.is_timestamp(kind):
        return np.asarray(values.cast(pa.int64()).to_numpy() // PER_SECOND[kind.unit])
    problem = (
        f"is not a time for an id of features.{name}. Write it as 2024-01-31, as 2024-01-31 "
        "12:00:00, or as a number. Lists that are joined need the feature's separator."
    )
    if pa.types.is_string(kind):
        return _seconds_of_texts(values, name, unit, problem)
    if pa.types.is_boolean(kind):
        refuse(np.ones(len(values), bool), values, problem)
    if kind in (pa.float16(), pa.float32()):
        is_rounded = np.abs(values.to_numpy()) > 2 ** (24 if kind == pa.float32() else 11)
        refuse(is_rounded, values, "is a short float, and has lost digits. Save times as integers.")
    counts = values.to_numpy() if kind == pa.int64() else numbers(values, problem)
    return _seconds_of_numbers(counts, values, name, unit)


def _seconds_of_numbers(counts: np.ndarray, values: pa.Array, name: str, unit: str) -> np.ndarray:
    problem = (
        f"is no time in {unit} since 1970. Set features.{name}.time_unit to its unit: "
        f"{', '.join(PER_SECOND)}."
    )
    refuse(~(np.abs(counts / PER_SECOND[unit]) < MAX_SECONDS), values, problem)
    return np.asarray(counts // PER_SECOND[unit], np.int64)


def _seconds_of_texts(texts: pa.Array, name: str, unit: str, problem: str) -> np.ndarray:
    is_number = as_numpy(pc.match_substring_regex(texts, _NUMBER), False)
    counts = as_numpy(pc.if_else(is_number, texts, None).cast(pa.float64()), 0)
    seconds = _seconds_of_numbers(counts, texts, name, unit)
    if is_number.all():
        return seconds
    parsed = timestamps(texts).cast(pa.int64())
    refuse(~is_number & as_numpy(parsed.is_null(), True), texts, problem)
    return np.where(is_number, seconds, as_numpy(parsed, 0) // PER_SECOND["us"])
