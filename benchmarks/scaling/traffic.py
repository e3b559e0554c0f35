"""The bytes that CPU workers exchange in a step: by the planner's cost model, and as counted."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from actors.train.planning import Described
from benchmarks.harness import cli
from benchmarks.harness.batches import distinct_ids, generated_splits, training_loader
from benchmarks.harness.ranks import on_ranks
from benchmarks.harness.report import Row, print_table
from benchmarks.scaling.projection import describe_shardings
from benchmarks.workloads import WORKLOADS
from trainer.config import Config
from trainer.core.sections.train import local_batch_size
from trainer.data.loader.loaders import Loaders
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan
from trainer.planner.cost_model import step_traffic
from trainer.planner.planner import make_plan
from trainer.runtime.comm import Communicator
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer

STEPS = 4
LOCAL_BATCH = 512
ROWS = 2**14
ALL_TO_ALL = "All-to-all"
ALL_REDUCE = "All-reduce"


class Case(NamedTuple):
    """A workload, and the cluster that it is planned for. All ranks run on this machine."""

    workload: str
    nodes: int
    workers_per_node: int


CASES = (
    Case("dcn", 1, 2),
    Case("dcn", 1, 3),
    Case("dcn", 1, 4),
    Case("dcn", 2, 2),
    Case("din", 1, 3),
)


@dataclass(frozen=True)
class CountingCommunicator(Communicator):
    """Adds up what the operating system sees this process write during each kind of collective."""

    written: Counter[str] = field(default_factory=Counter)

    def all_to_all(
        self, values: Tensor, send: list[int], receive: list[int], in_bf16: bool = False
    ) -> Tensor:
        with self._counting(ALL_TO_ALL):
            return super().all_to_all(values, send, receive, in_bf16)

    def all_reduce(self, values: Tensor) -> None:
        with self._counting(ALL_REDUCE):
            super().all_reduce(values)

    @contextmanager
    def _counting(self, collective: str) -> Iterator[None]:
        before = _bytes_written()
        yield
        self.written[collective] += _bytes_written() - before


def main() -> None:
    cli.new_parser(__doc__, takes_overrides=False).parse_args()
    print_table([_measure(case) for case in CASES])


def predicted_bytes(config: Config, plan: Plan, splits: Splits, steps: int) -> dict[str, float]:
    """Return what the cost model says that all workers send in a step, by collective.

    It is given the ids that the workers' batches really hold in the first `steps` steps.
    """
    workers = len(plan.machines)
    ids = Counter[str]()
    distinct = Counter[str]()
    for rank in range(workers):
        loader = training_loader(splits, rank=rank, workers=workers)
        for batch in islice(loader.batches(), steps):
            ids.update(dict(zip(config.features, batch.counts.tolist(), strict=True)))
            distinct.update(distinct_ids(config, batch))
    batches = workers * steps
    samples = batches * local_batch_size(config.train.batch_size, workers)
    bag_lengths = {feature: count / samples for feature, count in ids.items()}
    distinct_per_batch = {table: count / batches for table, count in distinct.items()}
    traffic = step_traffic(config, plan, bag_lengths, distinct_per_batch)
    return {ALL_TO_ALL: traffic.all_to_all_total, ALL_REDUCE: traffic.all_reduce_total}


def counted_bytes(
    config: Config, plan: Plan, splits: Splits, steps: int, communicator: Communicator
) -> Counter[str]:
    """Train for so many steps, and return what this rank wrote to its sockets, by collective."""
    counting = CountingCommunicator(**vars(communicator))
    list(Trainer(config, plan, Loaders(splits), counting).train(steps))
    return counting.written


def _measure(case: Case) -> Row:
    workers = case.nodes * case.workers_per_node
    sizes = [f"train.batch_size={workers * LOCAL_BATCH}", f"data.generate.train_rows={ROWS}"]
    config = WORKLOADS[case.workload].small().with_settings(sizes).config()
    described = Described(case.nodes, case.workers_per_node, gpu_gb=4, ram_gb=16, disk_gb=0)
    machines = [replace(machine, device="cpu") for machine in described.machines()]
    with tempfile.TemporaryDirectory() as scratch:
        splits = generated_splits(config, scratch)
        plan = make_plan(config, machines, splits.bag_lengths, pipeline_depth(config.train))
        predicted = predicted_bytes(config, plan, splits, STEPS)
        devices = [torch.device("cpu")] * workers
        by_rank = on_ranks(devices, partial(counted_bytes, config, plan, splits, STEPS))

    row = {
        "Workload": f"`{case.workload}`",
        "Workers": str(workers),
        "Nodes": str(case.nodes),
        "Tables": describe_shardings(plan),
    }
    for collective, size in predicted.items():
        counted = sum(written[collective] for written in by_rank) / STEPS
        row[f"{collective} MB, predicted"] = f"{size / 1e6:.2f}"
        row[f"{collective} MB, counted"] = f"{counted / 1e6:.2f} ({counted / size - 1:+.2%})"
    return row


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


if __name__ == "__main__":
    main()
