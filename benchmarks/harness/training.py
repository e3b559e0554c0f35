"""Trains through the product's `Trainer` in the benchmark's own process, without Ray."""

import gc
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from actors.train.planning import Described
from benchmarks.harness.batches import training_loader
from benchmarks.harness.measurement import Measurement
from benchmarks.harness.report import progress
from benchmarks.workloads import Workload, device_for
from trainer.config import Config
from trainer.data.batch import Batch
from trainer.data.loader.loader import LoaderFactory
from trainer.data.splits import Splits
from trainer.monitoring.meter import Report
from trainer.planner.planner import make_plan
from trainer.runtime.comm import Communicator
from trainer.runtime.memory_stats import synchronize_and_release
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer


@dataclass(frozen=True)
class Preloaded:
    """Stands in for a trainer's `LoaderFactory` and its loader, with batches that wait in memory.

    `data.in_memory` would not do, as a batch with new ids can be trained on only once.
    """

    held: list[Batch]

    def loader(self, split: str, comm: Communicator) -> Any:
        return self

    @property
    def epoch_steps(self) -> int:
        return len(self.held)

    def batches(self) -> Iterator[Batch]:
        return cycle(self.held)


def lone_trainer(config: Config, splits: Splits, loaders: LoaderFactory) -> Trainer:
    """Return the trainer of a run's only worker, as planned for a machine with one H100."""
    device = device_for(config)
    (machine,) = Described(1, 1, gpu_gb=85, ram_gb=128, disk_gb=100).machines()
    machines = [replace(machine, device=device.type)]
    plan = make_plan(config, machines, splits.id_statistics, pipeline_depth(config.train))
    return Trainer(config, plan, loaders, Communicator(device))


@dataclass(frozen=True)
class Window:
    """Some steps' mean time, and their report."""

    step_ms: float
    report: Report


def timed_windows(trainer: Trainer, steps: int) -> Iterator[Window]:
    """Train a new trainer for so many steps, and yield a window for each report."""
    step = 0
    began = time.perf_counter()
    for report in trainer.train(steps):
        now = time.perf_counter()
        yield Window(1000 * (now - began) / max(trainer.step - step, 1), report)
        step = trainer.step  # and not the report's, which may come a step late
        began = now


def measure_trainer(
    name: str, workload: Workload, splits: Splits
) -> tuple[Measurement, list[Report], list[Batch]]:
    """Train on the first epoch's batches again and again. Also return the reports and those."""
    config = workload.with_settings([f"train.log_every_steps={workload.window}"]).config()
    device = device_for(config)
    batches = list(training_loader(splits, device).epoch(0))
    trainer = lone_trainer(config, splits, Preloaded(batches))
    windows = list(timed_windows(trainer, workload.steps))
    reports = [window.report for window in windows]
    del trainer
    gc.collect()
    synchronize_and_release(device)
    reserved = reports[-1].memory.reserved
    measured = Measurement(
        name=name,
        window_step_ms=[window.step_ms for window in windows[workload.timed_windows]],
        losses=[report.loss(config.data.loss_weights) or 0 for report in reports],
        reserved_gb=reserved and reserved / 1e9,
    )
    progress(measured)
    return measured, reports, batches
