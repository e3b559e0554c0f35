"""The training worker: a thin Ray actor that runs a `Trainer` on one GPU or some CPU cores."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import ray

from actors.cluster.actor import Actor
from actors.cluster.connection import Embedded
from actors.cluster.failures import result_from_peer
from actors.cluster.placement import Bundle, set_up_process
from actors.cluster.process_group import Member, Rendezvous
from actors.train.readers import fetch_from
from trainer.checkpoint.coordinator import SaveOrder
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.writer import Snapshot, Written
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.sections.cluster import ClusterConfig
from trainer.data.jobs import Job, run_here
from trainer.data.loader.groups import Group
from trainer.data.loader.loaders import Loaders
from trainer.data.loader.sampler import Part
from trainer.data.loader.windows import MAX_FETCHES
from trainer.data.records.records import Records
from trainer.data.splits import Splits
from trainer.embeddings.plan import Machine, Plan
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.io.access import Denied
from trainer.io.folder import Folder, failure, reason
from trainer.io.outage import Outage
from trainer.io.run_files import probe_name
from trainer.monitoring.divergence import StepLosses
from trainer.monitoring.meter import Report
from trainer.monitoring.report_tree import Parents, ReportTree
from trainer.planner.topology import this_machine
from trainer.runtime.memory_stats import keep_freed_memory
from trainer.training.stop_barrier import StopBarrier
from trainer.training.trainer import Trainer

# Concurrency groups, beside the main thread that trains. `control` answers at any time, `writing`
# waits for snapshots to be written, `data` decodes samples for other workers, and `reports` takes
# in theirs. `aside` checks a followed run's next files.
THREADS = {"control": 1, "writing": 1, "data": MAX_FETCHES, "reports": 1, "aside": 1}
SHARING_SECONDS = 5  # a network file system may show a new file late


class Worker(Actor):
    """One rank of a training run. `Workers` is the driver's end of these calls.

    Each call that runs batches has a `call_id`, by which `hold` and `release` stop it early.
    """

    def __init__(self, bundle: Bundle, config: ClusterConfig, embedded: Embedded | None) -> None:
        self._config = config
        self._bundle = bundle
        self._member = Member(bundle, config, embedded)
        self._cores = set_up_process(bundle.node, bundle.neighbours, embedded)
        # By call id, as the driver's `hold` may arrive before the call itself has begun.
        self._barriers: dict[int, StopBarrier] = {}
        self._snapshots: deque[Snapshot] = deque()

    def describe(self, storage_dir: str) -> Machine:
        """Return this worker's device, memory and disk, for the planner."""
        bundle = self._bundle
        return this_machine(self._config, bundle.node, bundle.neighbours, storage_dir, bundle.gpu)

    def check_shared(self, folder: Folder, token: str) -> None:
        """Raise unless this node can read the driver's probe file in the folder."""
        deadline = time.monotonic() + SHARING_SECONDS
        cause = ""
        while time.monotonic() < deadline:
            try:
                if folder.read(probe_name(token)) == token.encode():
                    return
            except (Outage, Denied) as error:
                raise failure(
                    f"run.dir: {self._member.address} cannot read {folder}", error
                ) from None
            except OSError as error:
                cause = "" if isinstance(error, FileNotFoundError) else f": {reason(error)}"
            time.sleep(0.2)
        raise UserError(
            f"run.dir: the node {self._member.address} cannot see {folder}{cause}. "
            "Choose a folder that all nodes share, or an s3:// URI that they all may use."
        )

    def prepare_data(self, jobs: Sequence[Job]) -> list[Any]:
        return run_here(jobs)

    @ray.method(concurrency_group="aside")
    def prepare_aside(self, jobs: Sequence[Job]) -> list[Any]:
        return run_here(jobs)

    def open_data(self, splits: Splits, workers: list[Any], readers: list[Any]) -> int:
        """Have the `readers` decode the data or, if there are none, all `workers` together.

        Return this worker's number of cores.
        """

        self._shared_group: list[Any] = []

        def fetch(index: int, *arguments: Any) -> Records:
            if readers:
                return fetch_from(readers[index], f"Reader {index}", *arguments, self._shared_group)
            if index == self._bundle.rank:
                return self._loaders.part(*arguments)
            return fetch_from(workers[index], f"Worker {index}", *arguments)

        self._loaders = Loaders(splits, len(readers or workers), fetch)
        return self._cores

    def open_group(self, group: Group, shared: list[Any]) -> None:
        """Train on this group next. `shared` has its object ref, for the readers."""
        self._loaders.open_group(group)
        self._shared_group = shared

    @ray.method(concurrency_group="data")
    def part(self, split: str, part: Part, first_window: int) -> Records:
        """Decode a part of one of this worker's streams, for another worker."""
        return self._loaders.part(split, part, first_window)

    def join_report_tree(self, workers: list[Any], parents: Parents) -> None:
        rank = self._bundle.rank

        def send(parent: int, report: Report) -> None:
            call = workers[parent].receive_report.remote(rank, report)
            result_from_peer(call, f"Worker {parent} was lost as it added up reports.")

        self._tree = ReportTree(rank, parents, send)

    @ray.method(concurrency_group="reports")
    def receive_report(self, child: int, report: Report) -> None:
        self._tree.receive(child, report)

    def open_rendezvous(self) -> Rendezvous:
        return self._member.open_rendezvous()

    def build(
        self,
        config: Config,
        plan: Plan,
        start: RestorePoint | None,
        rendezvous: Rendezvous | None,
    ) -> str | None:
        """Join the process group and build the trainer. Return any warning about the model."""
        if not plan.caches:  # with host or disk tiers, RAM has to stay within a budget
            keep_freed_memory()
        comm = self._member.join(rendezvous, len(plan.machines))
        self._trainer = Trainer(config, plan, self._loaders, comm, start=start)
        return self._trainer.dense.warning

    def train(self, until: int, call_id: int) -> Iterator[Report]:
        yield from self._trainer.train(until, self._barrier(call_id), self._tree)

    def evaluate(self, split: str, call_id: int) -> Report | None:
        """Return the sum of this worker's branch if it is a root of the tree, and else None."""
        own = Future[Report]()
        own.set_result(self._trainer.evaluate(split, self._barrier(call_id)))
        return self._tree.add(own).result()

    def rescore(self, call_id: int) -> StepLosses:
        return self._trainer.rescore(self._barrier(call_id))

    def save_sizes(self) -> dict[DirtyLevel, int]:
        return self._trainer.save_sizes()

    def snapshot(self, save: SaveOrder) -> None:
        self._snapshots.append(self._trainer.snapshot(save))

    @ray.method(concurrency_group="writing")
    def written(self) -> Written:
        """Wait until the oldest snapshot is written, and return this worker's part of the save."""
        return self._snapshots.popleft().written()

    @ray.method(concurrency_group="control")
    def hold(self, call_id: int) -> int:
        """Keep the call from beginning more batches, and return the count that it must reach."""
        return self._barriers.setdefault(call_id, StopBarrier()).hold()

    @ray.method(concurrency_group="control")
    def release(self, call_id: int, limit: int) -> None:
        """Let the held call run up to `limit`, where it ends."""
        self._barriers[call_id].release(limit)

    def _barrier(self, call_id: int) -> StopBarrier:
        """Return the call's stop barrier, and forget that of the call before."""
        self._barriers.pop(call_id - 1, None)
        return self._barriers.setdefault(call_id, StopBarrier())
