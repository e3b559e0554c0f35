"""The driver's handle on all training workers: a call goes to each, and the answers are merged."""

import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count
from typing import Any

import ray

from actors.cluster import placement
from actors.cluster.calls import Calls
from actors.cluster.connection import Embedded
from actors.cluster.failures import result_from_peer
from actors.train.readers import Readers, reader_nodes
from actors.train.worker import THREADS, Worker
from trainer.checkpoint.coordinator import SaveOrder
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.writer import Written
from trainer.config import Config
from trainer.core.sections.cluster import ClusterConfig
from trainer.data.jobs import Job
from trainer.data.loader.groups import Group
from trainer.data.splits import Splits
from trainer.embeddings.plan import Machine, Plan
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.io.folder import Folder
from trainer.monitoring.divergence import StepLosses
from trainer.monitoring.meter import Report
from trainer.monitoring.report_tree import parents_of

Stop = Callable[[], bool]  # polled during a call; returns True to end it early


@contextmanager
def start_workers(
    config: ClusterConfig, embedded: Embedded | None, recovering: bool
) -> Iterator["Workers"]:
    """Reserve resources and start the workers, which are killed when the block is left."""
    with placement.reserve(config, recovering) as reservation:
        actors = reservation.start(Worker, THREADS, config, embedded)
        nodes = [bundle.node for bundle in reservation.bundles]
        workers = Workers(config, actors, nodes, embedded, recovering)
        try:
            yield workers
        finally:
            workers.stop_readers()


