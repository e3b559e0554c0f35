"""What the drill checks of a run's folder, and the faults that it can find."""

import json
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.harness import command
from trainer.checkpoint.manifest import (
    MANIFEST,
    CorruptCheckpointError,
    Manifest,
    checksum,
    folder_name,
)
from trainer.checkpoint.whole_tensors import read_dense, read_manifest, read_table
from trainer.io.folder import Folder


class Fault(Enum):
    """A way in which a run fails the drill, with its heading in the results."""

    WRONG = "Wrong results"
    UNREADABLE = "Unreadable runs"
    UNRECOVERED = "Runs that did not recover"
    LINGERING = "Runs that left processes"
    UNPROVEN = "Kills without proof"


class DrillError(Exception):
    """A run has failed the drill. The message says what happened."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


def check_checkpoints(run_folder: Path) -> None:
    """Raise unless every file that a committed manifest names matches its checksum."""
    checkpoints = Folder(run_folder / "checkpoints")
    try:
        manifests = [name for name in checkpoints.sizes() if name.endswith(MANIFEST)]
        for name in manifests:
            for file in Manifest.decode(checkpoints.read(name), name).files:
                if checksum(checkpoints.read(file.file)) != file.checksum:
                    raise CorruptCheckpointError(file.file, "does not match its checksum")
    except (CorruptCheckpointError, OSError) as error:
        raise DrillError(Fault.UNREADABLE, str(error)) from None


def outcome(run_folder: Path) -> dict[str, Any]:
    """Return by name what no kill may change of a finished run: its metrics and every tensor."""
    try:
        lines = command.metrics(run_folder)
        summary = json.loads((run_folder / "summary.json").read_text())
    except (ValueError, OSError) as error:
        raise DrillError(Fault.UNREADABLE, f"the metrics or the summary: {error}") from None
    if any(later["step"] < earlier["step"] for earlier, later in pairwise(lines)):
        raise DrillError(Fault.WRONG, "the steps in metrics.jsonl go back")
    found = {f"summary's {key}": summary.get(key) for key in ("steps", "samples", "valid")}
    for key in ("loss", "valid/logloss"):
        found[f"history of {key}"] = [(line["step"], line[key]) for line in lines if key in line]
    last = run_folder / "checkpoints" / folder_name(summary["steps"])
    parts = {name: read_table(last, name) for name in read_manifest(last).tables}
    parts["dense"] = read_dense(last)
    for part, tensors in parts.items():
        found |= {f"{part} {name}": tensor.numpy().tobytes() for name, tensor in tensors.items()}
    return found
