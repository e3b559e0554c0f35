"""Runs `shardline train` in a process of its own, as a user would, and reads its metrics."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

SHARDLINE = (sys.executable, "-m", "launch")
POLL_SECONDS = 0.02

MetricsLine = dict[str, Any]  # one line of metrics.jsonl


def start(
    recipe: str, folder: Path | str, overrides: list[str], **popen_options: Any
) -> subprocess.Popen[bytes]:
    """Start a run in `folder`. Its output goes to standard error, apart from the results."""
    arguments = [*SHARDLINE, "train", recipe, f"run.dir={folder}", *overrides]
    popen_options.setdefault("stdout", sys.stderr)
    return subprocess.Popen(arguments, **popen_options)


def wait(process: subprocess.Popen[bytes], *milestones: Callable[[], object]) -> list[float]:
    """Wait for a run to end, and exit if it fails.

    Return the seconds from this call until each milestone, in turn, first returned a true value.
    """
    began = time.perf_counter()
    seconds = []
    for is_reached in milestones:
        while not is_reached() and process.poll() is None:
            time.sleep(POLL_SECONDS)
        seconds.append(time.perf_counter() - began)
    if code := process.wait():
        raise SystemExit(code)
    return seconds


def train(recipe: str, folder: Path, overrides: list[str]) -> list[MetricsLine]:
    """Train to the end, and return the run's metrics."""
    wait(start(recipe, folder, overrides))
    return metrics(folder)


def metrics(folder: Path, having: str = "step") -> list[MetricsLine]:
    """Return the lines that a run has logged so far with the key `having`."""
    path = folder / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, whole_lines) if having in line]


def worker_of(driver_pid: int) -> psutil.Process | None:
    """Return the process of one of the driver's workers, if any has started."""
    children = psutil.Process(driver_pid).children(recursive=True)
    return next((child for child in children if child.name().startswith("ray::Worker")), None)


def kill(process: subprocess.Popen[bytes]) -> None:
    """End a run and all its processes at once, with no save."""
    with suppress(psutil.NoSuchProcess):
        driver = psutil.Process(process.pid)
        members = [driver, *driver.children(recursive=True)]
        # All stop before any dies, or the last ones would have time to report the first.
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    end(member)
    process.wait()
