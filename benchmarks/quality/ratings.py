"""Test RMSE of MovieTweetings' ratings, against user and movie biases tuned on validation."""

import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import command
from benchmarks.harness.report import Row, print_table
from benchmarks.quality import runs
from benchmarks.quality.tweets import prepare_tweets
from trainer.data.config import SPLITS

RECIPE = "movietweetings_rating"
IDS = ("user_id", "movie_id")
PENALTIES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 10, 25)  # each is tried for users and for movies
TOLERANCE = 1e-6  # of a bias's change in one sweep, at which the fit has converged
OTHER_INPUTS = (
    "features.year",
    "features.genres",
    "features.history",
    "tables.year",
    "tables.genre",
)
# Overrides of the recipe. Like the recipe's own settings, they were chosen on validation.
VARIANTS = {
    f"`{RECIPE}`": [],
    "the same, with only the two ids": [
        "data.dense=[]",
        *(f"{x}=null" for x in OTHER_INPUTS),
        "optimizer.sparse.lr=0.01",
        "train.epochs=2",
        "train.batch_size=512",
    ],
}
COLUMNS = {"valid": "Validation RMSE", "test": "Test RMSE"}


@dataclass(frozen=True)
class Biases:
    """rating = mean + the user's bias + the movie's, by ridge regression. A new id's bias is 0."""

    mean: float
    ids: list[np.ndarray]  # for each of `IDS`, the distinct ones in order
    biases: list[np.ndarray]

    @classmethod
    def fit(cls, rows: pa.Table, penalties: tuple[float, ...]) -> Self:
        """Solve for the users' biases and the movies' in turn, until they no longer change."""
        ratings = rows["rating"].to_numpy().astype(np.float64)
        found = [np.unique(rows[name], return_inverse=True, return_counts=True) for name in IDS]
        biases = [np.zeros(len(ids)) for ids, *_ in found]
        mean = 0.0
        errors = ratings.copy()
        change = np.inf
        while change > TOLERANCE:
            change = 0
            mean += errors.mean()
            errors -= errors.mean()
            for own, (_, at, counts), penalty in zip(biases, found, penalties, strict=True):
                step = (np.bincount(at, errors) - penalty * own) / (counts + penalty)
                own += step
                errors -= step[at]
                change = max(change, np.abs(step).max())
        return cls(mean, [ids for ids, *_ in found], biases)

    def rmse(self, rows: pa.Table) -> float:
        errors = rows["rating"].to_numpy() - self.mean
        for name, ids, biases in zip(IDS, self.ids, self.biases, strict=True):
            at = ids.searchsorted(rows[name]).clip(max=len(ids) - 1)
            errors -= np.where(ids[at] == rows[name].to_numpy(), biases[at], 0)
        return float(np.sqrt(np.mean(errors**2)))


def main() -> None:
    options = runs.new_parser(__doc__, seeds=3).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = prepare_tweets(options.data, Path(scratch), "ranking", ["rating"])
        files = {split: folder / f"{split}.parquet" for split in SPLITS}
        rows = _baselines({split: pq.read_table(path) for split, path in files.items()})
        settings = [f"data.{split}={path}" for split, path in files.items()]
        settings += ["wandb.mode=disabled", "cluster.workers=1", *options.overrides]
        for name, variant in VARIANTS.items():
            rows.append({"Model": name} | _trained([*variant, *settings], options.seeds))
    print_table(rows)


def _baselines(splits: dict[str, pa.Table]) -> list[Row]:
    train = splits["train"]
    fits = {pair: Biases.fit(train, pair) for pair in product(PENALTIES, repeat=2)}
    users, movies = min(fits, key=lambda pair: fits[pair].rmse(splits["valid"]))
    tuned = fits[users, movies]
    constant = Biases(train["rating"].to_numpy().mean(), tuned.ids, [0 * x for x in tuned.biases])
    models = {"the mean rating": constant, f"biases, with penalties {users} and {movies}": tuned}
    return [
        {"Model": name} | {title: f"{model.rmse(splits[x]):.4f}" for x, title in COLUMNS.items()}
        for name, model in models.items()
    ]


def _trained(settings: list[str], seeds: int) -> Row:
    rmses: dict[str, list[float]] = {split: [] for split in COLUMNS}
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as run:
            command.train(RECIPE, Path(run), [*settings, f"run.seed={seed}"])
            for split, found in rmses.items():
                found.append(command.metrics(Path(run), f"{split}/rmse")[-1][f"{split}/rmse"])
    return {title: runs.auc_cell(rmses[split]) for split, title in COLUMNS.items()}


if __name__ == "__main__":
    main()
