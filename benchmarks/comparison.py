"""One workload on one worker, through `shardline train` and on stock TorchRec."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from actors.cluster.placement import resolve
from benchmarks import command, stock
from benchmarks.limit import Rates, distinct_rows
from benchmarks.measurement import Measurement
from benchmarks.stock_models import StockBatch
from benchmarks.workloads import Workload
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.batch import Batch
from trainer.data.dataset import Dataset
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler
from trainer.data.sources.parquet import ParquetSource
from trainer.data.synthetic import generate
from trainer.data.transforms.encoder import Encoder
from trainer.io.run_files import PLAN

LOSS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Comparison:
    batch_size: int
    ours: dict[str, Measurement]  # by pipeline
    peers: list[Measurement]  # the fastest first
    limit: float  # milliseconds a step
    notes: list[str]

    def astray(self) -> Iterator[str]:
        """Name the peers that have learnt something else."""
        for peer in self.peers:
            twin = self.ours["semi_sync" if "semi_sync" in peer.name else "sync"]
            gaps = [abs(a - b) for a, b in zip(twin.losses, peer.losses, strict=True)]
            if not all(gap <= LOSS_TOLERANCE for gap in gaps):
                yield f"{peer.name} has the losses {peer.losses}, and {twin.name} {twin.losses}."


def device_for(config: Config) -> torch.device:
    on_gpu = resolve(config.cluster, torch.cuda.device_count()).device == "cuda"
    return torch.device("cuda:0" if on_gpu else "cpu")


def variants_of(workload: Workload, patterns: Sequence[str]) -> list[stock.Variant]:
    """Return those of its peers that this machine can run, and that match any pattern."""
    config = workload.config()
    on_gpu = device_for(config).type == "cuda"
    known = (
        stock.Variant(pipeline, precision, mode, deduplicates)
        for mode in ("eager", "compiled", "graphed")[: 2 + on_gpu]
        for pipeline in workload.peers
        for precision in ("tf32", "bf16")
        for deduplicates in {False, bool(config.inputs.unpooled) and on_gpu}
        if on_gpu or pipeline in ("base", "sparse_dist")
    )
    return [variant for variant in known if any(fnmatch(str(variant), p) for p in patterns)]


def compare(workload: Workload, variants: Sequence[stock.Variant], scratch: Path) -> Comparison:
    batch_size = workload.config().train.batch_size
    rows = workload.batches * batch_size
    sized = [*workload.settings, f"data.generate.train_rows={rows}"]
    config = load_config(workload.recipe, sized)
    (data,) = generate(config.data, config.run.seed, scratch).train
    overrides = [
        *sized,
        "data.generate=null",
        f"data.train={data}",
        f"train.epochs={workload.steps}",
        f"train.max_steps={workload.steps}",
        f"train.log_every_steps={workload.window}",
        "cluster.workers=1",
    ]

    ours = {}
    notes = list[str]()
    twins = (variant.pipeline for variant in variants if variant.pipeline == "semi_sync")
    for pipeline in dict.fromkeys([*workload.pipelines, *twins]):
        ours[pipeline], more = _measure(workload, pipeline, scratch / pipeline, overrides)
        notes += more
        print(ours[pipeline], *more, sep="\n", file=sys.stderr)

    device = device_for(config)
    peers = []
    on_gpu = device.type == "cuda"
    order = Sampler.for_training(config.data_spec, rows)
    dataset = Dataset([ParquetSource(data, rows)])
    epoch = DataLoader(dataset, order, Encoder.of(config.data_spec), None, pinned=on_gpu).epoch(0)
    batches: list[Batch] = list(epoch) if variants else [next(epoch)]
    distinct = distinct_rows(config, batches[0])
    torch.set_float32_matmul_precision("highest")  # an earlier peer may have changed it
    rates = Rates.of(device, torch.bfloat16 if config.train.uses_bf16(on_gpu) else torch.float32)
    notes.append(
        f"A batch has {len(batches[0].ids):,} ids, {sum(distinct.values()):,} of them distinct. "
        f"The limit is at {rates.flops / 1e12:.3g} TFLOP/s and {rates.bytes / 1e12:.3g} TB/s."
    )
    stock_batches = [StockBatch.of(config, batch) for batch in batches]
    with stock.lone_group(device):
        stock.clear(device)
        for variant in variants:
            peers.append(stock.measure(config, variant, stock_batches, workload, device))
            print(peers[-1], file=sys.stderr)
            stock.clear(device)
    peers.sort(key=lambda peer: peer.step)
    return Comparison(batch_size, ours, peers, rates.milliseconds(config, distinct), notes)


def _measure(
    workload: Workload, pipeline: str, folder: Path, overrides: list[str]
) -> tuple[Measurement, list[str]]:
    (reported,) = command.watch(
        command.started(workload.recipe, folder, [*overrides, f"train.pipeline={pipeline}"]),
        lambda: command.metrics(folder),
    )
    lines = command.metrics(folder, "loss")
    batch_size = lines[0]["samples"] / lines[0]["step"]
    timed = lines[workload.timed]
    milliseconds = [1000 * batch_size / line["samples_per_second"] for line in timed]
    measured = Measurement(
        f"Shardline {pipeline}",
        milliseconds,
        [line["loss"] for line in lines],
        max((x["memory/reserved_gb"] for x in timed if "memory/reserved_gb" in x), default=None),
        first_step=reported - (workload.window - 1) * median(milliseconds) / 1000,
    )
    return measured, [*_notes(measured, folder, timed)]


def _notes(measured: Measurement, folder: Path, lines: list[dict[str, Any]]) -> Iterator[str]:
    if peak := measured.reserved_gb:
        (worker,) = json.loads((folder / PLAN).read_text())["workers"]
        planned = worker["needs"]["device"] / 1e9
        yield f"{measured.name}: {planned:.2f} GB planned, {planned / peak - 1:+.1%} of the peak."
    for key in (key for key in lines[0] if key.startswith("tiers/")):
        if values := [line[key] for line in lines if line[key] is not None]:
            figure = f"{mean(values):,.4f}".rstrip("0").rstrip(".")
            yield f"{key}, in the mean window: {figure}"
