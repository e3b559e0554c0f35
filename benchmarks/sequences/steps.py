"""HSTU's whole steps over a table of 50M items, beside stock TorchRec with padded attention."""

import sys
import tempfile
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from benchmarks.harness import cli
from benchmarks.harness.batches import splits_of
from benchmarks.harness.measurement import Measurement, losses_agree
from benchmarks.harness.report import Row, median_and_range, optional, print_table, progress
from benchmarks.harness.training import measure_trainer
from benchmarks.sequences.histories import attention_flops, power_law_lengths, rising_times
from benchmarks.speed.comparison import print_machine
from benchmarks.stock import pipelines as stock
from benchmarks.stock.hstu import HISTORY, ITEM, HistoryBatch
from benchmarks.stock.variants import Variant
from benchmarks.workloads import Workload, device_for
from trainer.config import Config
from trainer.data.batch import Batch
from trainer.models.config import HstuConfig
from trainer.runtime.memory_stats import keep_freed_memory

PEAK_FLOPS = 989.4e12  # of an H100 SXM in bf16, without sparsity
PEER_BATCH = 32  # Twice as many padded sequences would not fit beside the table.
PEER_WINDOWS = 3
SCATTER = 2**31 - 1  # a prime, which spreads the popular items over the table

WORKLOAD = Workload(
    recipe=str(Path(__file__).with_name("hstu.yaml")),
    batches=32,
    steps=192,
    window=32,
    warm_up=2,
    drain=1,
)
SMALL = (
    "cluster.device=cpu",
    "tables.item={rows: 5000, dim: 16, precision: fp32}",
    "features.history.max_length=32",
    "tasks.item.negatives=50",
    "train.batch_size=8",
)


def main() -> None:
    parser = cli.new_parser(__doc__)
    cli.add_small(parser)
    parser.add_argument(
        "--peer-batch",
        type=int,
        default=PEER_BATCH,
        metavar="SIZE",
        help=f"at which both sides are compared; by default {PEER_BATCH}, and 0 for no comparison",
    )
    options = parser.parse_args()
    workload = WORKLOAD.with_settings([*SMALL * options.small, *options.overrides])
    batch_size = workload.config().train.batch_size
    peer_batch = min(options.peer_batch, batch_size)

    keep_freed_memory()
    rows = []
    mismatches = []
    for size in filter(None, dict.fromkeys([batch_size, peer_batch])):
        with tempfile.TemporaryDirectory() as scratch:
            sized = workload.with_settings([f"train.batch_size={size}"])
            found, mismatch = compare(sized, size == peer_batch, Path(scratch))
        progress(found)
        rows += found
        mismatches += mismatch
    print_machine()
    print_table(rows)
    if mismatches:
        sys.exit("\n".join(mismatches))


def compare(workload: Workload, with_peer: bool, scratch: Path) -> tuple[list[Row], list[str]]:
    """Return a row for each side, and a message if their losses differ."""
    lengths = write_data(workload, scratch)
    workload = workload.reading(scratch / "train.parquet")
    workload = workload.with_settings([f"tasks.{ITEM}.items={scratch / 'items.parquet'}"])
    config = workload.config()
    ours, _, batches = measure_trainer("Shardline", workload, splits_of(config, scratch))
    if not with_peer:
        return [_row(config, lengths, ours)], []
    peer = measure_peer(workload, batches, predictions=float(lengths.mean()) + 1)
    rows = [_row(config, lengths, side) for side in (ours, peer)]
    rows[0]["Speed over stock"] = f"{peer.step_ms / ours.step_ms:.2f}"
    if losses_agree(ours.losses[: len(peer.losses)], peer.losses):
        return rows, []
    return rows, [f"{peer.name} has the losses {peer.losses}, not {ours.losses}."]


def write_data(workload: Workload, folder: Path) -> NDArray[np.int64]:
    """Write the catalogue and the workload's batches, and return the histories' lengths.

    The n-th most popular item comes with a probability of about 1 / n.
    """
    config = workload.config()
    items = config.tables[ITEM].rows or 0
    random = np.random.default_rng(config.run.seed)
    samples = workload.batches * config.train.batch_size
    lengths = power_law_lengths(random, samples, config.features[HISTORY].max_length or 0)
    offsets = np.concatenate([[0], lengths.cumsum()])

    def drawn(count: int) -> NDArray[np.int64]:
        return (items ** random.random(count)).astype(np.int64) * SCATTER % items

    columns = {
        ITEM: drawn(samples),
        HISTORY: pa.ListArray.from_arrays(offsets, drawn(offsets[-1])),
        "history_time": pa.ListArray.from_arrays(offsets, rising_times(random, lengths)),
    }
    pq.write_table(pa.table(columns), folder / "train.parquet")
    catalogue = pa.table({ITEM: np.arange(items)})
    pq.write_table(catalogue, folder / "items.parquet", use_dictionary=False)
    return lengths


def measure_peer(workload: Workload, batches: list[Batch], predictions: float) -> Measurement:
    """Its losses are given for each prediction, of which a sample has so many on average."""
    config = workload.config()
    device = device_for(config)
    on_gpu = device.type == "cuda"
    variant = Variant("sparse_dist", *(("bf16", "compiled") if on_gpu else ("tf32", "eager")))
    shorter = replace(workload, steps=PEER_WINDOWS * workload.window, warm_up=1, drain=0)
    converted = [HistoryBatch.of(config, batch) for batch in batches]
    with stock.lone_group(device):
        stock.clear(device)
        measured = stock.measure(config, variant, cycle(converted), shorter, device)
        stock.clear(device)
    torch.set_float32_matmul_precision("highest")
    return replace(measured, losses=[loss / predictions for loss in measured.losses])


def model_flops(config: Config, lengths: NDArray[np.int64]) -> int:
    """Count the matrix products that training on histories of these lengths needs."""
    assert isinstance(config.model, HstuConfig) and config.retrieval
    width = config.tables[ITEM].dim
    tokens = int(lengths.sum())
    layer = 6 * tokens * width * 5 * width + attention_flops(lengths, width)
    task = config.retrieval.task
    negatives = task.negatives + task.in_batch * config.train.batch_size
    return config.model.layers * layer + 6 * (tokens + len(lengths)) * width * negatives


def _row(config: Config, lengths: NDArray[np.int64], side: Measurement) -> Row:
    epoch_seconds = side.step_ms / 1000 * len(lengths) / config.train.batch_size
    flops = model_flops(config, lengths) / epoch_seconds
    return {
        "Batch": str(config.train.batch_size),
        "Side": side.name,
        "ms a step (range)": median_and_range(side.window_step_ms, ".2f"),
        "Tokens a second": f"{lengths.sum() / epoch_seconds:,.0f}",
        "TFLOP/s": f"{flops / 1e12:.3g}",
        "Of an H100's peak": f"{flops / PEAK_FLOPS:.1%}",
        "Peak reserved, GB": optional(side.reserved_gb, ".1f"),
        "Loss of the third epoch": f"{side.losses[PEER_WINDOWS - 1]:.4f}",
    }


if __name__ == "__main__":
    main()
