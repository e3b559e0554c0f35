"""Rows a second from files to shuffled batches, with no model, beside pyarrow's decoding alone."""

import multiprocessing
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
import pyarrow as pa
from pyarrow import csv

from benchmarks.data import criteo_text
from benchmarks.data.files import FILE_ROWS, decode_with_pyarrow, write_files
from benchmarks.harness import cli
from benchmarks.harness.batches import splits_of, training_loader
from benchmarks.harness.report import Row, median_and_range, print_table, progress
from benchmarks.workloads import FROM_FILES, WORKLOADS, Workload
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.loader.windows import WindowShape
from trainer.data.sources.text.csv_dialect import CRITEO_COLUMNS
from trainer.data.splits import Splits
from trainer.data.transforms.encoder import Encoder
from trainer.io.folder import Folder
from trainer.runtime.memory_stats import keep_freed_memory

TIMED_PASSES = 3  # after one that is not timed
TEXT = "criteo-text"
SMALL_FILES = 5000
WIDE_COLUMNS = 300

Pass = Callable[[], object]  # goes through all rows once


@dataclass(frozen=True)
class Case:
    """A workload's rows, and how they lie in Parquet."""

    workload: Workload
    rows_divisor: int = 1  # of `--rows`, for wide rows
    files: int | None = None  # None: as many as pyarrow's row groups make


def _widened() -> tuple[str, ...]:
    """Return the settings that add columns of ids to everyday's 40."""
    return tuple(
        setting
        for n in range(WIDE_COLUMNS - 40)
        for setting in (
            f"data.generate.columns.W{n}={{values: 10000}}",
            f"tables.W{n}={{rows: 10000, dim: 16}}",
            f"features.W{n}={{table: W{n}}}",
        )
    )


_EVERYDAY = FROM_FILES["everyday-files"]
_LONG_HISTORIES = (
    "data.generate.columns.history={values: 10000000, length: 1000, ragged: false}",
    "features.history.max_length=1000",
    "data.in_memory=false",
)

CASES = {
    "dcn": Case(FROM_FILES["dcn-files"], rows_divisor=4),
    "everyday": Case(_EVERYDAY),
    "everyday-text-ids": Case(FROM_FILES["everyday-text-files"]),
    "small-files": Case(_EVERYDAY, files=SMALL_FILES),
    "one-row-group": Case(_EVERYDAY, files=1),
    "300-columns": Case(_EVERYDAY.with_settings(_widened()), rows_divisor=8),
    "histories": Case(WORKLOADS["din"].with_settings(_LONG_HISTORIES), rows_divisor=32, files=16),
}


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--rows", type=int, default=2**24)
    parser.add_argument("--case", action="append", choices=[*CASES, TEXT])
    parser.add_argument("--store", help="an empty s3:// folder, to read the Parquet from as well")
    parser.add_argument("--memory", action="store_true", help="measure the loader's RAM instead")
    options = parser.parse_args()
    if options.memory and TEXT in (options.case or ()):
        parser.error(f"--memory is for Parquet, which {TEXT} is not")
    if options.memory:
        print_table([_memory(name, options.rows) for name in options.case or CASES])
        return
    keep_freed_memory()  # as a worker does
    table = []
    for name in options.case or [*CASES, TEXT]:
        with tempfile.TemporaryDirectory() as scratch:
            if name == TEXT:
                rows = options.rows // 4
                passes = _text_passes(rows, Path(scratch))
            else:
                rows = options.rows // CASES[name].rows_divisor
                store = options.store and Folder(options.store) / name
                rows, passes = _parquet_passes(CASES[name], rows, Path(scratch), store)
            for work, one_pass in passes.items():
                table.append({"Data": f"`{name}`", "Work": work} | _time_passes(one_pass, rows))
                progress(table[-1])
    print_table(table)


def _write(case: Case, rows: int, folder: Path) -> tuple[int, list[Path]]:
    """Write a case's files, and return their rows too."""
    file_rows = rows // case.files if case.files else min(FILE_ROWS, rows)
    paths = write_files(case.workload.config(), rows, folder, case.workload.text_ids, file_rows)
    return len(paths) * file_rows, paths


