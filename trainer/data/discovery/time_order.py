"""Tells from the files' first rows whether they are a log in the order of time."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import MissingColumnError
from trainer.data.discovery.survey import heads
from trainer.data.sources.source import UserFile

MIN_CORRELATION = 0.95  # of ranks; a log's rows may arrive a little late

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TIME_WORDS = {"time", "timestamp", "datetime", "ts", "date", "dt", "ds", "day", "hour", "week"}
_TIME_WORDS |= {"month", "year", "created", "at"}


def is_named_like_time(column: str) -> bool:
    return any(word.lower() in _TIME_WORDS for word in _WORDS.findall(column))


def is_in_time_order(files: Sequence[UserFile]) -> bool:
    """Return whether some column of times rises, within the files and from one to the next."""
    for field in files[0].schema():
        if pa.types.is_temporal(field.type) or is_named_like_time(field.name):
            # It is not the run's column, so files may lack it, or hold it in any type.
            with suppress(MissingColumnError, pa.ArrowException):
                first_rows = [head.columns[field.name] for head in heads(files, [field.name])]
                if _rises(pa.concat_arrays(list(map(_comparable, first_rows)))):
                    return True
    return False


def _comparable(times: pa.Array) -> pa.Array:
    """Return numbers as numbers, even in text. Other text sorts by time if it is in ISO's form."""
    with suppress(pa.ArrowException):
        return times.cast(pa.float64(), safe=False).drop_null()
    return times.drop_null()


def _rises(times: pa.Array) -> bool:
    if len(times.unique()) < 2:
        return False
    ranks = pc.rank(times, tiebreaker="first").to_numpy()
    return bool(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] >= MIN_CORRELATION)
