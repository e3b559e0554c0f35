"""Step time and memory on the dcn workload, on one worker: `shardline train` beside TorchRec.

python -m benchmarks.dcn [--stock PATTERN] [key.path=value ...]
"""

import argparse
import fnmatch
import gc
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import command, stock
from benchmarks.measurement import Measurement
from launch.config_file import load_config
from trainer.config import Config
from trainer.data.dataset import Dataset
from trainer.data.encoder import Encoder
from trainer.data.order import Order
from trainer.data.parquet import Source
from trainer.data.reader import Reader

EPOCHS, EPOCH_STEPS = 5, 64
LOSS_TOLERANCE = 0.01
VARIANTS = [
    stock.Variant(pipeline, precision, mode)
    for mode in ("eager", "compiled", "graphed")
    for pipeline in stock.PIPELINES
    for precision in ("tf32", "bf16")
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="mlperf_dcn_v2")
    parser.add_argument("--stock", action="append", help="some peers only, as in '*/bf16/eager'")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    variants = [
        variant
        for variant in VARIANTS
        if any(fnmatch.fnmatch(str(variant), p) for p in options.stock or ["*"])
    ]
    if not variants:
        parser.error(f"--stock matches none of {', '.join(map(str, VARIANTS))}")
    batch_size = load_config(options.recipe, options.overrides).train.batch_size
    overrides = [
        "wandb.mode=offline",
        *options.overrides,
        f"data.generate.train_rows={EPOCH_STEPS * batch_size}",
        f"train.epochs={EPOCHS}",
        f"train.log_every_steps={EPOCH_STEPS}",
        "cluster.workers=1",
    ]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "sync")
        data = folder / "generated" / "train.parquet"
        same_data = [*overrides, "data.generate=null", f"data.train={data}"]
        sync = _measure_ours(options.recipe, "sync", folder, overrides)
        semi_sync = _measure_ours(options.recipe, "semi_sync", Path(scratch, "semi"), same_data)
        peers = _measure_stock(load_config(str(folder / "config.yaml")), data, variants)

    _print_table([sync, semi_sync], peers, batch_size)
    for peer in peers:
        twin = semi_sync if "semi_sync" in peer.name else sync
        gaps = [abs(a - b) for a, b in zip(twin.losses, peer.losses, strict=True)]
        if not all(gap <= LOSS_TOLERANCE for gap in gaps):
            sys.exit(f"{peer.name} learnt something else than {twin.name}: compare their losses.")


def _measure_ours(recipe: str, pipeline: str, folder: Path, overrides: list[str]) -> Measurement:
    lines = command.train(recipe, folder, [*overrides, f"train.pipeline={pipeline}"])
    batch_size = lines[0]["samples"] / lines[0]["step"]
    reserved = [line["memory/reserved_gb"] for line in lines[1:] if "memory/reserved_gb" in line]
    measured = Measurement(
        f"Shardline {pipeline}",
        [1000 * batch_size / line["samples_per_second"] for line in lines],
        [line["loss"] for line in lines],
        max(reserved, default=None),
    )
    print(_row(measured, batch_size), file=sys.stderr)
    return measured


def _measure_stock(config: Config, data: Path, variants: list[stock.Variant]) -> list[Measurement]:
    on_gpu = config.cluster.device == "cuda"
    device, encoder = torch.device("cuda:0" if on_gpu else "cpu"), Encoder.of(config)
    dataset = Dataset([Source(str(data), EPOCH_STEPS * config.train.batch_size)])
    order = Order.for_training(config, dataset.rows)
    ours = list(Reader(dataset, order, encoder, None, pinned=on_gpu).epoch(0))
    batches = [stock.stock_batch(config, batch) for batch in ours]
    distinct = sum(len(ids.unique()) for ids in ours[0].ids.split(ours[0].counts.tolist()))
    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{name}; a batch has {len(ours[0].ids):,} ids, {distinct:,} of them distinct.\n")

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    measured = []
    for variant in variants:
        measured.append(stock.measure(config, variant, batches, device))
        print(_row(measured[-1], config.train.batch_size), file=sys.stderr)
        torch.compiler.reset()
        gc.collect()
        if on_gpu:
            torch._C._cuda_clearCublasWorkspaces()  # so that each peer counts its own
            torch.cuda.empty_cache()
    dist.destroy_process_group()
    return measured


def _print_table(ours: list[Measurement], peers: list[Measurement], batch_size: int) -> None:
    print("| | ms a step (range) | samples/s | GPU busy, ms | reserved, GB | loss in each epoch |")
    print("|---|---|---|---|---|---|")
    peers = sorted(peers, key=lambda peer: peer.step)
    for side in (*ours, *peers):
        print(_row(side, batch_size))
    step = ours[0].step
    print(f"\nThe fastest peer above takes {peers[0].step / step:.2f} times as long as `sync`.")
    if busy_times := [peer.gpu_busy for peer in peers if peer.gpu_busy is not None]:
        print(f"The least GPU-busy time is {min(busy_times) / step:.2f} times our whole step.")


def _row(side: Measurement, batch_size: int) -> str:
    cells = [
        side.name,
        f"{side.step:.2f} ({min(side.timed):.2f} to {max(side.timed):.2f})",
        f"{1000 * batch_size / side.step:,.0f}",
        *("" if x is None else f"{x:.2f}" for x in (side.gpu_busy, side.reserved_gb)),
        " ".join(f"{loss:.4f}" for loss in side.losses),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
