"""Decimal commas in CSV files, where a spreadsheet may write 1.234,5 for 1234.5.

The CSV reader passes a column of text `cells` through one of these functions before the encoder
sees it. `decimal` is the value of `data.decimal`. If that is unset, an ambiguous value is refused.
"""

import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.transforms.parsing.values import may_hold, refuse

_GROUPED = r"^\s*[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?\s*$"
_WITH_COMMA = r"^\s*[+-]?[\d.]*,\d+([eE][+-]?\d+)?\s*$"
_WHOLE = r"^\s*(-?\d+),0$"
_ANY_INTEGER = r"^\s*(-?(\d+|[1-9]\d{0,2}([.\pZ]\d{3})+)(,0)?)?\s*$"
_GROUPED_ID = r"^\s*-?\d+([.\pZ]\d{3}){1,2}(,0)?\s*$"  # one more group may be an IP address
_SAY_WHICH = "Set data.decimal, or --decimal, to comma if so, or to point."
_MAYBE_COMMA = f"may have a decimal comma. {_SAY_WHICH}"


def with_decimal_point(cells: pa.Array, delimiter: str, decimal: str | None) -> pa.Array:
    """Return a column of numbers with decimal points and no thousands separators.

    A comma as the delimiter rules out decimal commas, and a semicolon suggests them.
    """
    if delimiter == "," or decimal == "point" or not may_hold(cells, b".,"):
        return cells
    points = pc.match_substring(cells, ".")
    if decimal == "comma":
        if points.true_count:
            stray = pc.and_not(points, pc.match_substring_regex(cells, _GROUPED))
            refuse(stray, cells, "has a decimal point, but data.decimal or --decimal is comma.")
        return pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    if shows_comma(cells):
        refuse(pc.match_substring_regex(cells, _WITH_COMMA), cells, _MAYBE_COMMA)
    if delimiter == ";" and pc.match_substring_regex(cells, _GROUPED).equals(points):
        refuse(points, cells, f"may have a point between thousands. {_SAY_WHICH}")
    return cells


def vectors_with_decimal_point(cells: pa.Array, delimiter: str, decimal: str | None) -> pa.Array:
    """Return a column of vectors with decimal points.

    A vector that has points or brackets stays as it is: its commas separate its numbers.
    """
    if delimiter == "," or decimal != "comma":
        return cells
    as_is = pc.match_substring_regex(cells, r"[.\[{]")
    return pc.if_else(as_is, cells, pc.replace_substring(cells, ",", "."))


def with_whole_ids(cells: pa.Array, delimiter: str, decimal: str | None) -> pa.Array:
    """Return a column of ids with 7,0 as 7.0, which the encoder reads as the id 7.

    A missing value makes programs store ids as floats, which is how they get a decimal comma.
    """
    is_possible = delimiter != "," and (decimal == "comma" or (delimiter == ";" and not decimal))
    if not is_possible:
        return cells
    if not pc.match_substring_regex(cells, _ANY_INTEGER).false_count:
        remedy = (
            "Save ids as plain digits or, if it is text, set data.decimal or --decimal to point."
        )
        grouped = pc.match_substring_regex(cells, _GROUPED_ID)
        refuse(grouped, cells, f"may be an id with its thousands set apart. {remedy}")
    if not pc.ends_with(cells, ",0").true_count:
        return cells
    if not decimal:
        refuse(pc.match_substring_regex(cells, _WHOLE), cells, _MAYBE_COMMA)
    return pc.replace_substring_regex(cells, _WHOLE, r"\1.0")


def shows_comma(cells: pa.Array) -> bool:
    """Return whether some cells have a comma, and all of those are numbers with a decimal comma."""
    commas = pc.match_substring(cells, ",").true_count
    return commas > 0 and pc.match_substring_regex(cells, _WITH_COMMA).true_count == commas
