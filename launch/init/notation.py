"""Recognises numbers and times in a sampled column, and the decimal sign of a text file."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from launch.init.sample import Sample
from trainer.data.sources.options import DecimalSign
from trainer.data.sources.text.csv import TextFile
from trainer.data.transforms.parsing.decimals import shows_comma, with_decimal_point
from trainer.data.transforms.parsing.notation import share
from trainer.data.transforms.parsing.values import BadValueError, dense_values

_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d"
    r"|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d)([T ,]+\d.*)?$"
)
# Numbers with a currency, a unit or grouped digits, such as $1,200.50 or 3,5 kg. The reader would
# refuse them, and they should not pass for ids.
_FORMATTED_WITH_POINT = r"^\p{Sc}?[+-]?[\pN,'\pZ]*\.\pN+\pZ?(\p{Sc}|%|\pL{1,3})?$"
_FORMATTED_WITH_COMMA = r"^\p{Sc}?[+-]?[\pN.'\pZ]*,\pN+\pZ?(\p{Sc}|%|\pL{1,3})?$"
# A number in which the sign {0} must be the decimal sign, as it cannot be separating thousands.
_FRACTION = r"^[+-]?(\d+{0}(\d\d?|\d{{4,}})|(0|\d{{4,}}){0}\d{{3}})$"
_GROUPED = r"^\d{1,3}([,\pZ]\d{3}){0,3}$"  # more groups make a list


def decimal_sign(file: TextFile | None, columns: Iterable[pa.Array]) -> DecimalSign | None:
    """Return "comma" if some value must have a decimal comma, and no column a decimal point."""
    if not file or file.dialect.delimiter == ",":
        return None
    texts = [column for column in columns if column.type == pa.string()]
    decimal_comma = _FRACTION.format(",") + r"|\..*,"  # 1,5 or 1.234,567
    has_comma = any(shows_comma(text) and share(text, decimal_comma) for text in texts)
    has_point = any(share(text, _FRACTION.format(r"\.")) > 0.5 for text in texts)
    return "comma" if has_comma and not has_point else None


def is_time(values: pa.Array) -> bool:
    """Return whether a column holds dates or times, by its type or by how they are written."""
    printed = values.cast(pa.string()) if pa.types.is_integer(values.type) else values
    return pa.types.is_temporal(values.type) or share(printed, _DATE) > 0.9


def as_numbers(values: pa.Array, sample: Sample, decimal: str | None) -> np.ndarray | None:
    """Return the column as float64 [rows], with NaN where missing, or None if it is not numbers.

    Numbers in a format that the reader would refuse raise `BadValueError`.
    """
    # Leading zeros mark a code, and two points a version, a date or an address.
    if pa.types.is_nested(values.type) or share(values, r"^0\d+$|\.\d\d?\."):
        return None
    if sample.text and share(values, r"^[+-]?[\d.,\pZ]+$") > 0.5:
        values = with_decimal_point(values, sample.text.dialect.delimiter, decimal)
    try:
        return dense_values(values)
    except BadValueError:
        has_cents = share(values, _FORMATTED_WITH_COMMA) >= 0.3 and not share(values, ",.*,")
        if has_cents or share(values, _FORMATTED_WITH_POINT) > 0.5 or share(values, _GROUPED) == 1:
            raise
        return None