def _memory(name: str, rows: int) -> Row:
    """Compare the plan's estimate with the loader's peak in a new process."""
    case = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "data")).mkdir()
        rows, _ = _write(case, rows // case.rows_divisor, folder)
        splits = splits_of(case.workload.reading(folder).config(), scratch)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(_peak_growth, splits).result()
    spec = splits.spec
    shape = WindowShape.of(Encoder.of(spec), spec.batch_size, splits.id_statistics.bag_lengths)
    planned = shape.memory(1, rows, is_remote=False, in_order=False)
    row = {
        "Data": f"`{name}`",
        "Planned, GB": f"{planned / 1e9:.2f}",
        "Peak, GB": f"{peak / 1e9:.2f}",
    }
    progress(row)
    return row


def _peak_growth(splits: Splits) -> int:
    """Return the most bytes by which some epochs of loading raise this process's RSS."""
    keep_freed_memory()
    process = psutil.Process()
    before = process.memory_info().rss
    batches = islice(training_loader(splits).batches(), TIMED_PASSES * splits.epoch_steps)
    return int(max(process.memory_info().rss for _ in batches) - before)


def _parquet_passes(
    case: Case, rows: int, scratch: Path, store: Folder | None
) -> tuple[int, dict[str, Pass]]:
    """Write the files. Return their rows, and the passes over them by name."""
    (folder := scratch / "data").mkdir()
    rows, paths = _write(case, rows, folder)

    def reading(data: object, *settings: str) -> Pass:
        return _loader_pass(case.workload.reading(data).with_settings(settings).config(), scratch)

    passes: dict[str, Pass] = {
        "pyarrow decodes it": partial(decode_with_pyarrow, paths),
        "to batches": reading(folder),
    }
    if not case.files:
        passes["to batches, from the cache"] = reading(folder, f"data.cache_dir={scratch}/kept")
    if store:
        for path in paths:
            store.write(path.name, path.read_bytes())
        passes["to batches, from the store"] = reading(store)
    return rows, passes


def _text_passes(rows: int, scratch: Path) -> dict[str, Pass]:
    """Write Criteo text, and return the passes over it by name."""
    path = str(criteo_text.write_text(scratch, rows))
    settings = [f"data.train={path}", "data.valid=null", "data.test=null", "train.batch_size=8192"]
    config = load_config(criteo_text.RECIPE, settings)
    names = csv.ReadOptions(column_names=CRITEO_COLUMNS)
    tabs = csv.ParseOptions(delimiter="\t")
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(CRITEO_COLUMNS, pa.string()))

    def convert() -> None:
        with tempfile.TemporaryDirectory(dir=scratch) as empty_cache:
            splits_of(config, empty_cache)

    return {
        "pyarrow splits it into fields": lambda: csv.read_csv(path, names, tabs, as_text),
        "checked and converted": convert,
        "from there to batches": _loader_pass(config, scratch),
    }


def _loader_pass(config: Config, scratch: Path) -> Pass:
    began = time.perf_counter()
    splits = splits_of(config, str(scratch / "cache"))
    progress(f"Prepared in {time.perf_counter() - began:.1f} s.")
    return lambda: deque(training_loader(splits).epoch(0), maxlen=0)


def _time_passes(one_pass: Pass, rows: int) -> Row:
    one_pass()
    rates = []
    cpu_microseconds = []
    for _ in range(TIMED_PASSES):
        wall = time.perf_counter()
        cpu = time.process_time()
        one_pass()
        rates.append(rows / (time.perf_counter() - wall))
        cpu_microseconds.append(1e6 * (time.process_time() - cpu) / rows)
    return {
        "rows/s (range)": median_and_range(rates, ",.0f"),
        "CPU µs a row": f"{median(cpu_microseconds):.2f}",
    }


if __name__ == "__main__":
    main()
