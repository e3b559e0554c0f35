"""Test AUC of the recipes on real data, and what semi-synchronous training costs of it.

python -m benchmarks.quality [--data FOLDER] [--seeds N] [key.path=value ...]
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean, stdev

from benchmarks import command
from trainer.data.config import SPLITS

RECIPES = {
    "movietweetings": "movietweetings/{}.parquet",
    "criteo_kaggle": "criteo/{}.tsv.gz",
}
SCHEDULES = {
    "`sync`": ["train.pipeline=sync"],
    "`semi_sync`": ["train.pipeline=semi_sync"],
    "`semi_sync`, `delay_dense`": ["train.pipeline=semi_sync", "train.semi_sync.delay_dense=true"],
}


def main() -> None:
    options = parse_options(__doc__, seeds=5)
    rows = []
    for recipe in RECIPES:
        shared = [*data_files(recipe, options.data), "cluster.workers=2", *options.overrides]
        aucs = {
            name: aucs_by_seed(recipe, shared + chosen, options.seeds)
            for name, chosen in SCHEDULES.items()
        }
        rows += [_row(recipe, name, found, aucs["`sync`"]) for name, found in aucs.items()]
    print("| Recipe | Schedule | Test AUC | Change from `sync` | Each seed |")
    print("|---|---|---|---|---|")
    print(*rows, sep="\n")


def parse_options(
    description: str | None, seeds: int, *more: argparse.ArgumentParser
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, parents=more)
    parser.add_argument("--data", type=Path, default="data", help="holds movietweetings/, criteo/")
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a spread takes at least 2 seeds")
    return options


def data_files(recipe: str, folder: Path) -> list[str]:
    return [f"data.{split}={folder / RECIPES[recipe].format(split)}" for split in SPLITS]


def aucs_by_seed(recipe: str, overrides: list[str], seeds: int) -> list[float]:
    return [auc_of(recipe, seed, overrides) for seed in range(seeds)]


def mean_and_spread(aucs: list[float]) -> str:
    return f"{mean(aucs):.4f} ± {stdev(aucs):.4f}"


def auc_of(recipe: str, seed: int, overrides: list[str]) -> float:
    settings = ["wandb.mode=disabled", *overrides, f"run.seed={seed}"]
    with tempfile.TemporaryDirectory() as folder:
        return command.train(recipe, Path(folder), settings)[-1]["test/auc"]


def _row(recipe: str, schedule: str, aucs: list[float], sync: list[float]) -> str:
    """Give means and standard deviations. Runs of one seed share their start and their batches."""
    changes = [ours - theirs for ours, theirs in zip(aucs, sync, strict=True)]
    change = "" if aucs is sync else f"{mean(changes):+.5f} ± {stdev(changes):.5f}"
    each = " ".join(f"{auc:.4f}" for auc in aucs)
    return f"| `{recipe}` | {schedule} | {mean_and_spread(aucs)} | {change} | {each} |"


if __name__ == "__main__":
    main()
