"""How a column's values are written: as numbers or as times."""

import numpy as np
import pyarrow as pa

from launch.init.sample import Sample
from trainer.data.transforms.decimals import shows_comma, with_decimal_point
from trainer.data.transforms.notation import share
from trainer.data.transforms.values import BadValueError, dense_values

_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d"
    r"|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d)([T ,]+\d.*)?$"
)
# Numbers that the reader would refuse, and that should not pass for ids.
_DRESSED_UP = r"^\p{Sc}?[+-]?[\pN,'\pZ]*\.\pN+\pZ?(\p{Sc}|%|\pL{1,3})?$"
_WITH_COMMA = r"^\p{Sc}?[+-]?[\pN.'\pZ]*,\pN+\pZ?(\p{Sc}|%|\pL{1,3})?$"
# With its sign filled in, a number in which that sign cannot set thousands apart.
_FRACTION = r"^[+-]?(\d+{0}(\d\d?|\d{{4,}})|(0|\d{{4,}}){0}\d{{3}})$"
_GROUPED = r"^\d{1,3}([,\pZ]\d{3}){0,3}$"  # more groups make a list


def decimal_sign(sample: Sample) -> str | None:
    """Return "comma" if some value can only have that sign, and none only a point."""
    if not sample.text or sample.text.dialect.delimiter == ",":
        return None
    texts = [column for column in sample.columns.values() if column.type == pa.string()]
    has_comma = any(shows_comma(x) and share(x, _FRACTION.format(",") + r"|\..*,") for x in texts)
    has_point = any(share(x, _FRACTION.format(r"\.")) > 0.5 for x in texts)
    return "comma" if has_comma and not has_point else None


def is_time(values: pa.Array) -> bool:
    printed = values.cast(pa.string()) if pa.types.is_integer(values.type) else values
    return pa.types.is_temporal(values.type) or share(printed, _DATE) > 0.9


def as_numbers(values: pa.Array, sample: Sample, decimal: str | None) -> np.ndarray | None:
    """None: they are not numbers, or not written as such."""
    if pa.types.is_nested(values.type) or share(values, r"^0\d+$|\.\d\d?\."):
        return None
    if sample.text and share(values, r"^[+-]?[\d.,\pZ]+$") > 0.5:
        values = with_decimal_point(values, sample.text.dialect.delimiter, decimal)
    try:
        return dense_values(values)
    except BadValueError:
        has_cents = share(values, _WITH_COMMA) >= 0.3 and not share(values, ",.*,")
        if has_cents or share(values, _DRESSED_UP) > 0.5 or share(values, _GROUPED) == 1:
            raise
        return None