class Workers:
    """The workers of one attempt at a run. Any call may raise `WorkerLostError`."""

    def __init__(
        self,
        config: ClusterConfig,
        actors: list[Any],
        nodes: list[str],
        embedded: Embedded | None,
        recovering: bool,
    ) -> None:
        self._config = config
        self._actors = actors
        self._nodes = nodes
        self._embedded = embedded
        self._recovering = recovering
        self._size = len(actors)
        self._calls = Calls(config, actors, nodes)
        self._readers: Readers | None = None
        self._call_ids = count()
        self._parents = parents_of(self._size)

    def describe(self, storage_dir: str) -> list[Machine]:
        return self._calls.each("describe", storage_dir)

    def check_shared(self, folder: Folder, token: str) -> None:
        self._calls.each("check_shared", folder, token)

    def run_jobs(self, jobs: Sequence[Job]) -> list[Any]:
        """The `Runner` that deals jobs on the data out to the workers."""
        ranks = range(min(self._size, len(jobs)))
        calls = {self._calls.call(n, "prepare_data", jobs[n :: self._size]): n for n in ranks}
        by_rank = self._calls.gather(calls)
        return [by_rank[n % self._size][n // self._size] for n in range(len(jobs))]

    def run_aside(self, jobs: Sequence[Job]) -> list[Any]:
        """The `Runner` for another thread, while the workers train. Any readers do the work."""
        actors = (self._readers.actors if self._readers else None) or self._actors
        count = min(len(actors), len(jobs))
        calls = [actors[n].prepare_aside.remote(jobs[n::count]) for n in range(count)]
        lost = "A worker or a reader was lost as it checked new files."
        by_actor = [result_from_peer(call, lost) for call in calls]
        return [by_actor[n % count][n // count] for n in range(len(jobs))]

    def check_alive(self) -> None:
        """Raise, with the cause, if a worker is lost."""
        self._calls.each("heartbeat")

    def open_data(self, splits: Splits, warn: Callable[[str], None]) -> None:
        """Start any readers, and tell each worker where its samples come from."""
        if self._config.readers:
            nodes = reader_nodes(self._config, self._nodes, self._recovering, warn)
            neighbours = Counter(self._nodes)
            self._readers = Readers(self._config, nodes, neighbours, splits, self._embedded, warn)
            self.on_every_poll(self._readers.poll)
        readers = self._readers.actors if self._readers else []
        # Put once, or each call would pickle all files and all handles anew.
        arguments = map(ray.put, (splits, [] if readers else self._actors, readers))
        self._cores = sum(self._calls.each("open_data", *arguments))

    def open_group(self, group: Group) -> None:
        """Have the workers of a followed run train on this group next."""
        shared = ray.put(group)
        self._calls.each("open_group", shared, [shared])

    @property
    def decoding_cores(self) -> int:
        """The cores of the readers or, if there are none, of the workers."""
        return (self._readers and self._readers.cores) or self._cores

    def stop_readers(self) -> None:
        if self._readers:
            self._readers.close()

    def build(self, config: Config, plan: Plan, start: RestorePoint | None) -> str | None:
        """Form the process group and build each trainer. Return a warning, if any has one."""
        self._calls.each("join_report_tree", ray.put(self._actors), self._parents)
        rendezvous = None
        if self._size > 1:
            (rendezvous,) = self._calls.gather({self._calls.call(0, "open_rendezvous"): 0})
        warnings = self._calls.each("build", config, plan, start, rendezvous)
        return next(filter(None, warnings), None)

    def train(self, until: int, stop: Stop) -> Iterator[Report]:
        """Train up to step `until`, or until `stop`, and yield reports summed over the workers.

        The workers never wait for the driver to take a report.
        """
        call_id, check_stop = self._stoppable_call(stop)
        streams = self._calls.send("train", until, call_id)
        roots = (rank for rank, parent in enumerate(self._parents) if parent is None)
        arrived = {rank: deque[Report]() for rank in roots}
        while streams:
            check_stop()
            for stream in self._calls.ready(list(streams), check_stop):
                rank = streams[stream]
                report = self._calls.next_item(stream, rank)
                if report is None:
                    del streams[stream]
                    continue
                arrived[rank].append(report)
                if all(arrived.values()):
                    yield reduce(operator.add, [queue.popleft() for queue in arrived.values()])

    def evaluate(self, split: str, stop: Stop) -> Report | None:
        """Evaluate a split. Return the summed report, or None if `stop` has cut it short."""
        call_id, check_stop = self._stoppable_call(stop)
        reports = self._calls.gather(self._calls.send("evaluate", split, call_id), check_stop)
        return None if stop() else reduce(operator.add, filter(None, reports))

    def rescore(self) -> StepLosses:
        """Return how the model now scores the batches that it has last trained on."""
        return reduce(operator.add, self._calls.each("rescore", next(self._call_ids)))

    def save_sizes(self) -> list[dict[DirtyLevel, int]]:
        return self._calls.each("save_sizes")

    def snapshot(self, save: SaveOrder) -> None:
        self._calls.each("snapshot", save)

    def when_written(self, then: Callable[[list[Written]], None]) -> None:
        """Call `then` with every worker's part of the latest snapshot, during a later wait."""
        self._calls.in_background("written", then)

    def finish_writing(self, leave: int = 0) -> None:
        """Wait until at most `leave` snapshots are still being written."""
        self._calls.finish_background(leave)

    def on_every_poll(self, hook: Callable[[], None]) -> None:
        self._calls.on_every_poll(hook)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        self._calls.wait_until(condition)

    def failure_logs(self) -> dict[int, str]:
        """Return the end of each failed worker's log, by rank. It is quick and never raises."""
        return self._calls.failure_logs()

    def _stoppable_call(self, stop: Stop) -> tuple[int, Callable[[], None]]:
        """Return a new call id, and a function to poll that ends the call once `stop` is true.

        All workers must stop after the same batch. So each is held where it is, and then all run on
        to the furthest batch that any has begun.
        """
        call_id = next(self._call_ids)
        has_stopped = False

        def check_stop() -> None:
            nonlocal has_stopped
            if not has_stopped and stop():
                has_stopped = True
                furthest = max(self._calls.each("hold", call_id))
                self._calls.each("release", call_id, furthest)

        return call_id, check_stop
