"""Rows a second from files to batches, with no model, beside pyarrow's decoding alone."""

import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.data import criteo_text
from benchmarks.harness import cli
from benchmarks.harness.batches import training_loader
from benchmarks.harness.report import Row, median_and_range, print_table, progress
from benchmarks.workloads import WORKLOADS
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.dataset import Dataset
from trainer.data.discovery.opening import checked_files
from trainer.data.sources.conversion import convert
from trainer.data.sources.csv_dialect import CRITEO_COLUMNS
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.parquet import ParquetSource
from trainer.data.synthetic import generate
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling
from trainer.runtime.memory_stats import keep_freed_memory

TIMED_PASSES = 3  # after one that is not timed

Pass = Callable[[], object]  # goes through all rows once


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--rows", type=int, default=2**21)
    rows = parser.parse_args().rows
    table = []
    for data, passes in (("Criteo text", _text_passes), ("dcn's Parquet", _parquet_passes)):
        with tempfile.TemporaryDirectory() as scratch:
            for work, one_pass in passes(rows, Path(scratch)).items():
                table.append({"Data": data, "Work": work} | _time_passes(one_pass, rows))
                progress(table[-1])
    print_table(table)


def _parquet_passes(rows: int, scratch: Path) -> dict[str, Pass]:
    """Write dcn's Parquet, and return the passes over it by name."""
    config = WORKLOADS["dcn-files"].with_settings([f"data.generate.train_rows={rows}"]).config()
    (path,) = generate(config.data, 0, scratch).train
    return {
        "pyarrow decodes it": lambda: deque(pq.ParquetFile(path).iter_batches(), maxlen=0),
        "to batches": _loader_pass(config, ParquetSource(path, rows)),
    }


def _text_passes(rows: int, scratch: Path) -> dict[str, Pass]:
    """Write Criteo text, and return the passes over it by name."""
    config = load_config(criteo_text.RECIPE, ["train.batch_size=8192"])
    encoder = Encoder.of(config.data_spec)
    path = str(criteo_text.write_text(scratch, rows))
    (file,) = checked_files([path], ReadOptions("criteo"), encoder, "data", print)
    names = csv.ReadOptions(column_names=CRITEO_COLUMNS)
    tabs = csv.ParseOptions(delimiter="\t")
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(CRITEO_COLUMNS, pa.string()))

    def converted() -> FileSlice:
        # A new folder each time, or the conversion would be found in the cache.
        return convert(file, encoder, tempfile.mkdtemp(dir=scratch))

    return {
        "pyarrow splits it into fields": lambda: csv.read_csv(path, names, tabs, as_text),
        "converted": converted,
        "from there to batches": _loader_pass(config, converted()),
    }


def _loader_pass(config: Config, source: FileSlice) -> Pass:
    dataset = Dataset([source])
    scaling = Scaling.fit(config.data, dataset, Encoder.of(config.data_spec))

    def read_epoch() -> None:
        keep_freed_memory()  # as a worker does, once its text is converted
        deque(training_loader(config, dataset, scaling).epoch(0), maxlen=0)

    return read_epoch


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
        "CPU µs a row": f"{median(cpu_microseconds):.1f}",
    }


if __name__ == "__main__":
    main()
