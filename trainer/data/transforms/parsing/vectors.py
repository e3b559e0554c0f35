"""Parses dense vectors: columns whose values are lists of numbers, all of one length."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.config import MAX_VECTOR_WIDTH
from trainer.data.transforms.parsing.ids import flatten
from trainer.data.transforms.parsing.printed_lists import is_printed_list
from trainer.data.transforms.parsing.values import (
    FLOAT32_MAX,
    BadValueError,
    numbers,
    plain,
    refuse,
    within_lists,
)

# No number contains one of these, so the config need not name a vector's separator. The first that
# a column has is taken: "0,5|1,5" is then refused, and not read as four numbers.
_SEPARATORS = ("|", ";", "^", "\x1d", "\x1e", "\x1f", "\x01", "\x02", "\t", ",", " ")
# One number, with its thousands set apart or with a decimal comma.
_ONE_NUMBER = r"^\s*[+-]?(\d{1,3}([,. ]\d{3})+([.,]\d+)?|\d+(,\d+)?([eE][+-]?\d+)?)\s*$"


def vector_values(column: pa.Array, width: int) -> pa.FixedSizeListArray:
    """Return [rows, width] as float32, with NaN for a missing number or a missing vector."""
    offsets, values = _numbers(column)
    lengths = np.diff(offsets)
    is_missing = _is_missing(offsets, values)
    wrong = (lengths != width) & ~is_missing
    if wrong.any():
        row = int(wrong.argmax())
        raise BadValueError(
            row,
            f"its length is {lengths[row]:,}, and the vectors of this column have {width:,} "
            "numbers. Lists of other lengths belong under features, if they hold ids.",
        )
    vectors = np.full((len(lengths), width), np.nan, np.float32)
    vectors[~is_missing] = values[np.repeat(~is_missing, lengths)].reshape(-1, width)
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), width)


def vector_width(column: pa.Array) -> int | None:
    """Return the length of a column's vectors, given its first rows. None: it has no vectors."""
    column = plain(column)
    if pa.types.is_fixed_size_list(column.type):
        return _checked_width(column.type.list_size)
    is_list = hasattr(column.type, "value_field")
    if not (is_list or (pa.types.is_string(column.type) and _may_be_vectors(column))):
        return None
    try:
        offsets, values = _numbers(column)
    except BadValueError:
        if is_list:
            raise
        has_commas = pc.match_substring(column, ",").true_count  # which may be decimal signs
        return vector_width(pc.replace_substring(column, ",", ".")) if has_commas else None
    lengths = np.diff(offsets)[~_is_missing(offsets, values)]
    return _checked_width(int(np.bincount(lengths).argmax())) if len(lengths) else None


def _may_be_vectors(texts: pa.Array) -> bool:
    """Most texts must have several parts, and not be one formatted number such as 1,234.5."""
    filled = texts.filter(pc.match_substring_regex(texts, r"\d"))
    several = pc.match_substring_regex(filled, f"\\d.*[{''.join(_SEPARATORS)}].*\\d|^\\s*\\[")
    single = pc.match_substring_regex(filled, _ONE_NUMBER)
    return bool(2 * pc.and_not(several, single).true_count > len(filled))


def _numbers(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's offsets [rows + 1] and its flat numbers, as float64."""
    column = plain(column)
    separator = None
    if pa.types.is_string(column.type):
        column = pc.utf8_trim_whitespace(column)
        joined = column.filter(~is_printed_list(column))
        separator = next((x for x in _SEPARATORS if pc.match_substring(joined, x).true_count), None)
        if separator == " ":
            column = pc.replace_substring_regex(column, "  +", " ")
    offsets, values = flatten(column, separator)
    problem = "is not a finite number such as 0.5, as a vector's are. Ids belong under features."
    with within_lists(offsets):
        found = numbers(values, problem)
        refuse(np.abs(found) > FLOAT32_MAX, values, problem)
    return offsets, found


def _is_missing(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Null, an empty list and an empty text all say that a row has no vector."""
    lengths = np.diff(offsets)
    is_missing = lengths == 0
    is_missing[lengths == 1] = np.isnan(values[offsets[:-1][lengths == 1]])
    return is_missing


def _checked_width(width: int) -> int:
    if width > MAX_VECTOR_WIDTH:
        raise BadValueError(0, f"it has {width:,} numbers, and the limit is {MAX_VECTOR_WIDTH:,}.")
    return width
