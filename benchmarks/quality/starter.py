"""The AUC that `shardline init` and then `train` reach on real data, with no edits."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import command
from benchmarks.harness.report import Row, print_table
from benchmarks.quality import runs

COLUMNS = {"valid/auc": "Validation AUC", "test/auc": "Test AUC"}


def main() -> None:
    options = runs.new_parser(__doc__, seeds=3).parse_args()
    rows = []
    for recipe in runs.DATA_FILES:
        train = runs.data_file(recipe, options.data, "train")
        # In the folder, `init` finds all three splits. Of one file, it holds out a share.
        for data, metrics in ((train.parent, ["valid/auc", "test/auc"]), (train, ["valid/auc"])):
            cells = _init_and_train(data, metrics, options.seeds, options.overrides)
            rows.append({"Given to `init`": f"`{data.relative_to(options.data)}`"} | cells)
    print_table(rows)


def _init_and_train(data: Path, metrics: list[str], seeds: int, overrides: list[str]) -> Row:
    """Return a cell for each metric, over the seeds."""
    aucs: dict[str, list[float]] = {metric: [] for metric in metrics}
    with tempfile.TemporaryDirectory() as scratch:
        config = f"{scratch}/config.yaml"
        init = ["init", str(data), "--label", "label", "--output", config]
        subprocess.run([*command.SHARDLINE, *init], stdout=sys.stderr, check=True)
        for seed in range(seeds):
            run = Path(scratch, str(seed))
            command.train(config, run, ["wandb.mode=disabled", f"run.seed={seed}", *overrides])
            for metric in metrics:
                aucs[metric].append(command.metrics(run, metric)[-1][metric])
    return {COLUMNS[metric]: runs.auc_cell(aucs[metric]) for metric in metrics}


if __name__ == "__main__":
    main()
