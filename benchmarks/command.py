"""Runs `shardline train` as a user would. Its own output goes to standard error."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def started(
    recipe: str, folder: Path, overrides: list[str], **options: Any
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "launch", "train", recipe, f"run.dir={folder}", *overrides]
    options.setdefault("stdout", sys.stderr)
    return subprocess.Popen(command, **options)


def metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def train(recipe: str, folder: Path, overrides: list[str]) -> list[dict[str, Any]]:
    """Return the run's lines of metrics."""
    if code := started(recipe, folder, overrides).wait():
        raise SystemExit(code)
    return metrics(folder)
