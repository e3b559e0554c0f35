"""Parses times that are written as text, for a sequence's `times` and for `prepare`."""

import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.sql.column_types import DATE, TYPES
from trainer.data.sql.engine import TABLE, run

# As Git, Ruby and Go print a time: 23:59:59 +0100, and perhaps the zone's name after that.
_SPACED_OFFSET = r"(:\d\d(?:\.\d+)?) ([+-]\d\d(?::?\d\d)?)(?: [A-Z]+)?$"


def starts_with_date(texts: pa.Array) -> pa.BooleanArray:
    return pc.match_substring_regex(texts, f"^{DATE}")


def timestamps(texts: pa.Array) -> pa.TimestampArray:
    """Return each text as microseconds, or null if it is no time. Without a zone, it is in UTC."""
    dates = pc.if_else(starts_with_date(texts), texts, None)
    tidied = pc.replace_substring_regex(dates, _SPACED_OFFSET, r"\1\2")
    parsed = run(f"SELECT TRY_CAST(text AS TIMESTAMPTZ) FROM {TABLE}", pa.table({"text": tidied}))
    return parsed[0].combine_chunks().cast(TYPES["timestamp"])
