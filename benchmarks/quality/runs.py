"""What the quality benchmarks share: the real data, and runs on it with several seeds."""

import tempfile
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

from benchmarks.harness import cli, command
from trainer.data.config import SPLITS

# Each data set by its recipe, with its files under `--data`. The split goes in place of {}.
DATA_FILES = {
    "movietweetings": "movietweetings/{}.parquet",
    "criteo_kaggle": "criteo/{}.tsv.gz",
}


def new_parser(description: str | None, seeds: int) -> ArgumentParser:
    """Return a parser with `--data`, and with `--seeds` at this default."""
    parser = cli.new_parser(description)
    parser.add_argument("--data", type=Path, default="data", help="holds movietweetings/, criteo/")
    parser.add_argument("--seeds", type=_seed_count, default=seeds, help=f"by default {seeds}")
    return parser


def data_file(recipe: str, folder: Path, split: str) -> Path:
    return folder / DATA_FILES[recipe].format(split)


def data_settings(recipe: str, folder: Path) -> list[str]:
    """Return the overrides that give a run the three splits of a recipe's data set."""
    return [f"data.{split}={data_file(recipe, folder, split)}" for split in SPLITS]


def auc_of(recipe: str, seed: int, overrides: list[str]) -> float:
    """Train through `shardline train`, and return the test AUC."""
    settings = ["wandb.mode=disabled", *overrides, f"run.seed={seed}"]
    with tempfile.TemporaryDirectory() as folder:
        return command.train(recipe, Path(folder), settings)[-1]["test/auc"]


def aucs_by_seed(recipe: str, overrides: list[str], seeds: int) -> list[float]:
    return [auc_of(recipe, seed, overrides) for seed in range(seeds)]


def changes_by_seed(aucs: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Subtract seed by seed, as runs of one seed share their initial weights and their batches."""
    return [auc - base for auc, base in zip(aucs, baseline, strict=True)]


def auc_cell(aucs: Sequence[float]) -> str:
    return f"{mean(aucs):.4f} ± {stdev(aucs):.4f}"


def range_cell(values: Sequence[float], digits: int = 4) -> str:
    return f"{mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def change_cell(changes: Sequence[float]) -> str:
    return f"{mean(changes):+.5f} ± {stdev(changes):.5f}"


def _seed_count(text: str) -> int:
    if not text.isdigit() or int(text) < 2:
        raise ArgumentTypeError("a standard deviation takes at least 2 seeds")
    return int(text)
