"""Trains one rank of a cluster's plan through the real `Trainer`, with no other rank running."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from unittest.mock import patch

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from actors.train.planning import Described, generated_statistics
from benchmarks.harness.batches import generated_splits, training_loader
from benchmarks.scaling.peer_batches import PeerBatches
from benchmarks.scaling.transport import LocalTransport
from benchmarks.workloads import Workload, device_for
from trainer.config import Config
from trainer.data.loader.loader import DataLoader
from trainer.embeddings.plan import Plan
from trainer.ops.jagged import SparseFeatures
from trainer.planner.costs.step_time import CostModel, StepTime
from trainer.planner.planner import make_plan
from trainer.runtime.comm import Communicator
from trainer.tasks.build import build_task
from trainer.training.dense import Dense
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer

GPUS_PER_NODE = 8
TIMED_WINDOWS = 3  # after one in which the graphs are captured
ENDLESS = 10**6  # epochs


@dataclass(frozen=True)
class Planned:
    """A cluster's plan, and the rank that the cost model takes for its busiest."""

    config: Config
    plan: Plan
    rank: int
    step: StepTime


@dataclass(frozen=True)
class Timed:
    window_step_ms: list[float]  # the mean step of each timed window
    kernel_ms: Counter[str]  # in a step, by name; on a CPU, those of torch's operators


class LoneRank:
    """One workload, whose batch size is that of one worker. `batches` global ones repeat."""

    def __init__(self, workload: Workload, batches: int, window: int, scratch: str) -> None:
        self._statistics = generated_statistics(workload.config())
        self._batch_size = workload.config().train.batch_size
        settings = [
            f"data.generate.train_rows={batches * self._batch_size}",
            f"train.epochs={ENDLESS}",
            f"train.log_every_steps={window}",
            "checkpoint.buffer_gb=0.1",  # nothing is saved, and pinning gigabytes takes seconds
        ]
        self._workload = workload.with_settings(settings)
        self._window = window
        config = self._workload.config()
        self.device = device = device_for(config)
        self._splits = generated_splits(config, scratch)
        self._own_batches = [
            SparseFeatures(batch.lengths.to(device), batch.ids.to(device).long(), None)
            for batch in training_loader(self._splits, device).epoch(0)
        ]
        self._peers = PeerBatches(config, device)
        rates = config.optimizer.dense.rates(0, ENDLESS * batches)
        # One model serves all cluster sizes, so that it is compiled once. Its loss is the mean over
        # the local batch, so its gradient is as large as all workers' sum.
        self._dense = Dense(config, build_task(config), Communicator(device), rates)
        if self._dense.warning:
            raise RuntimeError(self._dense.warning)

    def plan(self, workers: int) -> Planned:
        """Plan for H100s in nodes of eight or, on a CPU, for CPU workers with as much memory."""
        config = self._workload.with_settings(
            [f"train.batch_size={workers * self._batch_size}"]
        ).config()
        nodes = -(-workers // GPUS_PER_NODE)
        described = Described(nodes, GPUS_PER_NODE, gpu_gb=85, ram_gb=2000, disk_gb=0).machines()
        machines = [replace(machine, device=self.device.type) for machine in described[:workers]]
        plan = make_plan(config, machines, self._statistics, pipeline_depth(config.train))
        costs = CostModel.of(config, machines, self._statistics)
        return Planned(config, plan, costs.busiest_worker(plan), costs.predict(plan))

    def batch_of(self, planned: Planned, number: int, rank: int) -> SparseFeatures:
        """Return one worker's part of a global batch."""
        if rank == planned.rank:
            return self._own_batches[number]
        return self._peers.draw(number * len(planned.plan.machines) + rank)

    def trainer(self, planned: Planned) -> Trainer:
        transport = LocalTransport(self.device, planned.rank, len(planned.plan.machines))
        with patch("trainer.training.trainer.Dense", return_value=self._dense):
            trainer = Trainer(planned.config, planned.plan, self, transport)
        batches = len(self._own_batches)
        transport.rehearse(trainer.tables, lambda *which: self.batch_of(planned, *which), batches)
        return trainer

    def loader(self, split: str, comm: Communicator) -> DataLoader:
        """As the trainer's `LoaderFactory`. The files hold this rank's samples alone."""
        return training_loader(self._splits, comm.device)

    def time(self, planned: Planned, with_kernels: bool) -> Timed:
        """Time some windows of steps, and then perhaps profile one more."""
        trainer = self.trainer(planned)
        # The pipeline drains in a last window, which is left out.
        reports = trainer.train(self._window * (TIMED_WINDOWS + 2 + with_kernels))

        def after_next_report() -> tuple[int, float]:
            loss = next(reports).loss(planned.config.data.loss_weights)
            if loss is None or not abs(loss) < float("inf"):
                raise RuntimeError(f"The loss is {loss}, so the step's time would mean nothing.")
            return trainer.step, time.perf_counter()  # a report may come a step late

        readings = [after_next_report() for _ in range(1 + TIMED_WINDOWS)]
        step_ms = [1000 * (t1 - t0) / (n1 - n0) for (n0, t0), (n1, t1) in pairwise(readings)]
        kernel_ms = Counter[str]()
        if with_kernels:
            on_gpu = self.device.type == "cuda"
            activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
            with profile(activities=[activity]) as profiler:
                steps = after_next_report()[0] - readings[-1][0]
            for event in profiler.key_averages():
                is_kernel = event.device_type == DeviceType.CUDA
                if is_kernel == on_gpu:
                    total = event.self_device_time_total if on_gpu else event.self_cpu_time_total
                    kernel_ms[event.key] += total / 1000 / steps
        list(reports)
        return Timed(step_ms, kernel_ms)
