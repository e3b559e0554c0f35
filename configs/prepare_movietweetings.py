"""Make the movietweetings recipe's Parquet files from ratings.dat and movies.dat.

The data is Simon Dooms's MovieTweetings (MIT licence): github.com/sidooms/MovieTweetings.
"""

import argparse
import io
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.core.errors import RunError, UserError
from trainer.io.paths import reading
from trainer.outputs.atomic import new_file

LIKED = 8
HISTORY = 20
DAYS = 8  # a week to train on, and the day after it
SECONDS_A_DAY = 86_400
RATING = re.compile(r"(\d+)::(\d+)::(\d|10)::(\d+)")  # user, movie, rating, time
MOVIE = re.compile(r"(\d+)::.*?(?:\((\d{4})\)\s*)?::([^:]*)")  # movie, title (year), genres
SCHEMA = pa.schema(
    {
        "label": pa.int8(),
        "user_id": pa.int64(),
        "movie_id": pa.int64(),
        "year": pa.int32(),
        "genres": pa.list_(pa.string()),
        "history": pa.list_(pa.int64()),
        "n_prior": pa.int64(),
        "prior_mean_rating": pa.float64(),
        "timestamp": pa.int64(),
    }
)


def prepare(
    ratings: Path,
    movies: Path,
    output: Path,
    overwrite: bool = False,
    daily: bool = False,
    with_rating: bool = False,
) -> None:
    """Split by time, 80/10/10, so that the model is judged on its future.

    With `daily`, each of the last whole days gets a file, and day 0 has all before them.
    `with_rating` adds the rating itself, which would give the label away to any other model.
    """
    names = [f"day{n}" for n in range(DAYS + 1)] if daily else ["train", "valid", "test"]
    paths = [str(output.absolute() / f"{name}.parquet") for name in names]
    inputs = [str(ratings), str(movies)]
    with ExitStack() as stack:  # so that none is written if any is refused
        partials = [stack.enter_context(new_file(path, overwrite, inputs)) for path in paths]
        schema = SCHEMA.append(pa.field("rating", pa.int8())) if with_rating else SCHEMA
        table = pa.Table.from_pylist(list(_samples(ratings, movies)), schema)
        if not table:
            raise UserError(f"{ratings} holds no ratings.")
        cuts = [0, len(table) * 8 // 10, len(table) * 9 // 10, len(table)]
        if daily:
            days = table["timestamp"].to_numpy() // SECONDS_A_DAY
            cuts = [0, *days.searchsorted(range(days[-1] - DAYS, days[-1] + 1))]
        for path, partial, start, stop in zip(paths, partials, cuts, cuts[1:], strict=False):
            pq.write_table(table[start:stop], partial)
            print(f"{path}: {stop - start:,} rows")


def _samples(ratings: Path, movies: Path) -> Iterator[dict[str, Any]]:
    details = {
        int(movie): {"year": year and int(year), "genres": genres.split("|") if genres else []}
        for movie, year, genres in _records(movies, MOVIE, "movie::title (year)::genres")
    }
    events = sorted(
        (int(time), int(user), int(movie), int(rating))
        for user, movie, rating, time in _records(ratings, RATING, "user::movie::rating::time")
    )
    seen: dict[int, list[int]] = defaultdict(list)
    points: dict[int, int] = defaultdict(int)
    # A sample knows only strictly earlier ratings, so those of one second do not see each other.
    for _, group in groupby(events, key=lambda event: event[0]):
        moment = list(group)
        for time, user, movie, rating in moment:
            if movie not in details:
                raise UserError(f"{movies} lacks movie {movie}. Take both files from one snapshot.")
            count = len(seen[user])
            yield details[movie] | {
                "label": int(rating >= LIKED),
                "rating": rating,
                "user_id": user,
                "movie_id": movie,
                "history": seen[user][-HISTORY:],
                "n_prior": count,
                "prior_mean_rating": round(points[user] / count, 3) if count else None,
                "timestamp": time,
            }
        for _, user, movie, rating in moment:
            seen[user].append(movie)
            points[user] += rating


def _records(path: Path, pattern: re.Pattern[str], form: str) -> Iterator[tuple[Any, ...]]:
    with reading(str(path)), pa.input_stream(path) as stream:
        lines = io.TextIOWrapper(stream, "utf-8-sig", errors="replace")
        for number, line in enumerate(map(str.strip, lines), 1):
            if match := pattern.fullmatch(line):
                yield match.groups()
            elif line:
                raise UserError(f"{path}, line {number}: expected {form}, not {line!r:.60}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="ratings.dat, gzipped or not")
    parser.add_argument("movies", type=Path, help="movies.dat, gzipped or not")
    parser.add_argument("--output", type=Path, default=Path("data/movietweetings"))
    parser.add_argument("--overwrite", action="store_true", help="replace the files in --output")
    parser.add_argument("--daily", action="store_true", help="write a file for each last day")
    parser.add_argument("--with-rating", action="store_true", help="add the column `rating`")
    try:
        prepare(**vars(parser.parse_args()))
    except (UserError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
