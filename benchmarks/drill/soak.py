"""Feeds a followed, publishing run and its server for long, and checks that nothing grows.

After a warm-up, the time is cut into an early, a middle and a late part. A figure is flat if its
median in the late part is within a tolerance of that in the early part.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import median

import psutil
import yaml

from benchmarks.drill import stream
from benchmarks.harness import cli, command
from benchmarks.harness.report import Row, print_table, progress
from benchmarks.serving.days import deliver
from benchmarks.serving.process import Server, serving, wait_for
from trainer.data.following.journal import DELETABLE
from trainer.io import run_files

FILE_SECONDS = 4
WARM_UP_SHARE = 0.25
SETTINGS = [
    "checkpoint.every_steps=20",
    "publish.every_seconds=60",  # and whenever the data runs out, which is after each file
    "data.follow.poll_seconds=0.5",
    "data.follow.late_hours=0.02",
]
# What a figure may gain, by its unit: a share of its early value, and an amount beyond that.
TOLERANCES = {"RSS, MB": (0.01, 2), "handles": (0, 2), "threads": (0, 2), "disk, MB": (0.1, 0.1)}
# This log grows by design, until the run thins it out.
METRICS = f"run/{run_files.METRICS}: disk, MB"
METRICS_MB = 2**25 / 1e6

Sample = dict[str, float]  # by "what: unit"


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--samples", type=Path, help="a file that gets each sample, as JSON lines")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-") as scratch:
        samples, notes = _soak(Path(scratch), options.minutes, options.overrides, options.samples)
    rows = trends(samples)
    print_table(rows, notes)
    sys.exit(any(row["Flat"] == "no" for row in rows))


def trends(samples: list[Sample]) -> list[Row]:
    """Return each figure's median in the three parts after the warm-up, and whether it is flat."""
    warm = samples[int(WARM_UP_SHARE * len(samples)) :]
    third = len(warm) // 3
    if not third:
        raise SystemExit("The soak is too short to show a trend.")
    rows = []
    for name in sorted({name for sample in warm for name in sample}):
        parts = warm[:third], warm[third:-third], warm[-third:]
        early, middle, late = (median(x.get(name, 0) for x in part) for part in parts)
        share, amount = TOLERANCES[name.rpartition(": ")[2]]
        limit = METRICS_MB if name == METRICS else early * (1 + share) + amount
        cells = {"Early": f"{early:.4g}", "Middle": f"{middle:.4g}", "Late": f"{late:.4g}"}
        flat = "no" if late > limit else "bounded" if name == METRICS else "yes"
        rows.append({"Figure": name, **cells, "Flat": flat})
    return rows


def _soak(
    home: Path, minutes: float, overrides: list[str], record: Path | None
) -> tuple[list[Sample], list[str]]:
    """Return a sample for each file, and notes on the work that was done."""
    recipe = home / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(stream.recipe(), sort_keys=False))
    (home / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(home / "tmp")}
    settings = [f"data.train={home}/inbox", f"publish.dir={home}/model", *SETTINGS, *overrides]
    run = command.start(str(recipe), home / "run", settings, env=environment)
    request = stream.probe(1).slice(0, stream.REQUEST_ROWS).to_pydict()
    samples = []
    try:
        with serving(home / "model", env=environment) as server, stream.Client(request) as client:
            client.server = server
            _feed(0, home, run, server)
            ends_at = time.monotonic() + 60 * minutes
            for number in count(1):
                next_at = time.monotonic() + FILE_SECONDS
                _feed(number, home, run, server)
                time.sleep(max(next_at - time.monotonic(), 0))
                samples.append(_usage(run.pid, server.process.pid) | _disk_use(home))
                if record:
                    with record.open("a") as file:
                        file.write(json.dumps(samples[-1]) + "\n")
                if time.monotonic() > ends_at:
                    break
    finally:
        command.kill(run)
    lines = command.metrics(home / "run", "loss")
    evicted = sum(x.get(f"tables/{name}/evicted", 0) for x in lines for name in ("user", "item"))
    if client.failures or lines[-1]["restarts"] or not evicted:
        progress(f"{lines[-1]['restarts']} restarts, {evicted} evictions: {client.failures[:3]}")
        raise SystemExit("A soak must evict, with no restart and no failed request.")
    work = f"{number + 1:,} files, {client.replies[-1].version:,} versions, {evicted:,} evictions"
    return samples, [f"{minutes:g} minutes: {work}, {len(client.replies):,} requests"]


def _feed(number: int, home: Path, run: subprocess.Popen[bytes], server: Server) -> None:
    """Deliver a file and wait until it is served. Delete old files, as the guide has users do."""
    deliver(stream.file_rows(number), home / "inbox", number)
    step = (number + 1) * stream.FILE_STEPS
    wait_for(f"step {step} to be served", run, lambda: server.step() == step, poll_seconds=0.5)
    with suppress(FileNotFoundError):
        for path in (home / "run" / run_files.FOLLOWING / DELETABLE).read_text().splitlines():
            Path(path).unlink(missing_ok=True)


def _usage(driver: int, server: int) -> Sample:
    """Return the memory, handles and threads of the processes, added up by their role."""
    roles = {psutil.Process(driver): "driver", psutil.Process(server): "server"}
    usage: Sample = Counter()  # type: ignore[assignment]
    for process in [*roles, *(x for root in roles for x in root.children(recursive=True))]:
        with suppress(psutil.NoSuchProcess), process.oneshot():
            # An actor's name ends with the method that it is in.
            role = roles.get(process) or process.name().partition(".")[0]
            usage[f"{role}: RSS, MB"] += process.memory_info().rss / 1e6
            usage[f"{role}: handles"] += process.num_fds()
            usage[f"{role}: threads"] += process.num_threads()
    return usage


def _disk_use(home: Path) -> Sample:
    """Return the size of each folder, and of each part of the run's. A folder counts as a block."""
    sizes: Sample = Counter()  # type: ignore[assignment]
    for folder, subfolders, files in os.walk(home):
        for path in (Path(folder, name) for name in subfolders + files):
            top, *rest = path.relative_to(home).parts
            part = f"{top}/{rest[0]}" if top == "run" and rest else top
            with suppress(FileNotFoundError):
                sizes[f"{part}: disk, MB"] += path.lstat().st_size / 1e6
    return sizes


if __name__ == "__main__":
    main()
