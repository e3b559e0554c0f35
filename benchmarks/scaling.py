"""The bytes that a step exchanges: as worked out beside as counted, and projected to many GPUs.

python -m benchmarks.scaling --step-ms MS [--projection-only] [key.path=value ...]
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from actors.train.planning import Described
from benchmarks import projection
from benchmarks.limit import distinct_rows
from benchmarks.ranks import on_ranks
from benchmarks.traffic import Traffic, between_workers
from benchmarks.workloads import WORKLOADS
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.dataset import assemble
from trainer.data.discovery.finding import find_data
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler
from trainer.data.splits import Splits
from trainer.data.synthetic import generate
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.plan import Plan
from trainer.planner.planner import make_plan
from trainer.runtime.comm import Communicator
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer

STEPS, BATCH = 4, 512  # for each worker
# The workload, its nodes, and the workers of each.
COUNTED = (("dcn", 1, 2), ("dcn", 1, 3), ("dcn", 1, 4), ("dcn", 2, 2), ("din", 1, 3))


@dataclass(frozen=True)
class Counting(Communicator):
    """Adds up what the operating system sees this process write during each kind of collective."""

    written: Counter[str] = field(default_factory=Counter)

    def all_to_all(
        self, values: Tensor, send: list[int], receive: list[int], in_bf16: bool = False
    ) -> Tensor:
        with self._counting("all_to_all"):
            return super().all_to_all(values, send, receive, in_bf16)

    def all_reduce(self, values: Tensor) -> None:
        with self._counting("all_reduce"):
            super().all_reduce(values)

    @contextmanager
    def _counting(self, kind: str) -> Iterator[None]:
        before = _bytes_written()
        yield
        self.written[kind] += _bytes_written() - before


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, required=True, help="of dcn, on one GPU")
    parser.add_argument("--projection-only", action="store_true")
    parser.add_argument("overrides", nargs="*", help="for the projection")
    options = parser.parse_args()
    if not options.projection_only:
        print("| Workload | Workers | Tables | All-to-all MB, worked out | Counted | ", end="")
        print("All-reduce MB, worked out | Counted |", "|---" * 7 + "|", sep="\n")
        print(*(_counted_row(*case) for case in COUNTED), "", sep="\n")
    print(*projection.table(options.step_ms, options.overrides), sep="\n")


def expected(config: Config, plan: Plan, splits: Splits, steps: int) -> Traffic:
    """Go by the ids that the workers' first batches hold."""
    train = splits.datasets["train"]
    workers = len(plan.machines)
    encoder = Encoder.of(config.data_spec)
    order = Sampler.for_training(config.data_spec, train.rows)
    readers = (
        DataLoader(train, order, encoder, None, rank=r, workers=workers) for r in range(workers)
    )
    ids = Counter[str]()
    distinct = Counter[str]()
    for batch in (batch for reader in readers for batch in islice(reader.batches(), steps)):
        ids.update(dict(zip(config.features, batch.counts.tolist(), strict=True)))
        distinct.update(distinct_rows(config, batch))
    means = ({name: n / (workers * steps) for name, n in x.items()} for x in (ids, distinct))
    return Traffic.of(config, plan, *means)


def count(
    config: Config, plan: Plan, splits: Splits, steps: int, peers: Communicator
) -> Counter[str]:
    """Return the bytes that this worker writes to its sockets in so many steps."""
    counting = Counting(**vars(peers))
    list(Trainer(config, plan, splits, counting).train(steps))
    return counting.written


def generated_splits(config: Config, folder: str) -> Splits:
    data = generate(config.data, config.run.seed, folder)
    files = find_data(config.model_copy(update={"data": data}).data_spec, print).files
    return Splits.measure(config.data_spec, assemble(files, {}))


def _counted_row(name: str, nodes: int, size: int) -> str:
    workload = WORKLOADS[name].small()
    workers = nodes * size
    sizes = f"train.batch_size={workers * BATCH}", f"data.generate.train_rows={2**14}"
    config = load_config(workload.recipe, [*workload.settings, *sizes])
    gpus = Described(nodes, size, gpu_gb=4, ram_gb=16, disk_gb=0).machines()
    machines = [replace(machine, device="cpu") for machine in gpus]
    with tempfile.TemporaryDirectory() as scratch:
        splits = generated_splits(config, scratch)
        plan = make_plan(config, machines, splits.bag_lengths, pipeline_depth(config.train))
        traffic = expected(config, plan, splits, STEPS)
        cpus = [torch.device("cpu")] * workers
        written = sum(on_ranks(cpus, partial(count, config, plan, splits, STEPS)), Counter[str]())

    cells = [f"`{name}`", f"{nodes} nodes of {size}" if nodes > 1 else str(size)]
    cells.append(projection.shardings(plan))
    figures = {"all_to_all": between_workers(traffic.all_to_all), "all_reduce": traffic.all_reduce}
    for kind, figure in figures.items():
        seen = written[kind] / STEPS
        cells += [f"{figure / 1e6:.2f}", f"{seen / 1e6:.2f} ({seen / figure - 1:+.2%})"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
