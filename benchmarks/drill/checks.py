"""What the drill checks of a run's folders, and the ways in which a run can fail it."""

import json
import re
from collections.abc import Container
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

import numpy as np

from trainer.checkpoint.manifest import MANIFEST, CorruptCheckpointError, Manifest, folder_name
from trainer.checkpoint.tensor_file import read_verified
from trainer.checkpoint.whole_tensors import read_dense, read_manifest, read_table
from trainer.io import run_files
from trainer.io.folder import Folder
from trainer.io.metrics_log import read_metrics
from trainer.publishing.index import INDEX, Index, owner_of

Outcome = dict[str, np.ndarray]  # by name, all that no fault may change

_LASTING = re.compile(
    r"config\.yaml|plan\.json|metrics\.jsonl|summary\.json|lock|worker_logs/.*\.log"
    r"|generated/[^.]*\.parquet|following/(start\.json|state\.json|group-\d+\.json|deletable\.txt)"
)


class Failure(StrEnum):
    """A way in which a run fails the drill."""

    WRONG = "a wrong result"
    UNREADABLE = "an unreadable file"
    UNRECOVERED = "no recovery"
    REQUEST = "a failed request"
    PROCESS = "a process left"
    FILE = "a file left"
    UNPROVEN = "a false proof"


class DrillError(Exception):
    """A run has failed the drill."""

    def __init__(self, failure: Failure, what: str) -> None:
        super().__init__(f"{failure}: {what}")


def manifests(run: Folder, damaged: Container[str]) -> list[Manifest]:
    """Return the checkpoints that need none of the files which the drill has `damaged`."""
    folder = run / run_files.CHECKPOINTS
    names = [x for x in sorted(folder.sizes()) if x.endswith(MANIFEST) and x not in damaged]
    found = [Manifest.decode(folder.read(name), name) for name in names]
    return [x for x in found if not any(file.file in damaged for file in x.files)]


def check_checkpoints(run: Folder, damaged: Container[str]) -> None:
    """Raise unless every file that a committed manifest names matches its checksum."""
    try:
        for manifest in manifests(run, damaged):
            for file in manifest.files:
                read_verified(run / run_files.CHECKPOINTS, file)
    except (CorruptCheckpointError, OSError) as error:
        raise DrillError(Failure.UNREADABLE, str(error)) from None


def check_nothing_left(run: Folder, published: Folder, temporary: Path) -> None:
    """Raise if a finished run has left any file that nothing needs."""
    needed = {name for x in manifests(run, ()) for name in (x.name, *(f.file for f in x.files))}
    left = [
        run.path(name)
        for name in run.sizes()
        if not _LASTING.fullmatch(name)
        and name.removeprefix(f"{run_files.CHECKPOINTS}/") not in needed
    ]
    listed = {
        (kind, entry.number)
        for entry in Index.read(published).versions
        for kind in ("full", "delta")
        if getattr(entry, kind)
    }
    left += (
        published.path(name)
        for name in published.sizes()
        if name not in (INDEX, run_files.LOCK) and owner_of(name) not in listed
    )
    # The compiler's cache is meant to outlast a run.
    left += (str(x) for x in temporary.iterdir() if not x.name.startswith("torchinductor_"))
    if left:
        raise DrillError(Failure.FILE, ", ".join(left[:10]))


def outcome(run: Folder) -> Outcome:
    """Return a finished run's metrics and every tensor."""
    try:
        lines = [json.loads(line) for line in bytes(read_metrics(run)).splitlines()]
        summary = json.loads(bytes(run.read(run_files.SUMMARY)))
    except (ValueError, OSError) as error:
        raise DrillError(Failure.UNREADABLE, f"the metrics or the summary: {error}") from None
    if any(later["step"] < earlier["step"] for earlier, later in pairwise(lines)):
        raise DrillError(Failure.WRONG, "the steps in metrics.jsonl go back")
    found = {
        f"summary's {key}": np.array(json.dumps(summary.get(key)))
        for key in ("steps", "samples", "valid")
    }
    for key in ("loss", "valid/logloss"):
        found[f"history of {key}"] = np.array([(x["step"], x[key]) for x in lines if key in x])
    last = (run / run_files.CHECKPOINTS).path(folder_name(summary["steps"]))
    parts = {name: read_table(last, name) for name in read_manifest(last).tables}
    parts["dense"] = read_dense(last)
    for part, tensors in parts.items():
        found |= {f"{part} {name}": tensor.numpy() for name, tensor in tensors.items()}
    return found


def check_equal(found: Outcome, expected: Outcome) -> None:
    """Raise unless the two are equal bit for bit."""
    wrong = sorted(found.keys() ^ expected.keys())
    for name in found.keys() & expected.keys():
        ours, theirs = found[name], expected[name]
        if ours.tobytes() != theirs.tobytes():
            is_comparable = ours.shape == theirs.shape and ours.dtype.kind == "f"
            wrong.append(f"{name} (by {abs(ours - theirs).max():.1e})" if is_comparable else name)
    if wrong:
        raise DrillError(Failure.WRONG, f"unlike the reference in {', '.join(sorted(wrong))}")
