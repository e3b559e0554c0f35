"""Whether the driver keeps pace with the reports of hundreds of simulated workers.

The driver's side is the real one, over Ray: its streams, heartbeats, divergence watch and reporter.
A few actors answer for all ranks, with reports that real meters have made.
"""

import operator
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import psutil
import ray
import torch

from actors.cluster import connection
from actors.cluster.actor import HeartbeatReply
from actors.tracking.reporter import Reporter
from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.train.planning import Described
from actors.train.worker_group import Workers
from benchmarks.harness import cli
from benchmarks.harness.batches import CPU, generated_splits, training_loader
from benchmarks.harness.report import Row, print_table, progress
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.batch import Batch
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan
from trainer.monitoring import report_tree
from trainer.monitoring.divergence import DivergenceWatch
from trainer.monitoring.meter import Meter, Report
from trainer.pipeline.trace import Times
from trainer.planner.planner import make_plan
from trainer.tasks.build import build_task
from trainer.training.schedules import pipeline_depth
from trainer.training.stages import TRAINING

BATCH = 8192  # of each worker
REPORT_STEPS = 50
EVALUATION_STEPS = 8
DISTINCT_WORKERS = 16  # the others repeat their reports
ACTORS = 2


@dataclass(frozen=True)
class Branch:
    """What a root of the report tree sends to the driver."""

    training: Report
    evaluation: Report


class Crowd:
    """An actor that answers for many ranks. It trains nothing, and so is never late."""

    def __init__(self, branch: Branch, parents: report_tree.Parents, step_seconds: float) -> None:
        self._branch = branch
        self._parents = parents
        self._step_seconds = step_seconds

    def heartbeat(self, rank: int) -> HeartbeatReply:
        return HeartbeatReply(0, "train", "", {}, None, None)

    def train(self, rank: int, until: int, call_id: int) -> Iterator[Report]:
        began = time.monotonic()
        is_root = self._parents[rank] is None
        for step in range(REPORT_STEPS, until + 1, REPORT_STEPS) if is_root else [until]:
            time.sleep(max(began + step * self._step_seconds - time.monotonic(), 0))
            if is_root:
                yield replace(self._branch.training, step=step)

    def evaluate(self, rank: int, split: str, call_id: int) -> Report | None:
        return self._branch.evaluation if self._parents[rank] is None else None


@dataclass(frozen=True)
class Rank:
    """Stands for the handle of one worker's actor."""

    crowd: Any
    rank: int

    def __getattr__(self, method: str) -> SimpleNamespace:
        return SimpleNamespace(remote=partial(getattr(self.crowd, method).remote, self.rank))


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--workers", type=int, default=512, help="a power of two")
    parser.add_argument("--step-ms", type=float, default=4)
    parser.add_argument("--reports", type=int, default=50)
    options = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        settings = [f"train.batch_size={BATCH}", "wandb.mode=disabled", "cluster.address=local"]
        config = load_config("quickstart", [*settings, f"run.dir={scratch}/run"])
        splits = generated_splits(config, scratch)
        batch = next(training_loader(splits).epoch(0))
        own = [
            Branch(_report(config, batch, training=True), _report(config, batch, training=False))
            for _ in range(DISTINCT_WORKERS)
        ]
        sides = {"a tree of workers": report_tree.FAN_IN, "the driver alone": options.workers}
        with connection.connect(config.cluster):
            for side, fan_in in sides.items():
                with patch.object(report_tree, "FAN_IN", fan_in):
                    row = _measure(config, splits, own, options)
                table.append({"Reports are added up by": side} | row)
                progress(table[-1])
    seconds = REPORT_STEPS * options.step_ms / 1000
    print_table(table, [f"{options.workers} workers report every {seconds:g} s."])


def _report(config: Config, batch: Batch, training: bool) -> Report:
    """Return one worker's report on logits that are drawn at random."""
    meter = Meter(build_task(config), CPU, training=training, weighted=False)
    steps = REPORT_STEPS if training else EVALUATION_STEPS
    for step in range(steps):
        meter.add(step, batch, torch.randn(batch.labels.shape))
    times = Times(steps, timed_steps=steps, own=1)
    times.stages.update((stage.name, 1) for stage in TRAINING)
    return meter.report(steps, [times] if training else []).result()


def _measure(config: Config, splits: Splits, own: list[Branch], options: Any) -> Row:
    parents = report_tree.parents_of(options.workers)
    members = list(islice(cycle(own), options.workers // parents.count(None)))
    began = time.process_time()
    training = reduce(operator.add, (member.training for member in members))
    merge_seconds = (time.process_time() - began) / max(len(members) - 1, 1)
    branch = Branch(training, reduce(operator.add, (member.evaluation for member in members)))

    step_seconds = options.step_ms / 1000
    threads = options.workers // ACTORS + 4
    kind: Any = ray.remote(Crowd).options(num_cpus=0, max_concurrency=threads)
    crowds = [kind.remote(branch, parents, step_seconds) for _ in range(ACTORS)]
    ray.get([crowd.heartbeat.remote(0) for crowd in crowds])
    ranks = [Rank(crowds[rank % ACTORS], rank) for rank in range(options.workers)]
    node = ray.get_runtime_context().get_node_id()
    workers = Workers(config.cluster, ranks, [node] * len(ranks), None, recovering=False)
    machines = Described(options.workers, 1, 80, 2000, 30_000).machines()
    plan = make_plan(config, machines, splits.id_statistics, pipeline_depth(config.train))
    row = _follow(config, plan, splits, workers, options.reports, step_seconds)
    for crowd in crowds:
        ray.kill(crowd)
    most_children = max(map(parents.count, range(options.workers)))
    return row | {"A worker's merging, ms a report": f"{1000 * most_children * merge_seconds:.0f}"}


def _follow(
    config: Config, plan: Plan, splits: Splits, workers: Workers, reports: int, step_seconds: float
) -> Row:
    """Take the reports of some training and of one evaluation, as a run's driver does."""
    terminal = Terminal(stderr=True)
    folder = RunFolder(config, terminal.warn)
    watch = DivergenceWatch()
    process = psutil.Process()
    resident = [process.memory_info().rss]
    workers.on_every_poll(lambda: resident.append(max(resident.pop(), process.memory_info().rss)))
    steps = reports * REPORT_STEPS
    with folder.locked(), Reporter(folder, terminal) as reporter, terminal.progress(0, steps):
        reporter.begin(config, plan, splits, None)
        before = process.memory_info().rss
        began = time.monotonic()
        cpu = time.process_time()
        for report in workers.train(steps, lambda: False):
            assert report.step_losses
            watch.observe(report.step, report.step_losses, report.diverged_at)
            reporter.training(report, decoding_cores=1)
            lag = time.monotonic() - began - report.step * step_seconds
        cpu = time.process_time() - cpu
        began = time.monotonic()
        evaluation = workers.evaluate("valid", lambda: False)
        assert evaluation
        reporter.evaluation("valid", evaluation)
    return {
        "The driver's CPU, ms a report": f"{1000 * cpu / reports:.0f}",
        "Its lag at the end, s": f"{lag:.1f}",
        "An evaluation's merging, s": f"{time.monotonic() - began:.1f}",
        "Its RAM grows by, MB": f"{(resident[0] - before) / 1e6:.0f}",
    }


if __name__ == "__main__":
    main()
