"""Runs `shardline train` as a user would."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def train(recipe: str, folder: Path, overrides: list[str]) -> list[dict[str, Any]]:
    """Return the run's lines of metrics. Its own output goes to standard error."""
    command = [sys.executable, "-m", "launch", "train", recipe, f"run.dir={folder}", *overrides]
    subprocess.run(command, stdout=sys.stderr, check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
