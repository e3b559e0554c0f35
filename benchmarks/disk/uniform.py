"""A 1 TB table on a CPU, on uniform ids: its start, its RAM, and its misses beside the disk's."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import linear_regression, median
from typing import Any

import psutil
import yaml

from benchmarks.disk.reads import ReadRates, read_rates, write_random
from benchmarks.harness import cli, command
from benchmarks.harness.report import median_and_range, print_figures
from trainer.embeddings.storage.disk.aio import PAGE
from trainer.embeddings.storage.disk.index import BYTES_PER_KEY

ROWS = 2_000_000_000
BASELINE_ROWS = 1000  # of the run whose RAM is subtracted
DIM = 128
BATCH = 1024
BAG_LENGTH = 32
WINDOW = 8  # steps that are timed together
TIMED_WINDOWS = 8
ROW_BYTES = 4 * (DIM + 1)  # with its optimizer state
BUFFER_GB = 0.02  # for saves


@dataclass(frozen=True)
class DiskRun:
    """What one run logged, and its worker's RAM in bytes."""

    lines: list[command.MetricsLine]  # one for each window
    first_report_seconds: float  # from the command's start
    peak_ram: int
    peak_ram_by_step: dict[int, int]  # the peak so far, at the steps that were seen being logged


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--dir", help="a folder on the disk to measure")
    parser.add_argument("--host-gb", type=float, default=0.5)
    parser.add_argument("--batches", type=int, default=160, help="in an epoch")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        folder = Path(scratch)
        large = _train(_recipe(ROWS, options.batches, options.host_gb, folder), folder / "large")
        write_random(folder / "pages", int(1e9 * large.lines[-1]["tiers/disk_gb"]))
        disk = read_rates(folder / "pages")
        small_recipe = _recipe(BASELINE_ROWS, options.batches, options.host_gb, folder)
        baseline = _train(small_recipe, folder / "small")

    first_report = f"{large.first_report_seconds:.0f} s"
    print_figures(
        {f"From the command's start to step {WINDOW}": first_report}
        | _memory_figures(large, baseline, options.batches, options.host_gb * 1e9)
        | _speed_figures(large, disk)
    )


def _memory_figures(
    large: DiskRun, baseline: DiskRun, batches: int, budget: float
) -> dict[str, str]:
    stored = large.lines[-1]["tiers/disk_stored_rows"]
    extra = large.peak_ram - baseline.peak_ram
    allowed = budget + BUFFER_GB * 1e9 + BYTES_PER_KEY * stored
    figures = {
        "Rows stored": f"{stored:,}, {stored * ROW_BYTES / budget:.1f} times the host budget",
        "Peak RAM": f"{large.peak_ram / 1e6:,.0f} MB",
        f"Beyond that with a table of {BASELINE_ROWS:,} rows": f"{extra / 1e6:,.0f} MB",
        f"Allowed: the budget, the save's buffer and {BYTES_PER_KEY} bytes a row": (
            f"{allowed / 1e6:,.0f} MB"
        ),
    }
    growth = _ram_per_stored_row(large, batches, budget)
    if growth is not None:
        figures["Growth for each row stored, once the caches are full"] = f"{growth:.0f} bytes"
    return figures


def _speed_figures(large: DiskRun, disk: ReadRates) -> dict[str, str]:
    timed = large.lines[-TIMED_WINDOWS - 1 : -1]  # the last window gains from the pipeline's drain
    seconds = [WINDOW * BATCH / line["samples_per_second"] for line in timed]
    rows_read = [line["tiers/disk_rows_read"] for line in timed]
    rates = [rows / duration for rows, duration in zip(rows_read, seconds, strict=True)]
    pages = sum(line["tiers/disk_bytes_read"] for line in timed) / PAGE
    return {
        "A step": f"{1000 * median(seconds) / WINDOW:.0f} ms",
        "Rows from disk a second (range)": median_and_range(rates, ",.0f"),
        "Pages read for each": f"{pages / sum(rows_read):.2f}",
        f"Reads a second, by {disk.method} (range)": median_and_range(disk.rates, ",.0f"),
        "Shardline's rows as a share of those": f"{median(rates) / median(disk.rates):.0%}",
    }


def _recipe(rows: int, batches: int, host_gb: float, folder: Path) -> dict[str, Any]:
    """Ids are uniform, so nearly each is a new row in the first epoch, and a read in the second."""
    return {
        "data": {
            "generate": {
                "train_rows": batches * BATCH,
                "exponent": 1e-6,
                "columns": {"id": {"values": rows, "length": BAG_LENGTH}},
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


def _train(recipe: dict[str, Any], folder: Path) -> DiskRun:
    """Run `shardline train`, and follow its worker's RAM meanwhile."""
    folder.mkdir()
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    start = time.monotonic()
    first_report_seconds = 0.0
    peak = 0
    peak_by_step = dict[int, int]()
    with command.start(str(folder / "recipe.yaml"), folder, []) as process:
        while process.poll() is None:
            peak = max(peak, _worker_peak_ram(process.pid))
            if lines := command.metrics(folder, "loss"):
                first_report_seconds = first_report_seconds or time.monotonic() - start
                peak_by_step.setdefault(lines[-1]["step"], peak)
            time.sleep(0.5)
    command.wait(process)
    return DiskRun(command.metrics(folder, "loss"), first_report_seconds, peak, peak_by_step)


def _ram_per_stored_row(run: DiskRun, batches: int, budget: float) -> float | None:
    """Return the slope of peak RAM over the rows stored, from full caches to the first epoch's end.

    The difference of two runs' peaks would not do: their fixed costs differ by tens of MB, and by
    far more if one has more data to shuffle.
    """
    # The worker is ahead of its reports, and the second epoch's reads fill their buffers.
    last_step = batches - 2 * WINDOW
    stored_rows = []
    peaks = []
    for line in run.lines:
        step = line["step"]
        stored = line["tiers/disk_stored_rows"]
        if step <= last_step and step in run.peak_ram_by_step and stored * ROW_BYTES > budget:
            stored_rows.append(stored)
            peaks.append(run.peak_ram_by_step[step])
    return linear_regression(stored_rows, peaks).slope if len(peaks) > 1 else None


def _worker_peak_ram(driver_pid: int) -> int:
    """Return the kernel's own high-water mark, which misses no spike, or 0 with no worker."""
    try:
        if worker := command.worker_of(driver_pid):
            status = Path(f"/proc/{worker.pid}/status").read_text()
            return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    except (psutil.Error, OSError, IndexError):
        pass  # it has just ended
    return 0


if __name__ == "__main__":
    main()
