"""What the fast path (bf16, compiled, one CUDA graph) changes of the test AUC of eager fp32.

python -m benchmarks.fast_path [--data FOLDER] [--seeds N] [--jobs N] [key.path=value ...]
"""

import argparse
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean, stdev

import torch

from benchmarks.quality import RECIPES, auc_of, data_files, mean_and_spread, parse_options
from launch.config.loader import load_config

TOLERANCE = 0.002  # of the mean change
PATHS = {
    "fast": ["train.precision=bf16", "train.compile=true"],
    "eager": ["train.precision=fp32", "train.compile=false"],
}

Aucs = Mapping[tuple[str, str], list[float]]  # by recipe and path, one for each seed


def main() -> None:
    more = argparse.ArgumentParser(add_help=False)
    more.add_argument("--jobs", type=int, default=1, help="runs side by side, on the same GPU")
    options = parse_options(__doc__, 5, more)
    if options.jobs < 1:
        sys.exit("--jobs must be at least 1.")
    devices = {load_config(recipe, options.overrides).cluster.device for recipe in RECIPES}
    if "cpu" in devices or not torch.cuda.is_available():
        sys.exit("This needs a GPU: on a CPU, nothing is compiled or replayed as a graph.")

    aucs = measure(options.data, options.seeds, options.jobs, options.overrides)
    print(*table(aucs), sep="\n")
    if astray := [
        recipe for recipe in RECIPES if not abs(mean(changes(aucs, recipe))) <= TOLERANCE
    ]:
        sys.exit(f"The fast path changes the AUC by more than {TOLERANCE}: {', '.join(astray)}.")


def measure(data: Path, seeds: int, jobs: int, overrides: list[str]) -> Aucs:
    def run(case: tuple[int, str, str]) -> float:
        seed, path, recipe = case
        settings = [*data_files(recipe, data), "cluster.workers=1", *overrides, *PATHS[path]]
        auc = auc_of(recipe, seed, settings)
        print(f"{recipe}, {path}, seed {seed}: test AUC {auc:.6f}", file=sys.stderr)
        return auc

    # Seed by seed, so that the later runs find what the first have compiled.
    cases = list(product(range(seeds), PATHS, RECIPES))
    aucs: dict[tuple[str, str], list[float]] = {key: [] for key in product(RECIPES, PATHS)}
    with ThreadPoolExecutor(jobs) as pool:
        for (_, path, recipe), auc in zip(cases, pool.map(run, cases), strict=True):
            aucs[recipe, path].append(auc)
    return aucs


def changes(aucs: Aucs, recipe: str) -> list[float]:
    """Runs of one seed share their start and their batches."""
    pairs = zip(aucs[recipe, "fast"], aucs[recipe, "eager"], strict=True)
    return [fast - eager for fast, eager in pairs]


def table(aucs: Aucs) -> Iterator[str]:
    yield "| Recipe | Test AUC, eager fp32 | Fast path | Mean change | Largest change |"
    yield "|---" * 5 + "|"
    for recipe in RECIPES:
        each = changes(aucs, recipe)
        cells = [mean_and_spread(aucs[recipe, path]) for path in ("eager", "fast")]
        cells += [f"{mean(each):+.5f} ± {stdev(each):.5f}", f"{max(each, key=abs):+.5f}"]
        yield f"| `{recipe}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
