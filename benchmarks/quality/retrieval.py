"""Recall@100 of `two_tower` on MovieTweetings by time, against recent popularity."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import command
from benchmarks.harness.report import Row, print_table
from benchmarks.quality import runs
from benchmarks.quality.tweets import prepare_tweets
from trainer.data.config import SPLITS

TOP = 100
DAY = 86_400
WINDOW_DAYS = (1, 2, 3, 5, 7, 10, 14, 21, 30, 45, 60, 90)
COLUMNS = {"valid": f"Validation recall@{TOP}", "test": f"Test recall@{TOP}"}


def main() -> None:
    options = runs.new_parser(__doc__, seeds=3).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = prepare_tweets(options.data, Path(scratch), "retrieval")
        rows = _baselines({split: pq.read_table(folder / f"{split}.parquet") for split in SPLITS})
        settings = ["wandb.mode=disabled", "cluster.workers=1", *options.overrides]
        trained = _trained(folder / "config.yaml", settings, options.seeds)
    print_table([*rows, {"Model": "`two_tower`, with `prepare`'s config"} | trained])


def most_popular(events: pa.Table, days: float) -> list[int]:
    """Rank the movies by their events in the last days, then by all their events, then by id."""
    movies, index = np.unique(events["movie_id"], return_inverse=True)
    times = events["timestamp"].to_numpy()
    recent = np.bincount(index, times > times.max() - days * DAY)
    return list(movies[np.lexsort((-np.bincount(index), -recent))].tolist())


def recall(ranking: list[int], rows: pa.Table, top: int = TOP) -> float:
    """Return the share of the rows whose movie is among the top unseen ones."""
    hits = 0
    for movie, seen in zip(rows["movie_id"].to_pylist(), rows["seen"].to_pylist(), strict=True):
        left_out = set(seen)
        hits += movie in [x for x in ranking[: top + len(seen)] if x not in left_out][:top]
    return hits / len(rows)


def _baselines(splits: dict[str, pa.Table]) -> list[Row]:
    """Like the model, they count only the training events."""
    train = splits["train"]
    days = max(WINDOW_DAYS, key=lambda days: recall(most_popular(train, days), splits["valid"]))
    rankings = {
        "popularity": most_popular(train, np.inf),
        f"popularity in the last {days} days of training": most_popular(train, days),
    }
    return [
        {"Model": name}
        | {title: f"{recall(ranking, splits[x]):.4f}" for x, title in COLUMNS.items()}
        for name, ranking in rankings.items()
    ]


def _trained(config: Path, settings: list[str], seeds: int) -> Row:
    summaries = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as run:
            command.train(str(config), Path(run), [*settings, f"run.seed={seed}"])
            summaries.append(json.loads(Path(run, "summary.json").read_text()))
    cells = {}
    for split, title in COLUMNS.items():
        found = [summary[split][f"recall@{TOP}"] for summary in summaries]
        cells[title] = runs.range_cell(found)
    return cells


if __name__ == "__main__":
    main()
