"""Rows a second from files to batches, with no model: the reader beside pyarrow's decoding alone.

python -m benchmarks.reading [--rows N]
"""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks import criteo_text
from benchmarks.workloads import WORKLOADS
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.dataset import Dataset
from trainer.data.discovery.opening import checked_files
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler
from trainer.data.sources.conversion import convert
from trainer.data.sources.csv_dialect import CRITEO_COLUMNS
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.parquet import ParquetSource
from trainer.data.synthetic import generate
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling
from trainer.runtime.memory_stats import keep_freed_memory

PASSES = 3  # after one that is not timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2**21)
    rows = parser.parse_args().rows
    print("| Data | Work | rows/s (range) | CPU µs a row |", "|---" * 4 + "|", sep="\n")
    for name, prepare in (("Criteo text", _text), ("dcn's Parquet", _parquet)):
        with tempfile.TemporaryDirectory() as scratch:
            for work, function in prepare(rows, Path(scratch)).items():
                print(f"| {name} | {work} | {_timed(function, rows)} |", flush=True)


def _parquet(rows: int, scratch: Path) -> dict[str, Callable[[], object]]:
    workload = WORKLOADS["dcn-files"]
    config = load_config(workload.recipe, [*workload.settings, f"data.generate.train_rows={rows}"])
    (path,) = generate(config.data, 0, scratch).train
    return {
        "pyarrow decodes it": lambda: deque(pq.ParquetFile(path).iter_batches(), 0),
        "to batches": _epoch(config, ParquetSource(path, rows)),
    }


def _text(rows: int, scratch: Path) -> dict[str, Callable[[], object]]:
    config = load_config(criteo_text.RECIPE, ["train.batch_size=8192"])
    encoder = Encoder.of(config.data_spec)
    path = str(criteo_text.write_text(scratch, rows))
    (file,) = checked_files([path], ReadOptions("criteo"), encoder, "data", print)
    types = csv.ConvertOptions(column_types=dict.fromkeys(CRITEO_COLUMNS, pa.string()))
    options = csv.ReadOptions(column_names=CRITEO_COLUMNS), csv.ParseOptions(delimiter="\t"), types

    def converted() -> FileSlice:
        return convert(file, encoder, tempfile.mkdtemp(dir=scratch))

    return {
        "pyarrow splits it into fields": lambda: csv.read_csv(path, *options),
        "converted": converted,
        "from there to batches": _epoch(config, converted()),
    }


def _epoch(config: Config, source: FileSlice) -> Callable[[], None]:
    dataset = Dataset([source])
    encoder = Encoder.of(config.data_spec)
    scaling = Scaling.fit(config.data, dataset, encoder)
    order = Sampler.for_training(config.data_spec, source.rows)

    def read() -> None:
        keep_freed_memory()  # as a worker does, once its text is converted
        deque(DataLoader(dataset, order, encoder, scaling).epoch(0), 0)

    return read


def _timed(function: Callable[[], object], rows: int) -> str:
    function()
    rates = []
    costs = []
    for _ in range(PASSES):
        wall = time.perf_counter()
        cpu = time.process_time()
        function()
        rates.append(rows / (time.perf_counter() - wall))
        costs.append(1e6 * (time.process_time() - cpu) / rows)
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) | {median(costs):.1f}"


if __name__ == "__main__":
    main()
