"""Tells whether some files are a log in the order of time."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError
from trainer.data.discovery.survey import as_stored
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.csv import TextFile
from trainer.data.transforms.parsing.values import plain

PLACES = 8  # files, row groups or parts of text, spread over the data
PLACE_ROWS = 2**20  # at most, from the start of each
STRIDE = 16
MIN_CORRELATION = 0.95  # with the position, as a share of the most possible; rows may arrive late

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TIME_WORDS = {"time", "timestamp", "datetime", "ts", "date", "dt", "ds", "day", "hour", "week"}
_TIME_WORDS |= {"month", "year", "weekday", "created", "at"}
# A time of the user or the item rises with its id, and says nothing of when the row happened.
_OTHER_WORDS = {"user", "account", "customer", "item", "product", "signup", "registered", "birth"}
_OTHER_WORDS |= {"registration", "release", "join", "joined"}


def is_named_like_time(column: str) -> bool:
    return bool(_words(column) & _TIME_WORDS)


def is_in_time_order(files: Sequence[UserFile]) -> bool:
    """Return whether the files lie in folders by time, or some column of times rises in them."""
    folders = (re.findall(r"/([^/=]+)=([^/]*)(?=/)", file.path) for file in files)
    if len({pair for pairs in folders for pair in pairs[:1] if is_named_like_time(pair[0])}) > 1:
        return True
    for field in files[0].schema():
        is_time = pa.types.is_temporal(field.type) or is_named_like_time(field.name)
        if is_time and not _words(field.name) & _OTHER_WORDS:
            # It is not the run's column, so files may lack it, or hold it in any type.
            with suppress(UserError, pa.ArrowException):
                if _rises(_times(files, field.name)):
                    return True
    return False


def _words(column: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(column)}


def _times(files: Sequence[UserFile], column: str) -> pa.Array:
    """Return some of a column's values from all over the files, in their order."""
    places = list[UserFile]()
    for file in files:
        if isinstance(file, ParquetSource):
            places += file.blocks()
        else:
            places += file.parts() if isinstance(file, TextFile) else [file]
    found = []
    for index in np.unique(np.linspace(0, len(places) - 1, PLACES).astype(int)):
        rows = 0
        for piece in as_stored(places[index], [column]):
            found.append(plain(piece.column(0)).take(np.arange(0, len(piece), STRIDE)))
            rows += len(piece)
            if rows >= PLACE_ROWS:
                break
    times = pa.concat_arrays(found)
    # Numbers compare as numbers, even in text. Other text sorts by time if it is in ISO's form.
    if pa.types.is_string(times.type):
        times = times.filter(pc.not_equal(times, ""))
        with suppress(pa.ArrowInvalid):
            times = times.cast(pa.float64())
    return times.drop_null()


def _rises(times: pa.Array) -> bool:
    ranks = sum(pc.rank(times, tiebreaker=tie).to_numpy().astype(float) for tie in ("min", "max"))
    positions = np.arange(len(times)) - (len(times) - 1) / 2
    most = np.sort(ranks) @ positions
    return bool(len(times.unique()) > 1 and ranks @ positions >= MIN_CORRELATION * most)
