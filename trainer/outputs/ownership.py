"""Tells a run's files from those of the user or of other tools that have the same names.

It goes by the files' contents. A marker file would be one more file to lose, and a user's config
can be copied into a marked folder as easily as into any other.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import yaml

from trainer.data.config import SPLITS
from trainer.data.sources.parquet import open_parquet
from trainer.data.synthetic import TRUE_LOGIT
from trainer.io.access import suppress_damage
from trainer.io.folder import Folder
from trainer.io.run_files import (
    CHECKPOINT_FILE,
    CHECKPOINTS,
    CONFIG,
    GENERATED,
    LOCK,
    METRICS,
    PLAN,
    REPORT,
    STEP_FOLDER,
    SUMMARY,
    TRACE,
    WANDB_ID,
)

GENERATED_FILES = {split: f"{GENERATED}/{split}.parquet" for split in SPLITS}

_CONFIG_SECTIONS = {
    "run",
    "data",
    "tables",
    "features",
    "storage",
    "model",
    "train",
    "optimizer",
    "cluster",
    "checkpoint",
    "wandb",
}
_SUMMARY_KEYS = {"steps", "samples", "samples_per_second", "restarts", "resumed_from"}


def is_own(folder: Folder, name: str) -> bool:
    """Return whether a file is there, and holds what Shardline writes under that name.

    A damaged file of Shardline's may not pass.
    """
    if not folder.has(name):
        return False
    if name in GENERATED_FILES.values():
        return _is_generated(folder.path(name))
    return _CHECKS[name](bytes(folder.read(name)))


def is_run(folder: Folder) -> bool:
    """Return whether a run has begun to train in this folder.

    A config and a plan are not enough, as a user may keep copies of those anywhere.
    """
    saved = {} if folder.has(CHECKPOINTS) else (folder / CHECKPOINTS).sizes()
    if any(map(CHECKPOINT_FILE.fullmatch, saved)):
        return True
    if not (is_own(folder, CONFIG) and is_own(folder, METRICS)):
        return False
    # Either sign will do: the plan is written last, and the folder may have moved since.
    written_for = yaml.safe_load(bytes(folder.read(CONFIG)))["run"].get("dir")
    return written_for == str(folder) or is_own(folder, PLAN)


def run_that_needs(file: Folder) -> Folder | None:
    """Return the folder of the run that owns this file, if any. A run's report does not count."""
    folder = file.parent
    if folder.parent.name == CHECKPOINTS and re.fullmatch(STEP_FOLDER, folder.name):
        run = folder.parent.parent
    elif f"{folder.name}/{file.name}" in GENERATED_FILES.values():
        run = folder.parent
    elif file.name in _CHECKS and file.name != REPORT:
        run = folder
    else:
        return None
    return run if is_run(run) else None


def dump_config(tree: Any) -> str:
    """Return the text of a run's `config.yaml`."""
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def _is_config(data: bytes) -> bool:
    """Recognize a run's config: it has every section, and is exactly as `dump_config` writes it."""
    try:
        tree = yaml.safe_load(data)
    except (yaml.YAMLError, ValueError):
        return False
    if not isinstance(tree, dict):
        return False
    has_sections = all(isinstance(tree.get(name), dict) for name in _CONFIG_SECTIONS)
    return has_sections and dump_config(tree).encode() == data


def _has_keys(data: bytes, keys: set[str]) -> bool:
    try:
        tree = json.loads(data)
    except ValueError:
        return False
    return isinstance(tree, dict) and keys <= tree.keys()


def _is_metrics(data: bytes) -> bool:
    keys = b'/normalized_entropy": ', b'"lr/sparse": ', b'"checkpoint/pause_seconds": '
    return not data or any(key in data for key in keys)


def _is_trace(data: bytes) -> bool:
    return data.startswith(
        b'{"displayTimeUnit": "ms", "traceEvents": [{"ph": "M", "pid": 1, "name": "process_name", '
        b'"args": {"name": "worker 0"}}'
    )


def _is_report(data: bytes) -> bool:
    return data.startswith(b"<!doctype html>") and " · Shardline</title>".encode() in data


def _is_generated(path: str) -> bool:
    with suppress_damage(ValueError), open_parquet(path) as file:
        return TRUE_LOGIT in file.schema_arrow.names
    return False


_CHECKS: dict[str, Callable[[bytes], bool]] = {
    CONFIG: _is_config,
    PLAN: lambda data: _has_keys(data, {"workers", "tables", "caches"}),
    METRICS: _is_metrics,
    SUMMARY: lambda data: _has_keys(data, _SUMMARY_KEYS),
    TRACE: _is_trace,
    REPORT: _is_report,
    # It is empty on a disk. In an object store, it has its holder's id, and may have a time.
    LOCK: lambda data: bool(re.fullmatch(rb"([0-9a-f]{32}( \d+\.\d+)?)?", data)),
    WANDB_ID: lambda data: bool(re.fullmatch(rb"[0-9a-f]{12}\n", data)),
}
