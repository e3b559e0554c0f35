"""A 1 TB table on a CPU: its start-up, its memory, and its misses beside the disk's own rate.

python -m benchmarks.disk [--dir FOLDER]    (needs fio)
"""

import argparse
import json
import subprocess
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import linear_regression, median
from typing import Any, NamedTuple

import psutil
import yaml

from benchmarks import command

ROWS = 2_000_000_000
DIM = 128
BATCH = 1024
BAG = 32
WINDOW = 8
TIMED_WINDOWS = 8
FIO_SECONDS = 3
DEPTHS = (32, 128, 512)
ROW_BYTES, INDEX_BYTES = 4 * (DIM + 1), 35  # with its state; and what the docs allow for each
BUFFER_GB = 0.02


class Run(NamedTuple):
    lines: list[dict[str, Any]]  # of metrics
    first_report: float  # seconds from the command's start
    peak: int  # of the worker's RAM
    peaks: dict[int, int]  # so far, at the steps whose reports were seen as they came


def recipe(rows: int, batches: int, host_gb: float, folder: Path) -> dict[str, Any]:
    """Ids are uniform, so nearly every one is a new row at first, and then a read from disk."""
    column = {"values": rows, "length": BAG}
    return {
        "data": {
            "generate": {
                "train_rows": batches * BATCH,
                "exponent": 1e-6,
                "columns": {"id": column},
            },
            "label": "label",
        },
        "tables": {"table": {"rows": rows, "dim": DIM, "ids": "direct"}},
        "features": {"id": {"table": "table"}},
        "storage": {"dir": str(folder), "host_gb": host_gb},
        "train": {
            "batch_size": BATCH,
            "epochs": 2,
            "max_steps": batches + WINDOW * (TIMED_WINDOWS + 2),
            "log_every_steps": WINDOW,
        },
        "checkpoint": {"buffer_gb": BUFFER_GB},
        "cluster": {"device": "cpu"},
        "wandb": {"mode": "disabled"},
    }


def run(settings: dict[str, Any], folder: Path) -> Run:
    folder.mkdir()
    (folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    start = time.monotonic()
    first_report = 0.0
    peak = 0
    peaks = dict[int, int]()
    with command.started(str(folder / "recipe.yaml"), folder, []) as process:
        while process.poll() is None:
            peak = max(peak, _peak_of_worker(process.pid))
            if lines := command.metrics(folder, "loss"):
                first_report = first_report or time.monotonic() - start
                peaks.setdefault(lines[-1]["step"], peak)
            time.sleep(0.5)
    if process.returncode:
        raise SystemExit(process.returncode)
    return Run(command.metrics(folder, "loss"), first_report, peak, peaks)


def bytes_a_row(measured: Run, batches: int, budget: float) -> float | None:
    """Return the slope of the peak over the stored rows, from full caches to the first epoch's end.

    Two runs' peaks would not do: their fixed costs differ by tens of MB, and by far more if one has
    more data to shuffle.
    """
    # The worker is ahead of its reports, and the second epoch's reads fill their buffers.
    last = batches - 2 * WINDOW
    filling = [
        (stored, measured.peaks[line["step"]])
        for line in measured.lines
        if line["step"] <= last and line["step"] in measured.peaks
        if (stored := line["tiers/disk_stored_rows"]) * ROW_BYTES > budget
    ]
    return linear_regression(*zip(*filling, strict=True)).slope if len(filling) > 1 else None


def _peak_of_worker(driver: int) -> int:
    """The kernel's own high-water mark, which misses no spike."""
    try:
        if worker := command.worker_of(driver):
            status = Path(f"/proc/{worker.pid}/status").read_text()
            return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    except (psutil.Error, OSError, IndexError):
        pass  # it has just ended
    return 0


def random_reads(folder: Path, size: int) -> list[float]:
    """Return fio's rates at its best setting, for direct 4 KiB reads in a file of this size."""

    def rate(setting: tuple[int, int]) -> float:
        jobs, depth = setting
        options = {
            "filename": folder / "fio",
            "size": size,
            "rw": "randread",
            "bs": "4k",
            "direct": 1,
            "ioengine": "libaio",
            "numjobs": jobs,
            "iodepth": depth,
            "iodepth_batch_submit": depth // 2,
            "iodepth_batch_complete_max": depth // 2,
            "group_reporting": 1,
            "time_based": 1,
            "runtime": FIO_SECONDS,
            "output-format": "json",
        }
        job = ["fio", "--name=reads", *(f"--{key}={value}" for key, value in options.items())]
        return float(json.loads(subprocess.check_output(job))["jobs"][0]["read"]["iops"])

    best = max(product((1, 4), DEPTHS), key=rate)
    return [rate(best) for _ in range(TIMED_WINDOWS)]


def _spread(rates: list[float]) -> str:
    return f"{median(rates):,.0f} a second ({min(rates):,.0f} to {max(rates):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="a folder on the disk to measure")
    parser.add_argument("--host-gb", type=float, default=0.5)
    parser.add_argument("--batches", type=int, default=160)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        folder = Path(scratch)
        settings = recipe(ROWS, options.batches, options.host_gb, folder)
        lines, first_report, peak, _ = large = run(settings, folder / "large")
        disk_rates = random_reads(folder, int(1e9 * lines[-1]["tiers/disk_gb"]))
        bare = run(recipe(1000, options.batches, options.host_gb, folder), folder / "small").peak

    # The last window gains from the pipeline's drain.
    timed = lines[-TIMED_WINDOWS - 1 : -1]
    stored = lines[-1]["tiers/disk_stored_rows"]
    seconds = [WINDOW * BATCH / line["samples_per_second"] for line in timed]
    rates = [x["tiers/disk_rows_read"] / s for x, s in zip(timed, seconds, strict=True)]
    pages = sum(x["tiers/disk_bytes_read"] for x in timed) / 4096
    extra = peak - bare
    budget = options.host_gb * 1e9
    allowed = budget + BUFFER_GB * 1e9 + INDEX_BYTES * stored
    print(f"First report, after {WINDOW} steps: {first_report:.0f} s from the command's start")
    print(f"Stored: {stored:,} rows, {stored * ROW_BYTES / budget:.1f} times the host budget")
    print(f"Peak RAM: {peak / 1e6:,.0f} MB, and {bare / 1e6:,.0f} MB with a table of 1,000 rows")
    print(f"  {extra / 1e6:,.0f} MB more, of {allowed / 1e6:,.0f} MB allowed:", end=" ")
    print(f"the budget, the save's buffer and {INDEX_BYTES} bytes a row")
    if (slope := bytes_a_row(large, options.batches, budget)) is not None:
        print(f"  once the caches were full, it grew by {slope:.0f} bytes for each row stored")
    print(f"Step: {1000 * median(seconds) / WINDOW:.0f} ms")
    print(f"Rows from disk: {_spread(rates)}")
    print(f"  {pages / sum(x['tiers/disk_rows_read'] for x in timed):.2f} pages read for each")
    print(f"fio's reads: {_spread(disk_rates)}; ours is {median(rates) / median(disk_rates):.0%}")


if __name__ == "__main__":
    main()
