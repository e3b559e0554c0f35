"""A step on random 64-bit ids: keyed tables, hashed ones, and TorchRec's collision-free ones."""

import sys
import tempfile
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import mean

import torch

from benchmarks.harness import cli
from benchmarks.harness.batches import distinct_ids, splits_of
from benchmarks.harness.measurement import Measurement, losses_agree
from benchmarks.harness.report import Row, median_and_range, optional, print_table, progress
from benchmarks.harness.training import measure_trainer
from benchmarks.keyed.raw_ids import write_raw_ids
from benchmarks.speed.comparison import print_machine
from benchmarks.stock import pipelines as stock
from benchmarks.stock.models import StockBatch
from benchmarks.stock.variants import Variant
from benchmarks.workloads import SMALL_SETTINGS, WORKLOADS, Workload, device_for
from trainer.data.batch import Batch
from trainer.embeddings.keyed.stats import IdCounts
from trainer.runtime.memory_stats import keep_freed_memory

NEW_SHARE = 0.1
PEERS = ("mpzch", "zch")


def main() -> None:
    parser = cli.new_parser(__doc__)
    cli.add_small(parser)
    parser.add_argument("--workload", default="dcn", choices=["dcn", "everyday"])
    parser.add_argument("--peer", action="append", choices=[*PEERS, "none"], help="by default all")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    workload = replace(workload, steps=8 * workload.window, warm_up=2, drain=1)
    if options.small:
        workload = workload.small().with_settings(SMALL_SETTINGS)
    workload = workload.with_settings(["data.shuffle=false", "checkpoint.buffer_gb=0.1"])
    workload = workload.with_settings(options.overrides)
    # The first kind cannot insert on a CPU.
    usable = PEERS[device_for(workload.config()).type == "cpu" :]
    peers = [x for x in options.peer or usable if x != "none"]

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        rows, mismatches = compare(workload, peers, Path(scratch))
    print_machine()
    print_table(rows)
    if mismatches:
        sys.exit("\n".join(mismatches))


def compare(workload: Workload, peers: list[str], scratch: Path) -> tuple[list[Row], list[str]]:
    """Return a row for each side and stream of ids, and where the peer's losses differ."""
    files = write_raw_ids(workload, NEW_SHARE, scratch)
    tables = workload.config().tables
    hashed = workload.with_settings(f"tables.{name}.ids=hash" for name in tables)
    keyed = hashed.with_settings(f"tables.{name}.rows=null" for name in tables)
    known = f"[{', '.join(map(str, files[: workload.batches]))}]"
    baseline, _, _ = measure("Shardline, hashed", hashed.reading(known), scratch)
    rows = [_row("known", baseline, baseline)]
    mismatches = []
    for ids, data in (("known", known), ("a tenth new", scratch / "*.parquet")):
        ours, counts, batches = measure("Shardline, keyed", keyed.reading(data), scratch)
        distinct = sum(distinct_ids(keyed.config(), batches[-1]).values())
        admitted = counts.admitted.total() / workload.window
        figures = {"Rows": f"{counts.rows.total():,}", "New": f"{admitted / distinct:.1%}"}
        rows.append(_row(ids, ours, baseline) | figures)
        # The peer's tables have a fixed size, which the ids fill half of in the end.
        fixed = hashed.with_settings(f"tables.{x}.rows={2 * n}" for x, n in counts.rows.items())
        for kind in peers:
            peer = measure_peer(kind, fixed, batches)
            rows.append(_row(ids, peer, baseline))
            # A sorted table admits its ids many steps late, and so learns something else.
            if kind != "zch" and not losses_agree(ours.losses, peer.losses):
                mismatches.append(f"{peer.name} has the losses {peer.losses}, not {ours.losses}.")
    return rows, mismatches


def measure(
    name: str, workload: Workload, scratch: Path
) -> tuple[Measurement, IdCounts, list[Batch]]:
    """Also return the last window's counts of ids, and the batches."""
    splits = splits_of(workload.config(), scratch)
    measured, reports, batches = measure_trainer(name, workload, splits)
    return measured, reports[-1].ids, batches


def measure_peer(kind: str, workload: Workload, batches: list[Batch]) -> Measurement:
    config = workload.config()
    device = device_for(config)
    mode = "graphed" if device.type == "cuda" else "eager"
    variant = Variant("base", "bf16", mode, collision_free=kind)
    converted = [StockBatch.of(config, batch) for batch in batches]
    # The ids of the warm-up start from our values. A sorted table would not keep them.
    admitted = converted[: workload.batches] if kind == "mpzch" else []
    with stock.lone_group(device):
        measured = stock.measure(config, variant, cycle(converted), workload, device, admitted)
        stock.clear(device)
    torch.set_float32_matmul_precision("highest")
    progress(measured)
    return measured


def _row(ids: str, side: Measurement, hashed: Measurement) -> Row:
    """The ratio is of the means, so that a pause for growth counts."""
    return {
        "Ids": ids,
        "Side": side.name,
        "ms a step (range)": median_and_range(side.window_step_ms, ".2f"),
        "Mean over hashed": f"{mean(side.window_step_ms) / mean(hashed.window_step_ms):.2f}",
        "GPU busy, ms": optional(side.gpu_busy_ms, ".2f"),
        "Peak reserved, GB": optional(side.reserved_gb, ".2f"),
        "Last loss": f"{side.losses[-1]:.4f}",
        "Rows": "",
        "New": "",
    }


if __name__ == "__main__":
    main()
