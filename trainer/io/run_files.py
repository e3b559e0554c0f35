"""The names of the files and subfolders in a run's folder, and patterns that match them."""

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
WORKER_LOGS = "worker_logs"
FOLLOWING = "following"

# Every top-level name of a run but `cache/`, in which a user may keep data.
NAMES = {CONFIG, PLAN, METRICS, SUMMARY, TRACE, REPORT, LOCK, WANDB_ID}
NAMES |= {CHECKPOINTS, GENERATED, WORKER_LOGS, FOLLOWING, "wandb"}

PARTIAL_SUFFIX = r"\.[0-9a-f]{8}\.partial"  # matches what a file's name gains while it is written

# Names under `checkpoints/`. Other tools write step-N/model.safetensors, so these are exact.
STEP_FOLDER = r"step-\d{12}"
_SAVED = r"[0-9a-f]{8}-(\d+-(dense|random|rows\d+)\.safetensors|catalogue\.parquet)"
_MANIFEST = r"manifest\.json"
# Only Shardline writes a name that matches `CHECKPOINT_FILE`. A manifest may be another tool's.
CHECKPOINT_FILE = re.compile(rf"{STEP_FOLDER}/({_SAVED}|({_SAVED}|{_MANIFEST}){PARTIAL_SUFFIX})")
CHECKPOINT_MANIFEST = re.compile(rf"{STEP_FOLDER}/{_MANIFEST}")

WORKER_LOG = re.compile(r"step-\d+-worker-\d+-[0-9a-f]{8}\.log")

# These names are hidden, so that what a killed run has left is never read as data.
HOLDER_FILE = re.compile(r"\.shardline-holder-[0-9a-f]{32}-(alive|[0-9a-f]{32})")
METRICS_PART = re.compile(r"\.shardline-metrics-(\d{15})")
# What a kill can leave, in the run's folder or one of these subfolders, outside of checkpoints.
UNFINISHED_IN = (GENERATED, WORKER_LOGS, FOLLOWING)
_WRITTEN = "|".join(map(re.escape, [CONFIG, PLAN, METRICS, SUMMARY, TRACE, WANDB_ID]))
UNFINISHED = re.compile(
    rf"({_WRITTEN}|({'|'.join(UNFINISHED_IN)})/[^/]+){PARTIAL_SUFFIX}"
    rf"|\.shardline-probe-[0-9a-f]{{32}}({PARTIAL_SUFFIX})?"
)


def probe_name(token: str) -> str:
    """Return the name of the file by which workers check that they share the run's folder."""
    return f".shardline-probe-{token}"


def holder_file(holder: str, kind: str = "alive") -> str:
    """Return the name of a lease holder's renewal file or, given an id as `kind`, of an upload."""
    return f".shardline-holder-{holder}-{kind}"


def metrics_part(start: int) -> str:
    """Return the name of the part of a remote metrics log that starts at this byte offset."""
    return f".shardline-metrics-{start:015}"
