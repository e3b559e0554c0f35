"""The share of its rate that the loader keeps when it derives five columns by SQL."""

import tempfile
import time
from collections import deque
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data.files import write_files
from benchmarks.harness import cli
from benchmarks.harness.batches import splits_of, training_loader
from benchmarks.harness.report import Row, median_and_range, print_table, progress
from benchmarks.workloads import FROM_FILES
from trainer.data.splits import Splits
from trainer.data.sql.query import SqlQuery
from trainer.runtime.memory_stats import keep_freed_memory

TARGET = 0.7
WORKLOAD = FROM_FILES["everyday-files"]
EXPRESSIONS = {
    "liked": "rating >= 8",
    "hour": "hour(to_timestamp(timestamp))",
    "weekday": "isodow(to_timestamp(timestamp))",
    "user_year": "concat(C1, '_', year)",
    "ratio": "ln(1 + I1) / (1 + I2)",
}
FEATURES = ("hour", "weekday", "user_year")
# How many of `everyday`'s columns of ids and of numbers the model reads as well.
WIDTHS = {"`everyday`": (26, 13), "a narrow log": (4, 2)}


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--rows", type=int, default=2**22)
    parser.add_argument("--passes", type=int, default=7, help="of each loader, in turns")
    options = parser.parse_args()
    keep_freed_memory()  # as a worker does
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "data")).mkdir()
        for seed, path in enumerate(write_files(WORKLOAD.config(), options.rows, folder)):
            _add_columns(path, seed)
        table = []
        for name, width in WIDTHS.items():
            stored, derived = (_splits(folder, *width, derives) for derives in (False, True))
            table.append({"Data": name} | _compare(stored, derived, options.passes))
            progress(table[-1])
    print_table(table, [f"The target is to keep {TARGET:.0%} on `everyday`."])


def _add_columns(path: Path, seed: int) -> None:
    """Add what the expressions read, and their results for the loader that has none."""
    table = pq.read_table(path).combine_chunks()
    rng = np.random.default_rng(seed)
    ranges = {"rating": (0, 11), "timestamp": (1_700_000_000, 1_730_000_000), "year": (1950, 2025)}
    for name, (low, high) in ranges.items():
        table = table.append_column(name, pa.array(rng.integers(low, high, len(table))))
    query = SqlQuery(EXPRESSIONS, {}, EXPRESSIONS)
    results = query({name: table[name].chunk(0) for name in query.inputs}, len(table))
    for name, values in results.items():
        table = table.append_column(name, values)
    pq.write_table(table, path, row_group_size=len(table))


def _splits(folder: Path, ids: int, numbers: int, derives: bool) -> Splits:
    config = WORKLOAD.config()
    dense = ", ".join([*config.data.dense[:numbers], "ratio"])
    settings = ["data.label=liked", f"data.dense=[{dense}]"]
    for name in list(config.features)[ids:]:
        settings += [f"features.{name}=null", f"tables.{name}=null"]
    for name in FEATURES:
        settings += [f"features.{name}.table={name}", f"tables.{name}={{rows: 1000000, dim: 16}}"]
    if derives:
        settings += [f"data.derive.{name}={sql}" for name, sql in EXPRESSIONS.items()]
    return splits_of(WORKLOAD.reading(folder).with_settings(settings).config(), folder.parent)


def _compare(stored: Splits, derived: Splits, passes: int) -> Row:
    """Time both in turns, so that other load on the machine falls on them alike."""
    batches = [next(training_loader(splits).epoch(0)) for splits in (stored, derived)]
    if not batches[0].ids.equal(batches[1].ids) or not batches[0].labels.equal(batches[1].labels):
        raise RuntimeError("The two loaders give different batches.")
    # [passes, the two loaders, wall and CPU]. The first pass is a warm-up.
    seconds = np.array([[_one_pass(stored), _one_pass(derived)] for _ in range(passes + 1)])[1:]
    rates = stored.datasets["train"].rows / seconds[:, :, 0]
    wall, cpu = (seconds[:, 0] / seconds[:, 1]).T.tolist()
    return {
        "Stored, rows/s": f"{median(rates[:, 0]):,.0f}",
        "Derived, rows/s": f"{median(rates[:, 1]):,.0f}",
        "Kept (range)": median_and_range(wall, ".0%"),
        "Kept, by CPU time (range)": median_and_range(cpu, ".0%"),
    }


def _one_pass(splits: Splits) -> tuple[float, float]:
    """Return the seconds that an epoch takes, on the clock and of the CPU."""
    wall = time.perf_counter()
    cpu = time.process_time()
    deque(training_loader(splits).epoch(0), maxlen=0)
    return time.perf_counter() - wall, time.process_time() - cpu


if __name__ == "__main__":
    main()
