"""Rows a second from files to shuffled batches, with no model, beside pyarrow's decoding alone."""

import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import pyarrow as pa
from pyarrow import csv

from benchmarks.data import criteo_text
from benchmarks.data.files import FILE_ROWS, decode_with_pyarrow, write_files
from benchmarks.harness import cli
from benchmarks.harness.batches import splits_of, training_loader
from benchmarks.harness.report import Row, median_and_range, print_table, progress
from benchmarks.workloads import WORKLOADS
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.sources.csv_dialect import CRITEO_COLUMNS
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

    workload: str
    rows_divisor: int = 1  # of `--rows`, for wide rows
    files: int | None = None  # None: as many as pyarrow's row groups make
    settings: tuple[str, ...] = ()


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


CASES = {
    "dcn": Case("dcn-files", rows_divisor=4),
    "everyday": Case("everyday-files"),
    "everyday-text-ids": Case("everyday-text-files"),
    "small-files": Case("everyday-files", files=SMALL_FILES),
    "one-row-group": Case("everyday-files", files=1),
    "300-columns": Case("everyday-files", rows_divisor=8, settings=_widened()),
}


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--rows", type=int, default=2**24)
    parser.add_argument("--case", action="append", choices=[*CASES, TEXT])
    parser.add_argument("--store", help="an empty s3:// folder, to read the Parquet from as well")
    options = parser.parse_args()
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


def _parquet_passes(
    case: Case, rows: int, scratch: Path, store: Folder | None
) -> tuple[int, dict[str, Pass]]:
    """Write the files. Return their rows, and the passes over them by name."""
    workload = WORKLOADS[case.workload].with_settings(case.settings)
    file_rows = rows // case.files if case.files else min(FILE_ROWS, rows)
    (folder := scratch / "data").mkdir()
    paths = write_files(workload.config(), rows, folder, workload.text_ids, file_rows)

    def reading(data: object, *settings: str) -> Pass:
        settings = ("data.generate=null", f"data.train={data}", *settings)
        return _loader_pass(workload.with_settings(settings).config(), scratch)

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
    return len(paths) * file_rows, passes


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
