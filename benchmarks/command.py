"""Runs `shardline train` as a user would. Its own output goes to standard error."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

LOOK_SECONDS = 0.02


def started(
    recipe: str, folder: Path, overrides: list[str], **options: Any
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "launch", "train", recipe, f"run.dir={folder}", *overrides]
    options.setdefault("stdout", sys.stderr)
    return subprocess.Popen(command, **options)


def metrics(folder: Path, having: str = "step") -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, whole_lines) if having in line]


def worker_of(driver: int) -> psutil.Process | None:
    children = psutil.Process(driver).children(recursive=True)
    return next((child for child in children if child.name().startswith("ray::Worker")), None)


def train(recipe: str, folder: Path, overrides: list[str]) -> list[dict[str, Any]]:
    """Return the run's lines of metrics."""
    watch(started(recipe, folder, overrides))
    return metrics(folder)


def watch(process: subprocess.Popen[bytes], *signs: Callable[[], object]) -> list[float]:
    """Wait for its end, and return after how many seconds each sign first showed, in turn."""
    began = time.perf_counter()
    seen = []
    for sign in signs:
        while not sign() and process.poll() is None:
            time.sleep(LOOK_SECONDS)
        seen.append(time.perf_counter() - began)
    if code := process.wait():
        raise SystemExit(code)
    return seen
