"""Samples scored a second from a checkpoint of dcn, beside TorchRec's evaluation pipelines."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from benchmarks.harness import cli, command
from benchmarks.harness.report import median_and_range, optional, print_table, progress
from benchmarks.stock import pipelines as stock
from benchmarks.stock.models import StockBatch
from benchmarks.stock.variants import MODES, PRECISIONS, Variant, matching
from trainer.checkpoint.reader import CheckpointReader
from trainer.data.batch import Batch
from trainer.data.discovery.opening import checked_files
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder
from trainer.inference import feed
from trainer.inference.inputs.interleaving import Interleaving
from trainer.inference.inputs.shares import whole_input
from trainer.inference.memory_model import batch_size, devices_here
from trainer.inference.options import Options
from trainer.inference.scorer import Scorer

TIMED_PASSES = 4  # over the batches in memory
# One pass before those warms up, and one after them keeps the pipeline's drain out of the times.
ALL_PASSES = TIMED_PASSES + 2
FILE_PASSES = 3
SCORE_TOLERANCE = 0.01  # the sides round to bf16 in different places
VARIANTS = [
    Variant(pipeline, precision, mode)
    for mode in MODES
    for pipeline in ("eval", "base")
    for precision in PRECISIONS
]


@dataclass(frozen=True)
class ScoringSide:
    """What one way of scoring measured."""

    name: str
    rates: list[float]  # samples a second, in each timed pass
    scores: Tensor  # [samples]
    gpu_busy_ms: float | None = None  # for a batch

    @property
    def rate(self) -> float:
        return median(self.rates)


def main() -> None:
    parser = cli.new_parser(__doc__)
    cli.add_stock(parser)
    parser.add_argument("--run", type=Path, help="a run that has ended, in place of a new one")
    options = parser.parse_args()
    variants = matching(VARIANTS, options.stock or ["*"])
    if not variants:
        parser.error(f"--stock matches none of {', '.join(map(str, VARIANTS))}")
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch)
        if not options.run:
            settings = ["train.epochs=1", "train.compile=false", "wandb.mode=disabled"]
            overrides = [*settings, "cluster.workers=1", *options.overrides]
            command.train("mlperf_dcn_v2", run, overrides)
        saved = CheckpointReader.open(str(run))
        compare(saved, saved.config.data.train or [f"{run}/generated/train.parquet"], variants)


def compare(saved: CheckpointReader, data: list[str], variants: Sequence[Variant]) -> None:
    """Score one file on every side, and print the results. Exit if the sides' scores differ."""
    (device,) = devices_here(Options())
    size = batch_size(saved, Options())
    encoder = Encoder.of(saved.config.data_spec)
    on_gpu = device.type == "cuda"
    (file,) = checked_files(data, ReadOptions(), encoder, "data", print)
    collate = Collator(encoder.layout, saved.manifest.scaling, pinned=on_gpu)
    parts = rebatch(file.read(encoder.packing()), size)
    batches = [x for part in parts for x in collate(Records.of(part.column(0)), [len(part)], size)]
    device_name = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{device_name}; {len(batches)} batches of {size:,}.\n")

    ours = []
    for compiles in (False, True) if on_gpu else (False,):
        ours += _measure_shardline(saved, Options(compile=compiles), batches, file)
        stock.clear(device)
    peers = []
    stock_batches = [StockBatch.of(saved.config, batch) for batch in batches]
    with stock.lone_group(device):
        for variant in variants:
            peers.append(_measure_stock(saved, variant, stock_batches, device))
            stock.clear(device)
    _report(ours, peers, size, samples=sum(batch.real for batch in batches))


def _report(ours: list[ScoringSide], peers: list[ScoringSide], size: int, samples: int) -> None:
    """Scores are compared with our first side's. Those beyond `samples` are of padding."""
    peers = sorted(peers, key=lambda side: -side.rate)
    sides = [*ours, *peers]
    reference = ours[0].scores[:samples]
    gaps = {side.name: float((side.scores[:samples] - reference).abs().max()) for side in sides}
    rows = [
        {
            "Side": side.name,
            "samples/s (range)": median_and_range(side.rates, ",.0f"),
            "ms a batch": f"{1000 * size / side.rate:.2f}",
            "GPU busy, ms": optional(side.gpu_busy_ms, ".2f"),
            "Largest change of a score": f"{gaps[side.name]:.1e}",
        }
        for side in sides
    ]
    speedup = max(side.rate for side in ours) / peers[0].rate
    print_table(rows, [f"Our fastest scores {speedup:.2f} times as many as the fastest peer."])
    if wrong := [name for name, gap in gaps.items() if not gap <= SCORE_TOLERANCE]:
        sys.exit(f"Other scores than {ours[0].name}'s come from {', '.join(wrong)}.")


def _measure_shardline(
    saved: CheckpointReader, options: Options, batches: list[Batch], file: UserFile
) -> list[ScoringSide]:
    """Time one scorer on the batches in memory, and then on their file."""
    scorer = Scorer.here(saved, options)
    name = "Shardline `--compile`" if options.compile else "Shardline"
    stream = scorer.logits(islice(cycle(batches), ALL_PASSES * len(batches)))
    from_memory = _time_passes(name, (logits for _, logits in stream), len(batches), scorer.device)

    encoder = Encoder.of(saved.config.data_spec).only_inputs()
    rates = []
    for _ in range(FILE_PASSES):
        began = time.perf_counter()
        blocks = Interleaving(whole_input([file]), encoder)
        parts = list(blocks.in_order(feed.predict(scorer, encoder, blocks.samples())))
        rates.append(sum(map(len, parts)) / (time.perf_counter() - began))
    scores = torch.cat([torch.tensor(part["score"].to_numpy()) for part in parts])
    return [from_memory, ScoringSide(f"{name}, from Parquet", rates, scores)]


@torch.no_grad()
def _measure_stock(
    saved: CheckpointReader, variant: Variant, batches: list[StockBatch], device: torch.device
) -> ScoringSide:
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    pipeline = stock.build_pipeline(saved.config, variant, device, saved)
    stream = cycle(batches)
    count = ALL_PASSES * len(batches)
    logits = (pipeline.progress(stream).to("cpu", non_blocking=True) for _ in range(count))
    side = _time_passes(f"TorchRec {variant}", logits, len(batches), device)
    busy = stock.gpu_busy_ms(pipeline, stream) if device.type == "cuda" else None
    pipeline.reset()  # which ends its thread
    return replace(side, gpu_busy_ms=busy)


def _time_passes(
    name: str, logits: Iterator[Tensor], batches: int, device: torch.device
) -> ScoringSide:
    """`logits` yields [batch, 1] on the host, for `ALL_PASSES` passes over so many `batches`."""
    rates = []
    for _ in range(1 + TIMED_PASSES):
        began = time.perf_counter()
        found = list(islice(logits, batches))
        if device.type == "cuda":
            torch.cuda.synchronize()
        rates.append(sum(map(len, found)) / (time.perf_counter() - began))
    list(logits)  # the last pass
    side = ScoringSide(name, rates[1:], torch.cat(found)[:, 0].double().sigmoid())
    progress(f"{name}: {side.rate:,.0f} samples/s")
    return side


if __name__ == "__main__":
    main()
