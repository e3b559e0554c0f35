"""Runs `prepare` on MovieTweetings' raw files, as the tutorial does."""

import csv
import gzip
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from launch.prepare.command import prepare
from launch.prepare.request import PrepareRequest, Task


def prepare_tweets(data: Path, folder: Path, task: Task, label: Sequence[str] = ()) -> Path:
    """Work in `folder` on the files under `data`, and return the folder that `prepare` wrote."""
    raw = data / "movietweetings" / "raw"
    ratings = ([*map(int, fields)] for fields in _lines(raw / "ratings.dat.gz"))
    movies = (
        [int(movie), re.findall(r"\((\d{4})\)", title)[-1], genres]
        for movie, title, genres in _lines(raw / "movies.dat.gz")
    )
    request = PrepareRequest(
        events=[_write(folder / "ratings.csv", "user_id,movie_id,rating,timestamp", ratings)],
        items=_write(folder / "movies.csv", "movie_id,year,genres", movies),
        user="user_id",
        item="movie_id",
        time="timestamp",
        action="rating",
        task=task,
        label=list(label),
        output=str(folder / task),
    )
    print(*prepare(request), sep="\n", file=sys.stderr)
    return folder / task


def _lines(path: Path) -> list[list[str]]:
    return [line.split("::") for line in gzip.decompress(path.read_bytes()).decode().splitlines()]


def _write(path: Path, header: str, rows: Iterable[Sequence[object]]) -> str:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return str(path)
