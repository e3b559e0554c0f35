"""HR@10 and NDCG@10 of a config from `shardline prepare`, checked against `recommend`'s lists."""

import json
import math
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness import cli, command
from benchmarks.harness.report import print_table
from benchmarks.quality.runs import range_cell
from launch.config.loader import load_config

TOP = 10
METRICS = (f"hr@{TOP}", f"ndcg@{TOP}")
# Training evaluates in bf16 on a GPU, where `recommend` computes in fp32 here.
TOLERANCE = 0.002


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--config", required=True, help="the config.yaml of a next_item task")
    parser.add_argument("--seeds", type=int, default=3, help="by default 3")
    parser.add_argument("--jobs", type=int, default=1, help="seeds at a time; by default 1")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        measure = partial(_measure, options.config, options.overrides)
        runs = list(pool.map(measure, range(options.seeds)))
    cells = {
        name: range_cell([run[name] for run in runs], digits=0 if name == "Seconds" else 4)
        for name in runs[0]
    }
    print_table([cells])


def from_lists(lists: list[list[object]], targets: list[object]) -> dict[str, float]:
    """Compute the metrics from each row's recommended items, with none of Shardline's code."""
    ranks = [x.index(target) for x, target in zip(lists, targets, strict=True) if target in x]
    gains = sum(1 / math.log2(rank + 2) for rank in ranks)
    return dict(zip(METRICS, (len(ranks) / len(lists), gains / len(lists)), strict=True))


def _measure(config: str, overrides: list[str], seed: int) -> dict[str, float]:
    data = load_config(config, overrides).data
    (test,) = data.test
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        began = time.perf_counter()
        command.train(config, run, ["wandb.mode=disabled", *overrides, f"run.seed={seed}"])
        seconds = time.perf_counter() - began
        summary = json.loads((run / "summary.json").read_text())
        output = f"{scratch}/top.parquet"
        flags = ["--data", test, "--top", str(TOP), "--device", "cpu", "--output", output]
        subprocess.run(
            [*command.SHARDLINE, "recommend", run, *flags], stdout=sys.stderr, check=True
        )
        lists = pq.read_table(output)["items"].to_pylist()
    checked = from_lists(lists, pq.read_table(test)[data.label[0]].to_pylist())
    difference = max(abs(checked[name] - summary["test"][name]) for name in METRICS)
    if difference > TOLERANCE:
        raise SystemExit(f"recommend gives {checked}, and the run's summary {summary['test']}.")
    return {
        f"Validation NDCG@{TOP}": summary["valid"][METRICS[1]],
        **{f"Test {name.upper()}": summary["test"][name] for name in METRICS},
        "Off from `recommend`": difference,
        "Seconds": seconds,
    }


if __name__ == "__main__":
    main()
