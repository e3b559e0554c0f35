"""The real step of `shardline train` on 1, 2, 4 and 8 GPUs of this machine, beside its prediction.

Each worker has the same number of samples, so the step of a perfect trainer would stay the same.
"""

import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import cli, command
from benchmarks.harness.measurement import Measurement
from benchmarks.harness.report import Row, median_and_range, optional, print_table, progress
from benchmarks.speed.comparison import measure_shardline, write_data
from benchmarks.workloads import SMALL_SETTINGS, WORKLOADS, Workload

NAMES = ("dcn", "everyday", "din")
WORKERS = (1, 2, 4, 8)
SMALL_WORKERS = (1, 2)
# The graphs are captured in the first window, and the pipeline drains in the last.
WINDOWS = 5
WINDOW = 128
SMALL_WINDOW = 4
BATCHES = 16


def main() -> None:
    parser = cli.new_parser(f"{__doc__} train.batch_size is that of one worker.")
    cli.add_small(parser)
    parser.add_argument("--workload", choices=NAMES, default="dcn")
    parser.add_argument("--workers", action="append", type=int, help="by default all that fit")
    parser.add_argument("--window", type=int, help=f"steps timed together; by default {WINDOW}")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    if options.small:
        workload = workload.small().with_settings(SMALL_SETTINGS)
    window = options.window or (SMALL_WINDOW if options.small else WINDOW)
    workload = replace(workload, window=window, steps=WINDOWS * window, warm_up=1, drain=1)
    workload = workload.with_settings(["wandb.mode=disabled", *options.overrides])
    config = workload.config()

    share = config.cluster.gpus_per_worker
    room = torch.cuda.device_count() * int(1 / share)
    counts = options.workers or (SMALL_WORKERS if options.small else WORKERS[: room.bit_length()])
    if not counts:
        parser.error("there is no GPU here. --small runs on CPU workers.")
    rows = []
    notes = ["Workers share GPUs here, and the prediction is for an H100 to each."] * (share < 1)
    first_ms = None
    try:
        for workers in counts:
            measured, plan = measure(workload, workers)
            first_ms = first_ms or measured.step_ms
            rows.append(_row(workers * config.train.batch_size, measured, first_ms, plan))
            progress(" | ".join(rows[-1].values()))
    finally:
        print_table(rows, notes)


def measure(workload: Workload, workers: int) -> tuple[Measurement, dict[str, Any]]:
    """Return a run on so many workers, and what `shardline plan --json` says of it."""
    config = workload.config()
    batch_size = workers * config.train.batch_size
    workload = replace(workload, batches=BATCHES).with_settings([f"train.batch_size={batch_size}"])
    overrides = [*workload.settings, f"cluster.workers={workers}"]
    arguments = [*command.SHARDLINE, "plan", workload.recipe, *overrides, "--json"]
    planned = subprocess.run(arguments, stdout=subprocess.PIPE, check=False)
    if planned.returncode:
        raise SystemExit(planned.returncode)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        write_data(workload, data)
        pipeline = config.train.pipeline
        measured = measure_shardline(workload, data, Path(scratch, "run"), pipeline, workers)
    return measured, json.loads(planned.stdout)


def _row(batch_size: int, measured: Measurement, first_ms: float, plan: dict[str, Any]) -> Row:
    predicted = plan["step_ms"]
    return {
        "Workers": str(len(plan["workers"])),
        "ms a step (range)": median_and_range(measured.window_step_ms, ".2f"),
        "samples/s": f"{1000 * batch_size / measured.step_ms:,.0f}",
        "A worker's rate, of the first row's": f"{first_ms / measured.step_ms:.0%}",
        "Predicted, ms": optional(predicted, ".2f"),
        "Its error": optional(predicted and predicted / measured.step_ms - 1, "+.0%"),
        "Peak reserved, GB": optional(measured.reserved_gb, ".2f"),
        "Last loss": f"{measured.losses[-1]:.4f}",
    }


if __name__ == "__main__":
    main()
