"""How a log trains when its files are sorted, beside the same rows shuffled beforehand."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import cli, command
from benchmarks.harness.batches import splits_of, training_loader
from benchmarks.harness.report import Row, print_table, progress
from trainer.config import Config

USERS = 20_000
ITEMS = 3000
TEST_ROWS = 200_000
MIX_BATCH = 8192
SHUFFLED = "shuffled beforehand"

# Each gives a log's files.
ORDERS: dict[str, Callable[[pa.Table], list[pa.Table]]] = {
    SHUFFLED: lambda log: [log],
    "a file for each class": lambda log: [
        log.filter(log["clicked"].to_numpy() == label) for label in (1, 0)
    ],
    "sorted by label": lambda log: [log.sort_by("clicked")],
    "sorted by user": lambda log: [log.sort_by("user")],
    "sorted by item": lambda log: [log.sort_by("item")],
}


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--mix", action="store_true", help="measure the batches, with no training")
    options = parser.parse_args()
    log = _draw(options.rows, seed=1)
    table = []
    with tempfile.TemporaryDirectory() as shared:
        for order, arrange in ORDERS.items():
            with tempfile.TemporaryDirectory() as scratch:
                (data := Path(scratch, "log")).mkdir()
                for n, rows in enumerate(arrange(log)):
                    pq.write_table(rows, data / f"{n}.parquet")
                if options.mix:
                    cells = _mix(data)
                else:
                    cells = _quality(data, Path(shared), options.overrides)
            table.append({"Files": order} | cells)
            progress(table[-1])
    print_table(table)


def _draw(rows: int, seed: int) -> pa.Table:
    """Return a log in which about 4% of the rows are clicks, by their user and their item."""
    world = np.random.default_rng(0)
    random = np.random.default_rng(seed)
    user, item = ((n * random.random(rows) ** 2).astype(np.int32) for n in (USERS, ITEMS))
    logit = world.normal(0, 0.8, USERS)[user] + world.normal(0, 0.8, ITEMS)[item] - 3.9
    clicked = random.random(rows) < 1 / (1 + np.exp(-logit))
    return pa.table({"user": user, "item": item, "clicked": clicked.astype(np.int8)})


def _quality(data: Path, shared: Path, overrides: list[str]) -> Row:
    """Train with the config that `init` gives the first order, and evaluate on fresh rows."""
    config = shared / "config.yaml"
    test = shared / "fresh.parquet"
    if not config.exists():
        init = ["init", str(data), "--label", "clicked", "--output", str(config)]
        subprocess.run([*command.SHARDLINE, *init], stdout=sys.stderr, check=True)
        pq.write_table(_draw(TEST_ROWS, seed=2), test)
    run = data.with_name("run")
    settings = [f"data.train={data}", f"data.test={test}", "wandb.mode=disabled", *overrides]
    command.train(str(config), run, settings)
    summary = json.loads((run / "summary.json").read_text())
    return {
        "AUC": f"{summary['test']['auc']:.4f}",
        "Log loss": f"{summary['test']['logloss']:.4f}",
        "Calibration": f"{summary['test']['calibration']:.3f}",
        "AUC on its held-out rows": f"{summary['valid']['auc']:.4f}",
    }


def _mix(data: Path) -> Row:
    """Measure one epoch's batches. Rows at random would give a spread of 1."""
    config = Config.model_validate(
        {
            "data": {"train": str(data), "label": "clicked"},
            "tables": {
                name: {"rows": USERS, "dim": 4, "ids": "direct"} for name in ("user", "item")
            },
            "features": {name: {"table": name} for name in ("user", "item")},
            "train": {"batch_size": MIX_BATCH},
        }
    )
    began = time.perf_counter()
    splits = splits_of(config, data.with_name("cache"))
    seconds = time.perf_counter() - began
    rates = []
    distinct = []
    for batch in training_loader(splits).epoch(0):
        if batch.real == MIX_BATCH:
            rates.append(batch.labels.numpy().mean())
            distinct.append([np.count_nonzero(np.bincount(x)) for x in batch.ids.view(2, -1)])
    by_chance = np.sqrt(np.mean(rates) * (1 - np.mean(rates)) / MIX_BATCH)
    users, items = np.mean(distinct, axis=0)
    return {
        "Spread of a batch's click rate": f"{np.std(rates) / by_chance:.2f}",
        "Users in a batch": f"{users:,.0f}",
        "Items in a batch": f"{items:,.0f}",
        "Seconds before training": f"{seconds:.1f}",
    }


if __name__ == "__main__":
    main()
