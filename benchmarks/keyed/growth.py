"""A keyed table that grows: its step beside a hashed table's, its pauses and its memory."""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks.harness import cli, command
from benchmarks.harness.report import Row, optional, print_table, progress

BATCH = 8192
DIM = 16
WARM_UP_STEPS = 10
TABLES = ("hashed", "device", "host", "disk")  # the last three are keyed, in those tiers


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--ids", type=int, action="append", help="by default 2M, and then 20M")
    parser.add_argument("--table", action="append", choices=TABLES, help="by default all")
    options = parser.parse_args()
    rows = []
    for ids in options.ids or (2_000_000, 20_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            data = _write_ids(Path(scratch), ids)
            for name in options.table or TABLES:
                keyed = {"storage": name, "cache_rows": 10**5}
                table = {"rows": ids} if name == "hashed" else keyed
                figures = _measure(data, table, options.overrides)
                rows.append({"Ids": f"{ids:,}", "Table": name} | figures)
                progress(rows[-1])
    print_table(rows)


def _write_ids(folder: Path, count: int) -> Path:
    """Write samples that each have another random 64-bit id."""
    rng = np.random.default_rng(0)
    ids = rng.integers(-(2**63), 2**63, count)
    samples = pa.table({"id": ids, "label": rng.integers(2, size=count, dtype=np.int8)})
    pq.write_table(samples, folder / "ids.parquet")
    return folder / "ids.parquet"


def _measure(data: Path, table: dict[str, object], overrides: list[str]) -> Row:
    config = {
        "data": {"train": str(data), "label": "label"},
        "tables": {"id": {"dim": DIM} | table},
        "features": {"id": {"table": "id"}},
        "model": {"top": [16], "cross_layers": 1},
        "train": {"batch_size": BATCH, "log_every_steps": 1},
        "storage": {"host_gb": 0.5 if table.get("storage") == "disk" else 8},
        "checkpoint": {"buffer_gb": 0.1},
        "cluster": {"workers": 1},
        "wandb": {"mode": "disabled"},
    }
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "config.yaml")
        path.write_text(yaml.safe_dump(config))
        lines = command.train(str(path), Path(scratch, "run"), overrides)
    steps = [line for line in lines if "loss" in line][WARM_UP_STEPS:]
    milliseconds = [line["time/step_ms"] for line in steps]
    on_gpu = [line["memory/reserved_gb"] for line in steps if "memory/reserved_gb" in line]
    return {
        "Median step, ms": f"{median(milliseconds):.2f}",
        "Longest step, ms": f"{max(milliseconds):,.0f}",
        "The worker's RAM, GB": f"{max(line['memory/resident_gb'] for line in steps):.2f}",
        "Its GPU's memory, GB": optional(max(on_gpu, default=None), ".2f"),
    }


if __name__ == "__main__":
    main()
