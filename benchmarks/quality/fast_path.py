"""What the GPU's fast path (bf16, compiled, one CUDA graph) changes of eager fp32's test AUC."""

import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product, starmap
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch

from benchmarks.harness.report import print_table, progress
from benchmarks.quality import runs
from launch.config.loader import load_config

TOLERANCE = 0.002  # of the mean change
PATHS = {
    "fast": ["train.precision=bf16", "train.compile=true"],
    "eager": ["train.precision=fp32", "train.compile=false"],
}

Aucs = dict[tuple[str, str], list[float]]  # by recipe and path, one for each seed


class _Run(NamedTuple):
    seed: int
    path: str
    recipe: str


def main() -> None:
    parser = runs.new_parser(__doc__, seeds=5)
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side, on the same GPU")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    devices = {load_config(recipe, options.overrides).cluster.device for recipe in runs.DATA_FILES}
    if "cpu" in devices or not torch.cuda.is_available():
        sys.exit("This needs a GPU: on a CPU, nothing is compiled or replayed as a graph.")
    report(measure(options.data, options.seeds, options.jobs, options.overrides))


def measure(data: Path, seeds: int, jobs: int, overrides: list[str]) -> Aucs:
    def train(run: _Run) -> float:
        files = runs.data_settings(run.recipe, data)
        settings = [*files, "cluster.workers=1", *overrides, *PATHS[run.path]]
        auc = runs.auc_of(run.recipe, run.seed, settings)
        progress(f"{run.recipe}, {run.path}, seed {run.seed}: test AUC {auc:.6f}")
        return auc

    # Seed by seed, so that the later runs find what the first have compiled.
    planned = list(starmap(_Run, product(range(seeds), PATHS, runs.DATA_FILES)))
    aucs: Aucs = defaultdict(list)
    with ThreadPoolExecutor(jobs) as pool:
        for run, auc in zip(planned, pool.map(train, planned), strict=True):
            aucs[run.recipe, run.path].append(auc)
    return aucs


def report(aucs: Aucs) -> None:
    """Print the results, and exit if the fast path changes a recipe's AUC too much."""
    rows = []
    failed = []
    for recipe in runs.DATA_FILES:
        changes = runs.changes_by_seed(aucs[recipe, "fast"], aucs[recipe, "eager"])
        rows.append(
            {
                "Recipe": f"`{recipe}`",
                "Test AUC, eager fp32": runs.auc_cell(aucs[recipe, "eager"]),
                "Fast path": runs.auc_cell(aucs[recipe, "fast"]),
                "Mean change": runs.change_cell(changes),
                "Largest change": f"{max(changes, key=abs):+.5f}",
            }
        )
        if not abs(mean(changes)) <= TOLERANCE:
            failed.append(recipe)
    print_table(rows)
    if failed:
        sys.exit(f"The fast path changes the AUC by more than {TOLERANCE}: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
