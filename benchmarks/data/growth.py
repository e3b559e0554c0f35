"""Time and peak RAM of `train` and `predict` on ten times the data, and how fast `--help` is."""

import subprocess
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

from benchmarks.harness import cli
from benchmarks.harness.command import SHARDLINE
from benchmarks.harness.report import Row, print_figures, print_table
from launch.config.loader import load_config
from trainer.data.synthetic import generate
from trainer.tasks.grouped import GroupedState
from trainer.tasks.head import Scored

POLL_SECONDS = 0.5
TRAIN_SETTINGS = (
    "data.generate=null",
    "data.valid_share=0.1",
    "train.batch_size=4096",
    "features.tags.separator=|",
    "wandb.mode=disabled",
)
QUICK_COMMANDS = (["--help"], ["train", "quickstart", "train.epoch=2"])  # the key is mistyped
QUICK_TRIES = 9


class Cost(NamedTuple):
    """What a whole command took."""

    seconds: float
    peak_ram: int  # bytes in all its processes, with shared pages counted once


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the smaller data")
    options = parser.parse_args()
    small = _costs(options.rows, options.overrides)
    large = _costs(10 * options.rows, options.overrides)
    print_table([_row(name, options.rows, small[name], large[name]) for name in small])

    figures = {}
    for arguments in QUICK_COMMANDS:
        seconds = median(_seconds_to_answer(arguments) for _ in range(QUICK_TRIES))
        figures[f"`shardline {' '.join(arguments)}`"] = f"{seconds:.2f} s"
    figures["GAUC and NDCG, at their peak"] = (
        f"{_gauc_peak(options.rows) / options.rows:.0f} bytes a row"
    )
    print_figures(figures)


def _costs(rows: int, overrides: list[str]) -> dict[str, Cost]:
    """Train on so many rows and score them, in each file format."""
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for kind, data in _write_files(rows, Path(scratch)).items():
            run = f"{scratch}/{kind}"
            scores = f"{scratch}/{kind}-scores.parquet"
            settings = [f"run.dir={run}", f"data.train={data}", *TRAIN_SETTINGS, *overrides]
            costs[f"`train`, {kind}"] = _cost(["train", "quickstart", *settings])
            flags = ["--data", str(data), "--output", scores, "--keep", "user"]
            costs[f"`predict`, {kind}"] = _cost(["predict", run, *flags])
    return costs


def _row(name: str, rows: int, small: Cost, large: Cost) -> Row:
    slowdown = large.seconds / small.seconds
    ram_growth = large.peak_ram / small.peak_ram - 1
    return {
        "Command": name,
        f"Seconds, {rows:,} rows": f"{small.seconds:.1f}",
        "Seconds, ten times": f"{large.seconds:.1f} (x{slowdown:.1f})",
        f"Peak GB, {rows:,} rows": f"{small.peak_ram / 1e9:.2f}",
        "Peak GB, ten times": f"{large.peak_ram / 1e9:.2f} ({ram_growth:+.0%})",
    }


def _write_files(rows: int, folder: Path) -> dict[str, Path]:
    """Write the same rows of `quickstart` in each format, and return the files by format."""
    settings = [f"data.generate.train_rows={rows}", "data.generate.valid_rows=null"]
    (parquet,) = generate(load_config("quickstart", settings).data, 0, folder).train
    text = folder / "train.csv"
    with text.open("wb") as file:
        for index, piece in enumerate(pq.ParquetFile(parquet).iter_batches()):
            tags = pc.binary_join(piece["tags"].cast(pa.list_(pa.string())), "|")
            piece = piece.drop_columns("tags").append_column("tags", tags)
            csv.write_csv(piece, file, csv.WriteOptions(include_header=index == 0))
    return {"Parquet": Path(parquet), "CSV": text}


def _cost(arguments: list[str]) -> Cost:
    began = time.perf_counter()
    peak = 0
    process = psutil.Popen([*SHARDLINE, *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):  # one of the processes has just ended
            processes = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in processes))
        time.sleep(POLL_SECONDS)
    if process.returncode:
        raise SystemExit(process.returncode)
    return Cost(time.perf_counter() - began, peak)


def _gauc_peak(rows: int) -> int:
    """Return the most bytes that GAUC and NDCG hold, for one label and groups of about ten rows."""
    random = np.random.default_rng(0)
    tracemalloc.start()
    logits = random.random(rows, np.float32)
    labels = random.random(rows) < 0.5
    scored = Scored(logits, labels, None, random.integers(rows // 10, size=rows))
    GroupedState.of(scored, cutoffs=(10,), has_auc=True).metrics()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _seconds_to_answer(arguments: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([*SHARDLINE, *arguments], capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
