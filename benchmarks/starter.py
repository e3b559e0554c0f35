"""The AUC of `shardline init` and then `train`, with no edits, on real data.

python -m benchmarks.starter [--data FOLDER] [--seeds N] [key.path=value ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import command
from benchmarks.quality import RECIPES, mean_and_spread, parse_options


def main() -> None:
    options = parse_options(__doc__, seeds=3)
    lines = []
    for files in RECIPES.values():
        train = options.data / files.format("train")
        for data, splits in ((train.parent, ("valid", "test")), (train, ("valid",))):
            with tempfile.TemporaryDirectory() as scratch:
                config = f"{scratch}/config.yaml"
                init = ["init", str(data), "--label", "label", "--output", config]
                subprocess.run(
                    [sys.executable, "-m", "launch", *init], stdout=sys.stderr, check=True
                )
                runs = [Path(scratch, str(seed)) for seed in range(options.seeds)]
                for seed, run in enumerate(runs):
                    settings = ["wandb.mode=disabled", f"run.seed={seed}", *options.overrides]
                    command.train(config, run, settings)
                keys = (f"{split}/auc" for split in splits)
                cells = [
                    mean_and_spread([command.metrics(r, k)[-1][k] for r in runs]) for k in keys
                ]
            lines.append(f"| `{data.relative_to(options.data)}` | {' | '.join([*cells, ''][:2])} |")
    print("| `DATA` | Validation AUC | Test AUC |", "|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
