"""How long `shardline.train` takes to start a small run, on a new cluster and on a reused one."""

import tempfile
import time
from typing import Any

import shardline
from benchmarks.harness.cli import new_parser
from benchmarks.harness.report import median_and_range, print_table, progress

SMALL = {"data.generate.train_rows": 20_000, "wandb.mode": "disabled", "train.log_every_steps": 1}


def timed_run(overrides: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds from the call until its first step is reported, and until it returns."""
    reported = []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        shardline.train(
            "quickstart",
            SMALL | overrides | {"run.dir": folder},
            on_metrics=lambda _: reported.append(time.perf_counter()),
            quiet=True,
        )
        return reported[0] - began, time.perf_counter() - began


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--runs", type=int, default=5, help="on the reused cluster")
    options = parser.parse_args()
    overrides = dict(text.split("=", 1) for text in options.overrides)
    times = []
    for n in range(options.runs + 1):
        times.append(timed_run(overrides))
        progress(f"Run {n}: {times[-1][0]:.1f} s")
    rows = []
    for name, runs in (("new", times[:1]), ("reused", times[1:])):
        first, whole = (median_and_range(column, ".1f") for column in zip(*runs, strict=True))
        rows.append({"Cluster": name, "To the first step, s": first, "Whole run, s": whole})
    print_table(rows)


if __name__ == "__main__":
    main()
