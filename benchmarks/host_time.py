"""Host time a step on two ranks, not counting waits for the transport: Shardline beside TorchRec.

python -m benchmarks.host_time [--small] [--stock PATTERN] [--window N] [key.path=value ...]
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, pairwise
from statistics import mean, median

import torch

from benchmarks import projection, stock
from benchmarks.comparison import LOSS_TOLERANCE, device_for, variants_of
from benchmarks.host_clock import HostClock, Seconds, cpu_clock_tick, sleep_in_waits
from benchmarks.ranks import on_ranks
from benchmarks.scaling import generated_splits
from benchmarks.stock_models import StockBatch
from benchmarks.workloads import SMALL, WORKLOADS, Workload
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler
from trainer.data.splits import Splits
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.plan import Plan
from trainer.pipeline.schedule import HOST
from trainer.planner.planner import make_plan
from trainer.planner.topology import this_machine
from trainer.runtime.comm import Communicator
from trainer.runtime.memory_stats import keep_freed_memory, settle
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer

WORKERS = 2
BATCHES = 8
WINDOWS = 4  # of which the first is the warm-up
# DDP times its first 10 steps, and waits for their events up to the 11th.
LEAST_WINDOW = 12
TRACED_STEPS = 4
DEFAULT_PEERS = ("*/bf16/eager", "*/bf16/graphed")


@dataclass(frozen=True)
class Side:
    """What one rank measured."""

    name: str
    windows: list[Seconds]  # a step, in each window after the warm-up
    losses: list[float]  # the mean of each window
    stages: dict[str, float] = field(default_factory=dict)  # the host's seconds in each
    missed: set[str] = field(default_factory=set)  # where it waits while the wall clock runs on

    def milliseconds(self, clock: str) -> list[float]:
        return [1000 * getattr(window, clock) for window in self.windows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="on the CPU, with less of everything")
    parser.add_argument("--stock", action="append", help=f"by default {DEFAULT_PEERS}")
    parser.add_argument("--window", type=int, default=LEAST_WINDOW, help="steps timed together")
    parser.add_argument("overrides", nargs="*", help="train.batch_size is that of one rank")
    options = parser.parse_args()
    if options.window < LEAST_WINDOW:
        parser.error(f"--window must be at least {LEAST_WINDOW}")
    workload = WORKLOADS["dcn"].small().changed(SMALL) if options.small else WORKLOADS["dcn"]
    workload = replace(workload, peers=("base", "sparse_dist")).changed(options.overrides)
    if not (variants := variants_of(workload, options.stock or DEFAULT_PEERS)):
        parser.error(f"--stock matches none of {', '.join(map(str, variants_of(workload, ['*'])))}")

    if (tick := 1000 * cpu_clock_tick()) > 1:
        print(
            f"This kernel samples CPU time every {tick:.0f} ms, which makes it noisy. Go by the "
            "wall time outside waits, or raise --window.\n",
            flush=True,
        )
    config = config_of(workload, options.window)
    devices = [device_for(config)] * WORKERS
    if (on_gpu := devices[0].type == "cuda") and torch.cuda.device_count() >= WORKERS:
        devices = [torch.device("cuda", rank) for rank in range(WORKERS)]
    seat = {"device": devices[0].type, "gpus_per_worker": len(set(devices)) / WORKERS}
    with tempfile.TemporaryDirectory() as scratch:
        splits = generated_splits(config, scratch)
        machine = this_machine(config.cluster.model_copy(update=seat), "local", WORKERS, scratch)
        plan = make_plan(
            config, [machine] * WORKERS, splits.bag_lengths, pipeline_depth(config.train)
        )
        ranks = on_ranks(devices, partial(_as_worker, config, plan, splits, variants))

    sides = list(zip(*ranks, strict=True))
    name = f"{len(set(devices))} {torch.cuda.get_device_name()}" if on_gpu else "CPU"
    print(f"{WORKERS} ranks on {name}, {os.cpu_count()} cores.", end=" ")
    print(f"Tables: {projection.shardings(plan)}.", end=" ")
    print("Stock has those that are not cut by rows whole, where their first shard is.\n")
    print(*table(sides), sep="\n")
    if faults := list(astray(sides)):
        sys.exit("\n".join(faults))


def config_of(workload: Workload, window: int) -> Config:
    """Shardline trains for one more window, in which its pipeline drains and is traced."""
    batch = WORKERS * workload.config().train.batch_size
    steps = (WINDOWS + 1) * window
    settings = [
        f"data.generate.train_rows={BATCHES * batch}",
        f"train.batch_size={batch}",
        f"train.epochs={steps}",
        f"train.max_steps={steps}",
        f"train.log_every_steps={window}",
        f"train.profile.after_steps={steps - TRACED_STEPS}",
        f"train.profile.steps={TRACED_STEPS}",
        "train.pipeline=sync",
        "checkpoint.buffer_gb=0.1",  # nothing is saved, and pinning gigabytes takes seconds
    ]
    return load_config(workload.recipe, [*workload.settings, *settings])


def measure(
    config: Config,
    plan: Plan,
    splits: Splits,
    variants: Sequence[stock.Variant],
    peers: Communicator,
) -> Iterator[Side]:
    """Yield Shardline's side, and then each of stock's."""
    yield _shardline(config, plan, splits, peers)
    train = splits.datasets["train"]
    pinned = peers.device.type == "cuda"
    source = (
        train,
        Sampler.for_training(config.data_spec, train.rows),
        Encoder.of(config.data_spec),
        splits.scaling,
    )
    reader = DataLoader(*source, rank=peers.rank, workers=peers.size, pinned=pinned)
    batches = [StockBatch.of(config, batch) for batch in reader.epoch(0)]
    for variant in variants:
        stock.clear(peers.device)
        yield _stock(config, plan, variant, batches, peers)


def table(sides: Sequence[Sequence[Side]]) -> Iterator[str]:
    """Each side comes as all its ranks, and Shardline first."""

    def slower(ranks: Sequence[Side], clock: str) -> list[float]:
        return max((side.milliseconds(clock) for side in ranks), key=median)

    yield (
        "| | Host CPU, ms a step (range) | Share of stock's best | Wall outside waits, ms (range) "
        "| Share of stock's best | Wall, ms | Last loss |"
    )
    yield "|---" * 7 + "|"
    for ranks in sides:
        cells = [ranks[0].name]
        for clock in ("cpu", "unwaited"):
            found = slower(ranks, clock)
            best = min(median(slower(x, clock)) for x in sides[1:])
            cells.append(f"{median(found):.2f} ({min(found):.2f} to {max(found):.2f})")
            cells.append(f"{median(found) / best:.2f}")
        cells += [f"{median(slower(ranks, 'wall')):.1f}", f"{_losses(ranks)[-1]:.4f}"]
        yield f"| {' | '.join(cells)} |"
    stages = max((side.stages for side in sides[0]), key=lambda stages: sum(stages.values()))
    each = ", ".join(f"{name} {1000 * seconds:.2f}" for name, seconds in stages.items())
    if stages:
        yield f"\nShardline's stages, {1000 * sum(stages.values()):.2f} ms when traced: {each}."
    for ranks in sides:
        if missed := ", ".join(sorted({place for side in ranks for place in side.missed})):
            yield f"\n{ranks[0].name}'s wall time outside waits is too high, by those at {missed}."


def astray(sides: Sequence[Sequence[Side]]) -> Iterator[str]:
    """Name the peers that have learnt something else."""
    ours, *others = map(_losses, sides)
    for ranks, theirs in zip(sides[1:], others, strict=True):
        if not all(abs(a - b) <= LOSS_TOLERANCE for a, b in zip(ours, theirs, strict=True)):
            yield f"{ranks[0].name} has the losses {theirs}, and Shardline {ours}."


def _as_worker(
    config: Config,
    plan: Plan,
    splits: Splits,
    variants: Sequence[stock.Variant],
    peers: Communicator,
) -> list[Side]:
    keep_freed_memory()
    # Cut at DDP's buckets, the dense model would be several graphs for the host to launch.
    torch._dynamo.config.optimize_ddp = False
    if peers.device.type == "cuda":
        _say(peers, f"a wait for the GPU is {sleep_in_waits(peers.device):.0%} CPU time.")
    sides = []
    for side in measure(config, plan, splits, variants, peers):
        clocks = {
            clock: [round(x, 2) for x in side.milliseconds(clock)] for clock in Seconds._fields
        }
        _say(peers, f"{side.name}: ms a step {clocks}, losses {[round(x, 4) for x in side.losses]}")
        sides.append(side)
    return sides


def _say(peers: Communicator, text: str) -> None:
    sys.stderr.write(f"Rank {peers.rank}: {text}\n")  # in one write, as both ranks speak


def _shardline(config: Config, plan: Plan, splits: Splits, peers: Communicator) -> Side:
    trainer = Trainer(config, plan, splits, peers)
    clock = HostClock(peers.device)
    readings = []
    reports = []
    with clock.without_waits():
        for report in trainer.train((WINDOWS + 1) * config.train.log_every_steps):
            readings.append((trainer.step, clock.read()))  # a report may come a step late
            reports.append(report)
    settle(peers.device)
    stages = defaultdict[str, float](float)
    for span in reports[-1].times[0].spans:
        if span.lane == HOST.name and not span.name.startswith("wait for"):
            stages[span.name] += span.seconds / TRACED_STEPS
    losses = [report.loss(config.data.loss_weights) or 0 for report in reports[:WINDOWS]]
    return Side("Shardline sync", _per_step(readings[:WINDOWS]), losses, dict(stages))


def _stock(
    config: Config,
    plan: Plan,
    variant: stock.Variant,
    batches: list[StockBatch],
    peers: Communicator,
) -> Side:
    device = peers.device
    window = config.train.log_every_steps
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    pipeline = stock.build_pipeline(config, variant, device, plan=plan, group=peers.group)
    stream = cycle(batches)
    clock = HostClock(device)
    losses = [pipeline.progress(stream) for _ in range(window)]
    readings = [(len(losses), clock.read())]
    with clock.without_waits():
        for _ in range(WINDOWS - 1):
            losses += [pipeline.progress(stream) for _ in range(window)]
            readings.append((len(losses), clock.read()))
    missed = clock.missed_waits(lambda: pipeline.progress(stream)) if device.type == "cuda" else ()
    settle(device)
    means = torch.stack(losses).view(WINDOWS, window).mean(1).tolist()
    return Side(f"TorchRec {variant}", _per_step(readings), means, missed=set(missed))


def _per_step(readings: Sequence[tuple[int, Seconds]]) -> list[Seconds]:
    return [
        Seconds(*((b - a) / (last - first) for a, b in zip(before, after, strict=True)))
        for (first, before), (last, after) in pairwise(readings)
    ]


def _losses(ranks: Sequence[Side]) -> list[float]:
    return [mean(window) for window in zip(*(side.losses for side in ranks), strict=True)]


if __name__ == "__main__":
    main()
