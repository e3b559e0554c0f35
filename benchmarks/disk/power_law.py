"""A table of ten times the host budget, on power-law ids: its step beside RAM's and the disk's."""

import gc
import os
import tempfile
from math import nan
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from benchmarks.disk.reads import ReadRates, read_rates
from benchmarks.harness import cli
from benchmarks.harness.batches import generated_splits, training_loader
from benchmarks.harness.report import median_and_range, print_figures, progress
from benchmarks.harness.training import Preloaded, Window, lone_trainer, timed_windows
from benchmarks.workloads import device_for
from launch.config.loader import load_config
from trainer.embeddings.storage.disk.cache import DiskCache
from trainer.embeddings.storage.stats import tier_metrics
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.runtime.memory_stats import keep_freed_memory
from trainer.training.trainer import Trainer

BUDGETS = 10  # that the table would fill
DIM = 128
ROW_BYTES = 4 * (DIM + 1)  # with its optimizer state
BATCH = 1024
BAG_LENGTH = 32
EXPONENT = 1.05  # as in the mlperf_dcn_v2 recipe
WINDOW = 50  # steps that are timed together
TIMED_WINDOWS = 5  # the last but one, as the last gains from the pipeline's drain
IN_MEMORY_WINDOWS = TIMED_WINDOWS + 2
PUT_ROWS = 2**16
LOSS_TOLERANCE = 1e-3  # on a GPU, a cache changes the order of sums


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--dir", help="a folder on the disk to measure")
    parser.add_argument("--host-gb", type=float, default=0.5)
    parser.add_argument("--windows", type=int, default=40, help=f"of {WINDOW} steps")
    options = parser.parse_args()
    if options.windows < IN_MEMORY_WINDOWS:
        parser.error(f"--windows must be at least {IN_MEMORY_WINDOWS}.")

    keep_freed_memory()  # as a worker does
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        recipe = _recipe(options.host_gb, options.windows, scratch)
        config = load_config(recipe, options.overrides)
        splits = generated_splits(config, scratch)
        batches = Preloaded(list(training_loader(splits, device_for(config)).epoch(0)))
        resident_config = load_config(recipe, [*options.overrides, "tables.table.storage=device"])
        resident = lone_trainer(resident_config, splits, batches)
        tiered = lone_trainer(config, splits, batches)
        (cache,) = tiered.tables.caches
        assert isinstance(cache, DiskCache)
        _store_every_row(resident, cache)

        on_disk = _train(tiered, options.windows)
        rates = read_rates(Path(f"/proc/{os.getpid()}/fd/{cache.store.log.file}"))
        in_memory = _train(resident, IN_MEMORY_WINDOWS)
    print_figures(_figures(on_disk, in_memory, rates))
    for pair in zip(on_disk, in_memory, strict=False):
        ours, expected = (window.report.loss([1]) or nan for window in pair)
        if not abs(ours - expected) <= LOSS_TOLERANCE:
            raise SystemExit(f"A loss is {ours} on disk, and {expected} in memory.")


def _recipe(host_gb: float, windows: int, folder: str) -> dict[str, Any]:
    """No batch comes twice, as a cache could learn an epoch's rare ids."""
    rows = int(BUDGETS * host_gb * 1e9 / ROW_BYTES)
    return {
        "data": {
            "generate": {
                "train_rows": windows * WINDOW * BATCH,
                "exponent": EXPONENT,
                "columns": {"id": {"values": rows, "length": BAG_LENGTH}},
            },
            "label": "label",
        },
        "tables": {"table": {"rows": rows, "dim": DIM, "ids": "direct", "storage": "disk"}},
        "features": {"id": {"table": "table"}},
        "storage": {"dir": folder, "host_gb": host_gb},
        "train": {"batch_size": BATCH, "log_every_steps": WINDOW},
        "checkpoint": {"buffer_gb": 0.02},
        "cluster": {"device": "cpu"},
    }


def _store_every_row(resident: Trainer, cache: DiskCache) -> None:
    """Put the table on disk as a resume would. Otherwise most rare ids would cost no read."""
    ((shard, tensors),) = resident.tables.tensors()
    for ids in torch.arange(len(shard.rows)).split(PUT_ROWS):
        rows = {name: x[int(ids[0]) :][: len(ids)].cpu() for name, x in tensors.items()}
        cache.put(shard, ids, rows, DirtyLevel.IN_FULL)


def _train(trainer: Trainer, windows: int) -> list[Window]:
    gc.collect()
    timed = []
    for window in timed_windows(trainer, windows * WINDOW):
        timed.append(window)
        reads = window.report.tiers["disk_rows_read"] / WINDOW
        progress(f"step {window.report.step}: {reads:,.0f} reads a step")
    return timed


def _figures(on_disk: list[Window], in_memory: list[Window], disk: ReadRates) -> dict[str, str]:
    timed = slice(-TIMED_WINDOWS - 1, -1)
    steps = [window.step_ms for window in on_disk[timed]]
    memory_steps = [window.step_ms for window in in_memory[timed]]
    tiers = [tier_metrics(window.report.tiers) for window in on_disk[timed]]

    def mean_of(key: str) -> float:
        return mean(metrics[key] or 0 for metrics in tiers)

    reads = mean_of("disk_rows_read") / WINDOW
    reads_ms = 1000 * reads / median(disk.rates)
    limit = max(median(memory_steps), reads_ms)
    return {
        "Rows stored": f"{mean_of('disk_stored_rows'):,.0f}, in {mean_of('disk_gb'):.1f} GB",
        "Misses of the device's cache a step": f"{mean_of('misses_per_step'):,.0f}",
        "Of those, found in RAM": f"{mean_of('host_hit_rate'):.0%}",
        "Rows read from disk a step": f"{reads:,.0f}",
        "MB written a step": f"{mean_of('disk_bytes_written') / WINDOW / 1e6:.1f}",
        f"Reads a second, by {disk.method} (range)": median_and_range(disk.rates, ",.0f"),
        "The disk's time for a step's reads, ms": f"{reads_ms:.1f}",
        "A step with the table in memory, ms (range)": median_and_range(memory_steps, ".1f"),
        "A step, ms (range)": median_and_range(steps, ".1f"),
        "That, over the larger of the two": f"{median(steps) / limit:.2f}",
    }


if __name__ == "__main__":
    main()
