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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="holds movietweetings/, criteo/")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a spread takes at least 2 seeds")

    rows = []
    for recipe, pattern in RECIPES.items():
        files = [f"data.{split}={options.data / pattern.format(split)}" for split in SPLITS]
        shared = [*files, "cluster.workers=2", "wandb.mode=disabled", *options.overrides]
        aucs = {
            name: [_test_auc(recipe, seed, shared + chosen) for seed in range(options.seeds)]
            for name, chosen in SCHEDULES.items()
        }
        rows += [_row(recipe, name, found, aucs["`sync`"]) for name, found in aucs.items()]
    print("| Recipe | Schedule | Test AUC | Change from `sync` | Each seed |")
    print("|---|---|---|---|---|")
    print(*rows, sep="\n")


def _test_auc(recipe: str, seed: int, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return command.train(recipe, Path(folder), [*overrides, f"run.seed={seed}"])[-1]["test/auc"]


def _row(recipe: str, schedule: str, aucs: list[float], sync: list[float]) -> str:
    """Give means and standard deviations. Runs of one seed share their start and their batches."""
    changes = [ours - theirs for ours, theirs in zip(aucs, sync, strict=True)]
    change = "" if aucs is sync else f"{mean(changes):+.5f} ± {stdev(changes):.5f}"
    each = " ".join(f"{auc:.4f}" for auc in aucs)
    return f"| `{recipe}` | {schedule} | {mean(aucs):.4f} ± {stdev(aucs):.4f} | {change} | {each} |"


if __name__ == "__main__":
    main()
