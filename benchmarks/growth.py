"""Time and peak memory of `train` and `predict` on ten times the data, and the quickest answers.

python -m benchmarks.growth [--rows N] [key.path=value ...]
"""

import argparse
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from launch.config.loader import load_config
from trainer.data.synthetic import generate
from trainer.tasks.grouped_auc import Scored, gauc, joined

SAMPLE_SECONDS = 0.5
SETTINGS = ["train.batch_size=4096", "features.tags.separator=|", "wandb.mode=disabled"]


class Cost(NamedTuple):
    seconds: float
    peak: int  # bytes of RAM in all its processes, with shared pages counted once


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the smaller data")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    costs: dict[str, list[Cost]] = {}
    for rows in (options.rows, 10 * options.rows):
        with tempfile.TemporaryDirectory() as scratch:
            for kind, data in _files(rows, Path(scratch)).items():
                run = f"{scratch}/{kind}"
                scores = f"{scratch}/{kind}-scores.parquet"
                files = ["data.generate=null", f"data.train={data}", "data.valid_share=0.1"]
                train = ["train", "quickstart", f"run.dir={run}", *files, *SETTINGS]
                for command in (
                    [*train, *options.overrides],
                    ["predict", run, "--data", str(data), "--output", scores, "--keep", "user"],
                ):
                    costs.setdefault(f"`{command[0]}`, {kind}", []).append(_cost(command))

    print(
        f"| | Seconds, {options.rows:,} rows | Ten times | Peak GB | Ten times |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for name, (small, large) in costs.items():
        times = f"{small.seconds:.1f} | {large.seconds:.1f} (x{large.seconds / small.seconds:.1f})"
        peaks = f"{small.peak / 1e9:.2f} | {large.peak / 1e9:.2f}"
        print(f"| {name} | {times} | {peaks} ({large.peak / small.peak - 1:+.0%}) |")
    for command in (["--help"], ["train", "quickstart", "train.epoch=2"]):
        print(f"shardline {' '.join(command)}: {median(_answer(command) for _ in range(9)):.2f} s")
    print(f"GAUC, at its peak: {_gauc_bytes(options.rows) / options.rows:.0f} bytes a row")


def _files(rows: int, folder: Path) -> dict[str, Path]:
    settings = [f"data.generate.train_rows={rows}", "data.generate.valid_rows=null"]
    (parquet,) = generate(load_config("quickstart", settings).data, 0, folder).train
    with (text := folder / "train.csv").open("wb") as file:
        for n, piece in enumerate(pq.ParquetFile(parquet).iter_batches()):
            tags = pc.binary_join(piece["tags"].cast(pa.list_(pa.string())), "|")
            piece = piece.drop_columns("tags").append_column("tags", tags)
            csv.write_csv(piece, file, csv.WriteOptions(include_header=not n))
    return {"Parquet": Path(parquet), "CSV": text}


def _cost(command: list[str]) -> Cost:
    began = time.perf_counter()
    peak = 0
    process = psutil.Popen([sys.executable, "-m", "launch", *command], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):  # one of them has just ended
            family = process, *process.children(recursive=True)
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        raise SystemExit(process.returncode)
    return Cost(time.perf_counter() - began, peak)


def _gauc_bytes(rows: int) -> int:
    """For one label, and groups of about ten rows."""
    random = np.random.default_rng(0)
    tracemalloc.start()
    logits = random.random((rows, 1), np.float32)
    labels = random.random((rows, 1)) < 0.5
    parts = [Scored(logits, labels, None, random.integers(rows // 10, size=rows))]
    gauc(joined(parts), 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _answer(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "launch", *command], capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
