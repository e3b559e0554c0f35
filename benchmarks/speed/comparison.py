"""Trains one workload on one worker: through `shardline train`, and then on stock TorchRec."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.data.files import pyarrow_rate, write_files
from benchmarks.harness import command
from benchmarks.harness.batches import distinct_ids, splits_of, training_loader
from benchmarks.harness.measurement import Measurement, losses_agree
from benchmarks.harness.report import progress
from benchmarks.speed.limit import PeakRates
from benchmarks.stock import pipelines as stock
from benchmarks.stock.loader import batches_from
from benchmarks.stock.models import StockBatch
from benchmarks.stock.variants import Variant
from benchmarks.workloads import Workload, device_for
from launch.config.loader import load_config
from trainer.data.batch import Batch
from trainer.data.synthetic import generate
from trainer.io.run_files import PLAN

PEER_DIVISOR = 4


@dataclass(frozen=True)
class Comparison:
    """All sides of one workload."""

    batch_size: int
    ours: dict[str, Measurement]  # by `train.pipeline`
    peers: list[Measurement]  # the fastest first
    limit_ms: float  # the hardware's, for a step
    notes: list[str]
    decoding_rate: float | None = None  # from files: the rows a second of pyarrow alone

    def loss_mismatches(self) -> Iterator[str]:
        """Describe each peer whose losses differ from Shardline's under the same algorithm."""
        for peer in self.peers:
            ours = self.ours["semi_sync" if "semi_sync" in peer.name else "sync"]
            # From files, the peer has its own order and fewer steps. Its fourth window ends where
            # Shardline's first does.
            losses = ours.losses, peer.losses
            if self.decoding_rate:
                losses = ours.losses[:1], [mean(peer.losses[:PEER_DIVISOR])]
            if not losses_agree(*losses):
                yield f"{peer.name} has the losses {peer.losses}, and {ours.name} {ours.losses}."


def compare(workload: Workload, variants: Sequence[Variant], scratch: Path) -> Comparison:
    """Generate the workload's data in `scratch`, and train every side on it."""
    batch_size = workload.config().train.batch_size
    rows = workload.batches * batch_size
    settings = [*workload.settings, f"data.generate.train_rows={rows}"]
    config = load_config(workload.recipe, settings)
    data = scratch / "data"
    if workload.from_files:
        data.mkdir()
        paths = write_files(config, rows, data, workload.text_ids)
    else:
        paths = list(map(Path, generate(config.data, config.run.seed, data).train))
    overrides = [
        *settings,
        "data.generate=null",
        f"data.train={data}",
        *([f"data.cache_dir={scratch}/cache"] if workload.is_cached else []),
        f"train.epochs={workload.steps}",
        f"train.max_steps={workload.steps}",
        f"train.log_every_steps={workload.window}",
        "cluster.workers=1",
    ]

    pipelines = list(workload.pipelines)
    if "semi_sync" not in pipelines and any(v.pipeline == "semi_sync" for v in variants):
        pipelines.append("semi_sync")  # to check that peer's losses against
    ours = {}
    notes = []
    for pipeline in pipelines:
        folder = scratch / pipeline
        ours[pipeline] = _measure_shardline(workload, pipeline, folder, overrides)
        run_notes = list(_run_notes(workload, ours[pipeline], folder))
        progress("\n".join([str(ours[pipeline]), *run_notes]))
        notes += run_notes

    device = device_for(config)
    on_gpu = device.type == "cuda"
    splits = splits_of(load_config(workload.recipe, overrides), str(scratch))
    epoch = training_loader(splits, device).epoch(0)
    batches: list[Batch] = list(epoch) if variants and not workload.from_files else [next(epoch)]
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
            stream: Iterator[StockBatch] = cycle(stock_batches)
            timed = workload
            if workload.from_files:  # it is slower, and a shorter run times it as long
                stream = batches_from(config, paths, splits.scaling, on_gpu)
                timed = replace(
                    workload,
                    window=workload.window // PEER_DIVISOR,
                    steps=workload.steps // PEER_DIVISOR,
                )
            peers.append(stock.measure(config, variant, stream, timed, device))
            del stream
            progress(peers[-1])
            stock.clear(device)
    peers.sort(key=lambda peer: peer.step_ms)
    decoding_rate = pyarrow_rate(paths) if workload.from_files and not workload.is_cached else None
    limit_ms = rates.limit_ms(config, distinct)
    return Comparison(batch_size, ours, peers, limit_ms, notes, decoding_rate)


def _measure_shardline(
    workload: Workload, pipeline: str, folder: Path, overrides: list[str]
) -> Measurement:
    """Run `shardline train`, and take the times from its metrics: a line for each window."""
    process = command.start(workload.recipe, folder, [*overrides, f"train.pipeline={pipeline}"])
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
