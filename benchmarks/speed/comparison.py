"""Trains one workload on one worker: through `shardline train`, and then on stock TorchRec."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.harness import command
from benchmarks.harness.batches import distinct_ids, splits_of, training_loader
from benchmarks.harness.measurement import Measurement, losses_agree
from benchmarks.harness.report import progress
from benchmarks.speed.limit import PeakRates
from benchmarks.stock import pipelines as stock
from benchmarks.stock.models import StockBatch
from benchmarks.stock.variants import Variant
from benchmarks.workloads import Workload, device_for
from trainer.data.synthetic import generate
from trainer.io.run_files import PLAN


@dataclass(frozen=True)
class Comparison:
    """All sides of one workload."""

    batch_size: int
    ours: dict[str, Measurement]  # by `train.pipeline`
    peers: list[Measurement]  # the fastest first
    limit_ms: float  # the hardware's, for a step
    notes: list[str]

    def loss_mismatches(self) -> Iterator[str]:
        """Describe each peer whose losses differ from Shardline's under the same algorithm."""
        for peer in self.peers:
            ours = self.ours["semi_sync" if "semi_sync" in peer.name else "sync"]
            if not losses_agree(ours.losses, peer.losses):
                yield f"{peer.name} has the losses {peer.losses}, and {ours.name} {ours.losses}."


def compare(workload: Workload, variants: Sequence[Variant], scratch: Path) -> Comparison:
    """Generate the workload's data in `scratch`, and train every side on it."""
    config = workload.config()
    data = scratch / "data"
    write_data(workload, data)

    pipelines = list(workload.pipelines)
    if "semi_sync" not in pipelines and any(v.pipeline == "semi_sync" for v in variants):
        pipelines.append("semi_sync")  # to check that peer's losses against
    ours = {}
    notes = []
    for pipeline in pipelines:
        folder = scratch / pipeline
        ours[pipeline] = measure_shardline(workload, data, folder, pipeline)
        run_notes = list(_run_notes(workload, ours[pipeline], folder))
        progress("\n".join([str(ours[pipeline]), *run_notes]))
        notes += run_notes

    device = device_for(config)
    on_gpu = device.type == "cuda"
    splits = splits_of(workload.reading(data).config(), str(scratch))
    epoch = training_loader(splits, device).epoch(0)
    batches = list(epoch) if variants else [next(epoch)]
    del epoch  # which ends its threads
    distinct = distinct_ids(config, batches[0])
    torch.set_float32_matmul_precision("highest")  # an earlier peer may have changed it
    dtype = torch.bfloat16 if config.train.uses_bf16(on_gpu) else torch.float32
    rates = PeakRates.measure(device, dtype)
    notes.append(
        f"A batch has {len(batches[0].ids):,} ids, {sum(distinct.values()):,} of them distinct. "
        f"The limit is at {rates.flops / 1e12:.3g} TFLOP/s and {rates.bytes / 1e12:.3g} TB/s."
    )

    peers = []
    stock_batches = [StockBatch.of(config, batch) for batch in batches]
    with stock.lone_group(device):
        stock.clear(device)
        for variant in variants:
            peers.append(stock.measure(config, variant, cycle(stock_batches), workload, device))
            progress(peers[-1])
            stock.clear(device)
    peers.sort(key=lambda peer: peer.step_ms)
    limit_ms = rates.limit_ms(config, distinct, splits.id_statistics.bag_lengths)
    return Comparison(config.train.batch_size, ours, peers, limit_ms, notes)


def write_data(workload: Workload, folder: Path) -> None:
    """Write the workload's distinct batches, as its recipe generates them."""
    rows = workload.batches * workload.config().train.batch_size
    config = workload.with_settings([f"data.generate.train_rows={rows}"]).config()
    generate(config.data, config.run.seed, folder)


def measure_shardline(
    workload: Workload, data: Path, folder: Path, pipeline: str = "sync", workers: int = 1
) -> Measurement:
    """Run `shardline train`, and take the times from its metrics: a line for each window."""
    overrides = [
        *workload.reading(data).settings,
        f"train.epochs={workload.steps}",
        f"train.max_steps={workload.steps}",
        f"train.log_every_steps={workload.window}",
        f"train.pipeline={pipeline}",
        f"cluster.workers={workers}",
    ]
    process = command.start(workload.recipe, folder, overrides)
    (first_report_seconds,) = command.wait(process, lambda: command.metrics(folder))
    lines = command.metrics(folder, "loss")
    batch_size = lines[0]["samples"] / lines[0]["step"]
    timed = lines[workload.timed_windows]
    step_ms = [1000 * batch_size / line["samples_per_second"] for line in timed]
    reserved_gb = [line["memory/reserved_gb"] for line in timed if "memory/reserved_gb" in line]
    rest_of_window_seconds = (workload.window - 1) * median(step_ms) / 1000
    return Measurement(
        name=f"Shardline {pipeline}",
        window_step_ms=step_ms,
        losses=[line["loss"] for line in lines],
        reserved_gb=max(reserved_gb, default=None),
        first_step_seconds=first_report_seconds - rest_of_window_seconds,
    )


@contextmanager
def compiler_cache(folder: Path | None) -> Iterator[None]:
    """Have all runs share a cache. In a new one, the first compiles and the others need not."""
    with tempfile.TemporaryDirectory() as empty:
        cache = Path(folder or empty).absolute()
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=f"{cache}/triton")
        yield


def print_machine() -> None:
    on_gpu = torch.cuda.is_initialized()
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {os.cpu_count()} cores.")
    if policy := os.environ.get("OMP_WAIT_POLICY"):
        print(f"OMP_WAIT_POLICY={policy}. By default, our threads sleep and the peer's spin.")
    print()


def _run_notes(workload: Workload, measured: Measurement, folder: Path) -> Iterator[str]:
    """Say how far the plan's GPU memory was from the peak, and what the tiers did."""
    if peak := measured.reserved_gb:
        (worker,) = json.loads((folder / PLAN).read_text())["workers"]
        planned = worker["needs"]["device"] / 1e9
        yield f"{measured.name}: {planned:.2f} GB planned, {planned / peak - 1:+.1%} of the peak."
    lines = command.metrics(folder, "loss")[workload.timed_windows]
    for key in lines[0]:
        if not key.startswith("tiers/"):
            continue
        if values := [line[key] for line in lines if line[key] is not None]:
            figure = f"{mean(values):,.4f}".rstrip("0").rstrip(".")
            yield f"{key}, in the mean window: {figure}"
