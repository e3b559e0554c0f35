"""The names in a run's folder."""

import re

CONFIG = "config.yaml"
PLAN = "plan.json"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
TRACE = "trace.json"
REPORT = "report.html"
LOCK = "lock"
WANDB_ID = "wandb_id"

CHECKPOINTS = "checkpoints"
GENERATED = "generated"
CACHE = "cache"

# All but `cache/`, in which a user may keep data.
NAMES = {CONFIG, PLAN, METRICS, SUMMARY, TRACE, REPORT, LOCK, WANDB_ID}
NAMES |= {CHECKPOINTS, GENERATED, "wandb"}

PARTIAL_SUFFIX = r"\.[0-9a-f]{8}\.partial"  # matches what a file's name gains while it is written

# Names under `checkpoints/`. Other tools write step-N/model.safetensors, so these are exact.
STEP_FOLDER = r"step-\d{12}"
_TENSORS = r"[0-9a-f]{8}-\d+-(dense|random|rows\d+)\.safetensors"
_MANIFEST = r"manifest\.json"
# A name of the first kind tells that Shardline has written the file. A manifest's does not.
CHECKPOINT_FILE = re.compile(
    rf"{STEP_FOLDER}/({_TENSORS}|({_TENSORS}|{_MANIFEST}){PARTIAL_SUFFIX})"
)
CHECKPOINT_MANIFEST = re.compile(rf"{STEP_FOLDER}/{_MANIFEST}")


def probe_name(token: str) -> str:
    """The name is hidden, so that a probe left by a killed run is never read as data."""
    return f".shardline-probe-{token}"
