"""Search a config's learning rates with Ray Tune.

python examples/tune_search.py movies.yaml --trials 20 --gpus 1
"""

import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

import shardline

METRIC = "valid/auc"
SPACE = {
    "optimizer.sparse.lr": tune.loguniform(1e-2, 1.0),
    "optimizer.dense.lr": tune.loguniform(1e-3, 1e-1),
}


def trial(overrides: dict[str, Any], source: str, folder: Path, home: Path) -> None:
    os.chdir(home)  # Tune has left the folder that the config's paths are relative to
    run_dir = str(folder / tune.get_context().get_trial_id())

    def report(line: dict[str, Any]) -> None:
        # If the scheduler ends the trial, this raises, and the run saves and stops.
        if METRIC in line:
            tune.report({METRIC: line[METRIC], "run": run_dir})

    # With `local`, the run keeps to the trial's node and GPUs, even if RAY_ADDRESS is set.
    fixed = {"run.dir": run_dir, "cluster.address": "local", "wandb.group": folder.name}
    shardline.train(source, overrides | fixed, on_metrics=report, quiet=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a YAML file with validation data, or a recipe")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--cpus", type=int, default=2, help="for each trial")
    parser.add_argument("--gpus", type=int, default=0, help="for each trial")
    parser.add_argument("--dir", type=Path, default="runs/search", help="all nodes must share it")
    options = parser.parse_args()
    folder = options.dir.absolute()

    trainable = tune.with_parameters(trial, source=options.config, folder=folder, home=Path.cwd())
    results = tune.Tuner(
        tune.with_resources(trainable, {"CPU": options.cpus, "GPU": options.gpus}),
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            metric=METRIC,
            mode="max",
            num_samples=options.trials,
            scheduler=ASHAScheduler(),  # it compares the trials at their validations
            reuse_actors=True,  # so a trial also reuses the cluster of the one before
        ),
        run_config=tune.RunConfig(name=f"{folder.name}-tune", storage_path=str(folder.parent)),
    ).fit()
    best = results.get_best_result()
    assert best.metrics
    print(f"Best: {METRIC} {best.metrics[METRIC]:.4f} in {best.metrics['run']}, with {best.config}")


if __name__ == "__main__":
    main()
