"""MovieTweetings as a stream: a first file of old ratings, and then one file for each day."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.config import SPLITS

DAY_SECONDS = 86_400


def cut_by_day(folder: Path, count: int) -> list[pa.Table]:
    """Return all ratings before the last `count` whole days, and then each of those days'."""
    rows = pq.read_table([folder / f"{split}.parquet" for split in SPLITS])
    days = rows["timestamp"].to_numpy() // DAY_SECONDS
    whole = np.unique(days)[-count - 1 : -1]
    return [rows.filter(days < whole[0]), *(rows.filter(days == day) for day in whole)]


def deliver(rows: pa.Table | bytes, folder: Path, number: int) -> None:
    """Write a day's file under a hidden name, and rename it into place, as Spark does."""
    folder.mkdir(exist_ok=True)
    hidden = folder / f".day-{number:03}.parquet"
    if isinstance(rows, bytes):
        hidden.write_bytes(rows)
    else:
        pq.write_table(rows, hidden)
    hidden.rename(folder / hidden.name.removeprefix("."))
