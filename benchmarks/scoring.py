"""Samples a second from a checkpoint of dcn: a scorer beside TorchRec's evaluation pipelines.

python -m benchmarks.scoring [--stock PATTERN] [--run FOLDER] [key.path=value ...]
"""

import argparse
import fnmatch
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from benchmarks import command, stock
from benchmarks.stock_models import StockBatch
from trainer.checkpoint.reader import CheckpointReader
from trainer.data.batch import Batch, pack
from trainer.data.discovery.opening import checked_files
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder
from trainer.inference import feed
from trainer.inference.memory_model import batch_size, devices_here
from trainer.inference.options import Options
from trainer.inference.scorer import Scorer
from trainer.inference.shares import pieces

WINDOWS = 4  # passes over the batches that are timed, after one that is not
SCORE_TOLERANCE = 0.01  # the sides round to bf16 in different places
VARIANTS = [
    stock.Variant(pipeline, precision, mode)
    for mode in ("eager", "compiled", "graphed")
    for pipeline in ("eval", "base")
    for precision in ("tf32", "bf16")
]


@dataclass(frozen=True)
class Side:
    name: str
    rates: list[float]  # samples a second, in each window
    scores: Tensor  # of every sample
    gpu_busy: float | None = None  # milliseconds a batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="a run that has ended, in place of a new one")
    parser.add_argument("--stock", action="append", help="some peers only, as in 'eval/bf16/*'")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    variants = [
        v for v in VARIANTS if any(fnmatch.fnmatch(str(v), p) for p in options.stock or ["*"])
    ]
    if not variants:
        parser.error(f"--stock matches none of {list(map(str, VARIANTS))}")
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch)
        if not options.run:
            settings = ["train.epochs=1", "train.compile=false", "wandb.mode=disabled"]
            command.train(
                "mlperf_dcn_v2", run, [*settings, "cluster.workers=1", *options.overrides]
            )
        saved = CheckpointReader.open(str(run))
        compare(saved, saved.config.data.train or [f"{run}/generated/train.parquet"], variants)


def compare(saved: CheckpointReader, data: list[str], variants: Sequence[stock.Variant]) -> None:
    (device,), size = devices_here(Options()), batch_size(saved, Options())
    encoder = Encoder.of(saved.config.data_spec)
    on_gpu = device.type == "cuda"
    (file,) = checked_files(data, ReadOptions(), encoder, "data", print)
    samples = rebatch(file.read(encoder), size)
    batches = [pack(part, size, saved.manifest.scaling, on_gpu) for part in samples]
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}; {len(batches)} batches of {size:,}."
    )

    ours = []
    peers = []
    for compiled in sorted({on_gpu, False}):
        ours += _ours(saved, Options(compile=compiled), batches, file)
        stock.clear(device)
    theirs = [StockBatch.of(saved.config, batch) for batch in batches]
    with stock.lone_group(device):
        for variant in variants:
            peers.append(_theirs(saved, variant, theirs, device))
            stock.clear(device)

    print("\n| | samples/s (range) | ms a batch | GPU busy, ms | largest change of a score |")
    print("|---|---|---|---|---|")
    first = ours[0].scores[: sum(int(batch.real) for batch in batches)]
    gaps = {}
    for side in (*ours, *sorted(peers, key=lambda side: -median(side.rates))):
        rate = median(side.rates)
        spread = f"{min(side.rates):,.0f} to {max(side.rates):,.0f}"
        gaps[side.name] = float((side.scores[: len(first)] - first).abs().max())
        busy = "" if side.gpu_busy is None else f"{side.gpu_busy:.2f}"
        cells = (
            f"{rate:,.0f} ({spread}) | {1000 * size / rate:.2f} | {busy} | {gaps[side.name]:.1e}"
        )
        print(f"| {side.name} | {cells} |")
    best = [max(median(side.rates) for side in sides) for sides in (ours, peers)]
    print(f"\nOur fastest scores {best[0] / best[1]:.2f} times as many as the fastest peer.")
    if wrong := [name for name, gap in gaps.items() if not gap <= SCORE_TOLERANCE]:
        sys.exit(f"Other scores than {ours[0].name}'s come from {', '.join(wrong)}.")


def _ours(
    saved: CheckpointReader, options: Options, batches: list[Batch], file: UserFile
) -> list[Side]:
    scorer = Scorer.here(saved, options)
    name = "Shardline" + " `--compile`" * options.compile
    stream = scorer.logits(islice(cycle(batches), (WINDOWS + 2) * len(batches)))
    sides = [_timed(name, (logits for _, logits in stream), len(batches), scorer.device)]

    encoder = Encoder.of(saved.config.data_spec).only_inputs()
    rates = []
    for _ in range(3):
        began = time.perf_counter()
        parts = list(feed.predict(scorer, encoder, pieces([file], encoder)))
        rates.append(sum(map(len, parts)) / (time.perf_counter() - began))
    scores = torch.cat([torch.tensor(part["score"].to_numpy()) for part in parts])
    return [*sides, Side(f"{name}, from Parquet", rates, scores)]


@torch.no_grad()
def _theirs(
    saved: CheckpointReader, variant: stock.Variant, batches: list[StockBatch], device: torch.device
) -> Side:
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    pipeline = stock.build_pipeline(saved.config, variant, device, saved)
    stream = cycle(batches)
    count = (WINDOWS + 2) * len(batches)
    logits = (pipeline.progress(stream).to("cpu", non_blocking=True) for _ in range(count))
    side = _timed(f"TorchRec {variant}", logits, len(batches), device)
    busy = stock.busy_milliseconds(pipeline, stream) if device.type == "cuda" else None
    pipeline.reset()  # which ends its thread
    return Side(side.name, side.rates, side.scores, busy)


def _timed(name: str, logits: Iterator[Tensor], batches: int, device: torch.device) -> Side:
    """One more pass follows the last window, or a pipeline's drain would flatter it."""
    rates = []
    for _ in range(WINDOWS + 1):
        began = time.perf_counter()
        found = list(islice(logits, batches))
        if device.type == "cuda":
            torch.cuda.synchronize()
        rates.append(sum(map(len, found)) / (time.perf_counter() - began))
    list(logits)
    print(f"{name}: {median(rates[1:]):,.0f} samples/s", file=sys.stderr)
    return Side(name, rates[1:], torch.cat(found)[:, 0].double().sigmoid())


if __name__ == "__main__":
    main()
