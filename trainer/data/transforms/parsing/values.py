"""Parses dense numbers and sample weights, in whatever type a file holds them.

It also has how all transforms report bad data: they raise `BadValueError` with an index, usually
through `refuse`, and `locating_errors` turns that into a message with the file, row and column.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError

FLOAT32_MAX = float(np.finfo(np.float32).max)

_MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"])
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"


class BadValueError(Exception):
    """One value of an array is unusable. The caller knows which file and column it is from."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index
        self.problem = problem


def refuse(bad: pa.Array | np.ndarray, values: pa.Array, problem: str) -> None:
    """Raise for the first of `values` that is `bad`; `problem` follows it in the message."""
    found = np.flatnonzero(bad if isinstance(bad, np.ndarray) else as_numpy(bad, False))
    if len(found):
        value = values[int(found[0])].as_py()
        shown = "an empty value" if value in (None, "") else f"{value!r:.60}"
        raise BadValueError(int(found[0]), f"{shown} {problem}")


def row_number(rows: int | np.ndarray, index: Any) -> Any:
    """Return the file's row at an `index` of an array, or at several. See `locating_errors`."""
    return rows[index] if isinstance(rows, np.ndarray) else rows + index


@contextmanager
def locating_errors(path: str, rows: int | np.ndarray | None, column: str) -> Iterator[None]:
    """Tell the user where a bad value is.

    `rows` is the file's row that the array starts at, or that of each value, or None if unknown.
    """
    try:
        yield
    except BadValueError as error:
        row = "" if rows is None else f", row {row_number(rows, error.index) + 1}"
        raise UserError(f"{path}{row}, column {column!r}: {error.problem}") from None


@contextmanager
def within_lists(offsets: np.ndarray) -> Iterator[None]:
    """Turn a `BadValueError`'s index into flat values into the index of the list that holds it."""
    try:
        yield
    except BadValueError as error:
        error.index = int(np.searchsorted(offsets, error.index, side="right")) - 1
        raise


def as_numpy(values: pa.Array, null: object) -> np.ndarray:
    """Convert to numpy, with `null` in place of each null."""
    return (values.fill_null(null) if values.null_count else values).to_numpy(zero_copy_only=False)


def may_hold(texts: pa.Array, characters: bytes) -> bool:
    """Return False if no text has any of `characters`: a quick scan that can spare a regex."""
    _, offsets, data = texts.buffers()
    if not (len(texts) and data):
        return False
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    all_bytes = np.frombuffer(data, np.uint8)[ends[0] : ends[-1]]
    return any((all_bytes == character).any() for character in characters)


def plain(values: pa.Array) -> pa.Array:
    """Unwrap extension and dictionary arrays, and give all kinds of text the type `string`."""
    if isinstance(values.type, pa.BaseExtensionType):
        values = values.storage
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type in (pa.string_view(), pa.large_string(), pa.null()):
        values = values.cast(pa.string())
    return values


def as_type(values: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return values if values.type == kind else values.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise BadValueError(0, f"it or a later value does not fit {kind}: {error}") from None


def numbers(values: pa.Array, problem: str) -> np.ndarray:
    """Return a column as float64, with NaN where it is missing. True and false are 1 and 0.

    Any other value that is no number is refused with `problem`.
    """
    values = plain(values)
    if pa.types.is_string(values.type):
        with suppress(pa.ArrowInvalid):  # most columns need no tidying
            filled = pc.if_else(pc.equal(values, ""), None, values)
            return as_numpy(filled.cast(pa.float64()), np.nan)
        text = pc.ascii_lower(pc.utf8_trim_whitespace(values))
        text = pc.if_else(pc.is_in(text, _MISSING), None, text)
        text = pc.if_else(pc.equal(text, "true"), "1", text)
        text = pc.if_else(pc.equal(text, "false"), "0", text)
        try:
            return as_numpy(text.cast(pa.float64()), np.nan)
        except pa.ArrowInvalid:
            refuse(pc.invert(pc.match_substring_regex(text, _NUMBER)), values, problem)
            raise
    try:
        return as_numpy(values.cast(pa.float64(), safe=False), np.nan)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise BadValueError(0, f"a value of type {values.type} {problem}") from None


def dense_values(values: pa.Array) -> np.ndarray:
    """Return a scalar dense column as float64, with NaN where it is missing."""
    problem = "is not a number. Write numbers as 1234.5; a column of ids belongs under features."
    values = plain(values)
    if hasattr(values.type, "value_field"):  # lists pass only if all are empty
        if values.flatten():
            problem = "is a list, and the first training rows had none. Set its data.vectors."
            refuse(pc.greater(pc.list_value_length(values), 0), values, problem)
        return np.full(len(values), np.nan)
    return numbers(values, problem)


def sample_weights(values: pa.Array) -> np.ndarray:
    problem = "is not a sample's weight. That is a number, 0 or more."
    weights = numbers(values, problem)
    refuse(~((weights >= 0) & (weights <= FLOAT32_MAX)), values, problem)
    return weights.astype(np.float32)


def fold(column: str) -> str:
    """Normalise a column's name for comparison, ignoring case and surrounding spaces."""
    return column.strip().casefold()
