"""Time, peak RAM and peak disk of `prepare` on a generated log of 100M events."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import cli
from benchmarks.harness.command import SHARDLINE
from benchmarks.harness.report import Row, print_table, progress
from launch.prepare.request import Task

PIECE_ROWS = 1_000_000
EVENTS_A_USER = 50
EVENTS_AN_ITEM = 100
POLL_SECONDS = 0.5
COLUMNS = ("user", "item", "action", "time")  # each is named by the flag of its name


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--task", action="append", choices=get_args(Task), help="by default all")
    parser.add_argument("--dir", help="on a disk with 45 GB free; by default the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        log = Path(scratch, "events.csv")
        write_log(log, options.events)
        rows = []
        for task in options.task or reversed(get_args(Task)):
            rows.append({"`--task`": f"`{task}`"} | _measured(log, task, Path(scratch, task)))
            progress(rows[-1])
        size = log.stat().st_size
    print_table(rows, [f"The log has {options.events:,} events in {size / 1e9:.2f} GB of CSV."])


def write_log(path: Path, events: int) -> None:
    """Write events in no order, over a year. A few users and items have a large share of them."""
    random = np.random.default_rng(0)
    schema = pa.schema(dict.fromkeys(COLUMNS, pa.int64()))
    with csv.CSVWriter(path, schema) as writer:
        for start in range(0, events, PIECE_ROWS):
            rows = min(PIECE_ROWS, events - start)
            users = random.random(rows) ** 2 * (events // EVENTS_A_USER)
            items = random.random(rows) ** 3 * (events // EVENTS_AN_ITEM)
            actions = random.integers(1, 6, rows)
            times = 1_700_000_000 + random.integers(365 * 86_400, size=rows)
            columns = [users.astype(np.int64), items.astype(np.int64), actions, times]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _measured(log: Path, task: str, folder: Path) -> Row:
    """Run the command with its default memory, in a folder that is then removed."""
    arguments = ["prepare", str(log), "--task", task, "--output", str(folder / "work")]
    arguments += [f"--{name}={name}" for name in COLUMNS]
    arguments += ["--label=liked=action >= 4"] * (task == "ranking")
    began = time.perf_counter()
    disk = 0
    with subprocess.Popen([*SHARDLINE, *arguments], stdout=sys.stderr) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            disk = max(disk, _bytes_in(folder))
            time.sleep(POLL_SECONDS)
    seconds = time.perf_counter() - began
    _, status, usage = ended
    if code := os.waitstatus_to_exitcode(status):
        raise SystemExit(code)
    output = _bytes_in(folder)
    shutil.rmtree(folder)
    return {
        "Seconds": f"{seconds:.0f}",
        "CPU seconds": f"{usage.ru_utime + usage.ru_stime:.0f}",
        "Peak RSS, GB": f"{usage.ru_maxrss * 1024 / 1e9:.2f}",
        "Peak disk, GB": f"{max(disk, output) / 1e9:.1f}",
        "Output, GB": f"{output / 1e9:.1f}",
    }


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # DuckDB has just removed it
                total += Path(parent, name).stat().st_size
    return total


if __name__ == "__main__":
    main()
