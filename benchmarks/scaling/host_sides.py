"""One rank's part of `host_time`: it trains as Shardline and as each peer, under a `HostClock`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from typing import NamedTuple

import torch

from benchmarks.harness.report import progress
from benchmarks.scaling.host_clock import HostClock, Seconds, sleep_in_waits
from benchmarks.stock import pipelines as stock
from benchmarks.stock.models import StockBatch
from benchmarks.stock.variants import Variant
from benchmarks.workloads import Workload, device_for
from trainer.config import Config
from trainer.data.loader.loaders import Loaders
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan
from trainer.runtime.comm import Communicator
from trainer.runtime.memory_stats import keep_freed_memory, synchronize_and_release
from trainer.training.trainer import Trainer

WORKERS = 2
BATCHES = 8
WINDOWS = 4  # of a peer, of which the first is the warm-up
# Each of Shardline's windows is as long as all of those, and ends in a report, as 50 steps do by
# default. Its graphs are captured before the timed ones.
CAPTURING_WINDOWS = 2


@dataclass(frozen=True)
class HostSide:
    """What one rank measured of Shardline, or of one variant of stock TorchRec."""

    name: str
    windows: list[Seconds]  # the mean step of each window after the warm-up
    loss: float  # the mean over the steps that all sides take
    missed_waits: set[str] = field(default_factory=set)  # FILE:LINE where the clock did not stop

    def step_ms(self, clock: str) -> list[float]:
        """Return the step of each window by one clock, which is a field of `Seconds`."""
        return [1000 * getattr(window, clock) for window in self.windows]


class _Reading(NamedTuple):
    step: int
    seconds: Seconds


def config_of(workload: Workload, window: int) -> Config:
    """Return the config for all ranks. The workload's batch size is that of one rank.

    `window` is a peer's. Shardline's pipeline drains in one such, after its own windows.
    """
    local = workload.config()
    batch = WORKERS * local.train.batch_size
    warm_up = CAPTURING_WINDOWS if device_for(local).type == "cuda" else 1
    steps = ((warm_up + WINDOWS - 1) * WINDOWS + 1) * window
    settings = [
        f"data.generate.train_rows={BATCHES * batch}",
        f"train.batch_size={batch}",
        f"train.epochs={steps}",
        f"train.max_steps={steps}",
        f"train.log_every_steps={WINDOWS * window}",
        "train.pipeline=sync",
        "checkpoint.buffer_gb=0.1",  # nothing is saved, and pinning gigabytes takes seconds
    ]
    return workload.with_settings(settings).config()


def run_rank(
    config: Config,
    plan: Plan,
    splits: Splits,
    variants: Sequence[Variant],
    communicator: Communicator,
) -> list[HostSide]:
    """Set up a process of its own as a worker's is, and `measure` in it."""
    keep_freed_memory()
    # Cut at DDP's buckets, the dense model would be several graphs for the host to launch.
    torch._dynamo.config.optimize_ddp = False
    rank = communicator.rank
    if communicator.device.type == "cuda":
        cpu_share = sleep_in_waits(communicator.device)
        progress(f"Rank {rank}: a wait for the GPU is {cpu_share:.0%} CPU time.")
    sides = []
    for side in measure(config, plan, splits, variants, communicator):
        clocks = {clock: [round(ms, 2) for ms in side.step_ms(clock)] for clock in Seconds._fields}
        progress(f"Rank {rank}: {side.name}: ms a step {clocks}, loss {side.loss:.4f}")
        sides.append(side)
    return sides


def measure(
    config: Config,
    plan: Plan,
    splits: Splits,
    variants: Sequence[Variant],
    communicator: Communicator,
) -> Iterator[HostSide]:
    """Yield Shardline's side, and then each variant's."""
    yield _measure_shardline(config, plan, splits, communicator)
    loader = Loaders(splits).loader("train", communicator)
    batches = [StockBatch.of(config, batch) for batch in loader.epoch(0)]
    for variant in variants:
        stock.clear(communicator.device)
        yield _measure_stock(config, plan, variant, batches, communicator)


def _measure_shardline(
    config: Config, plan: Plan, splits: Splits, communicator: Communicator
) -> HostSide:
    trainer = Trainer(config, plan, Loaders(splits), communicator)
    clock = HostClock(communicator.device)
    readings = []
    reports = []
    assert config.train.max_steps
    with clock.without_waits():
        for report in trainer.train(config.train.max_steps):
            readings.append(_Reading(trainer.step, clock.read()))  # a report may come a step late
            reports.append(report)
    synchronize_and_release(communicator.device)
    loss = reports[0].loss(config.data.loss_weights) or 0
    return HostSide("Shardline sync", _per_step(readings[-1 - WINDOWS : -1]), loss)


def _measure_stock(
    config: Config,
    plan: Plan,
    variant: Variant,
    batches: list[StockBatch],
    communicator: Communicator,
) -> HostSide:
    device = communicator.device
    on_gpu = device.type == "cuda"
    window = config.train.log_every_steps // WINDOWS
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    pipeline = stock.build_pipeline(config, variant, device, plan=plan, group=communicator.group)
    stream = cycle(batches)
    clock = HostClock(device)
    losses = [pipeline.progress(stream) for _ in range(window)]  # the warm-up, which compiles
    readings = [_Reading(len(losses), clock.read())]
    with clock.without_waits():
        for _ in range(WINDOWS - 1):
            losses += [pipeline.progress(stream) for _ in range(window)]
            readings.append(_Reading(len(losses), clock.read()))
    missed = clock.missed_waits(lambda: pipeline.progress(stream)) if on_gpu else set()
    synchronize_and_release(device)
    loss = torch.stack(losses).mean().item()
    return HostSide(f"TorchRec {variant}", _per_step(readings), loss, missed_waits=missed)


def _per_step(readings: Sequence[_Reading]) -> list[Seconds]:
    """Return the mean step between each reading and the next, on every clock."""
    windows = []
    for before, after in pairwise(readings):
        steps = after.step - before.step
        clocks = zip(before.seconds, after.seconds, strict=True)
        windows.append(Seconds(*((end - start) / steps for start, end in clocks)))
    return windows
