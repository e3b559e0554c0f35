"""The bytes that CPU workers exchange in a step: by the planner's cost model, and as counted."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from actors.train.planning import Described
from benchmarks.harness import cli
from benchmarks.harness.batches import generated_splits
from benchmarks.harness.ranks import on_ranks
from benchmarks.harness.report import Row, print_table
from benchmarks.workloads import WORKLOADS
from trainer.config import Config
from trainer.data.loader.loaders import Loaders
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan
from trainer.planner.costs.step_time import CostModel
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


def predicted_bytes(config: Config, plan: Plan, splits: Splits) -> dict[str, float]:
    """Return what the cost model says that all workers send in a step, by collective."""
    traffic = CostModel.of(config, plan.machines, splits.id_statistics).traffic(plan)
    all_to_all = traffic.ids.sent + traffic.embeddings_and_gradients.sent
    return {ALL_TO_ALL: all_to_all.sum(), ALL_REDUCE: traffic.all_reduce.sent.sum()}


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
        plan = make_plan(config, machines, splits.id_statistics, pipeline_depth(config.train))
        predicted = predicted_bytes(config, plan, splits)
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


def describe_shardings(plan: Plan) -> str:
    """Return the number of tables of each sharding type and exchange, the commonest first."""
    kinds = Counter(
        f"`{table.sharding}`" + " by rows" * (plan.exchange(name) == "rows")
        for name, table in plan.tables.items()
    )
    return ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


if __name__ == "__main__":
    main()
