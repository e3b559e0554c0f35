"""Search a config's learning rates with a W&B sweep.

wandb login
python examples/wandb_sweep.py movies.yaml --trials 20
"""

from argparse import ArgumentParser
from functools import partial

import wandb

import shardline

SWEEP = {
    "method": "bayes",
    "metric": {"name": "valid/auc", "goal": "maximize"},
    "parameters": {
        "optimizer.sparse.lr": {"distribution": "log_uniform_values", "min": 1e-2, "max": 1.0},
        "optimizer.dense.lr": {"distribution": "log_uniform_values", "min": 1e-3, "max": 1e-1},
    },
}


def trial(config: str) -> None:
    with wandb.init() as tracked:
        tracked.define_metric("*", step_metric="step")
        # The sweep's run gets the metrics, so Shardline needs no W&B run of its own.
        fixed = {"run.dir": f"runs/{tracked.sweep_id}/{tracked.id}", "wandb.mode": "disabled"}
        run = shardline.train(config, dict(tracked.config) | fixed, on_metrics=tracked.log)
        # Under early stopping, the run's model is not that of its last validation.
        tracked.summary.update({"valid/auc": run.summary["valid"]["auc"], "dir": run.dir})


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a YAML file with validation data, or a recipe")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--project", default="shardline")
    options = parser.parse_args()
    sweep = wandb.sweep(SWEEP, project=options.project)
    wandb.agent(sweep, partial(trial, options.config), count=options.trials)


if __name__ == "__main__":
    main()
