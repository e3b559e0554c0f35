"""All workers as the driver sees them: a call goes to each, and their answers come back as one."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import count, cycle

from actors.cluster import placement
from actors.cluster.calls import Calls
from actors.cluster.connection import Embedded
from actors.train.worker import THREADS, Worker
from trainer.checkpoint.coordinator import Save
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.writer import Written
from trainer.config import ClusterConfig, Config
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.source import UserFile
from trainer.data.splits import Splits
from trainer.data.transforms.encoder import Encoder
from trainer.embeddings.plan import Machine, Plan
from trainer.embeddings.tables.dirty import Stamp
from trainer.io.folder import Folder
from trainer.monitoring.divergence import StepLosses
from trainer.monitoring.meter import Report

Stop = Callable[[], bool]


@contextmanager
def start_workers(
    config: ClusterConfig, embedded: Embedded | None, recovering: bool
) -> Iterator["Workers"]:
    with placement.reserve(config, recovering) as reservation:
        actors = reservation.start(Worker, THREADS, config, embedded)
        yield Workers(
            len(actors), Calls(config, actors, [bundle.node for bundle in reservation.bundles])
        )


class Workers:
    """The workers of one attempt at a run. Any call may raise `WorkerLostError`."""

    def __init__(self, size: int, calls: Calls) -> None:
        self._size = size
        self._calls = calls
        self._turns = count()

    def describe(self, storage_dir: str) -> list[Machine]:
        return self._calls.each("describe", storage_dir)

    def check_shared(self, folder: Folder, token: str) -> None:
        self._calls.each("check_shared", folder, token)

    def convert(self, files: list[UserFile], encoder: Encoder, cache: str) -> dict[str, FileSlice]:
        """Deal the files out for conversion, and return the converted form of each path."""
        calls = {
            self._calls.call(rank, "convert", file, encoder, cache): rank
            for file, rank in zip(files, cycle(range(self._size)))
        }
        return dict(zip((file.path for file in files), self._calls.gather(calls), strict=True))

    def build(
        self, config: Config, plan: Plan, splits: Splits, start: RestorePoint | None
    ) -> str | None:
        """Return a warning, if any worker has one."""
        rendezvous = None
        if self._size > 1:
            (rendezvous,) = self._calls.gather({self._calls.call(0, "open_rendezvous"): 0})
        warnings = self._calls.each("build", config, plan, splits, start, rendezvous)
        return next(filter(None, warnings), None)

    def train(self, until: int, stop: Stop) -> Iterator[Report]:
        """Yield reports as they come. The workers never wait for the driver to take them."""
        turn, barrier = self._turn(stop)
        streams = self._calls.send("train", until, turn)
        arrived: list[deque[Report]] = [deque() for _ in range(self._size)]
        while streams:
            barrier()
            stream = self._calls.next_ready(list(streams), barrier)
            if (report := self._calls.next_item(stream, streams[stream])) is None:
                del streams[stream]
                continue
            arrived[streams[stream]].append(report)
            if all(arrived):
                yield reduce(operator.add, [reports.popleft() for reports in arrived])

    def evaluate(self, split: str, stop: Stop) -> Report | None:
        """None: it was stopped."""
        turn, barrier = self._turn(stop)
        reports = self._calls.gather(self._calls.send("evaluate", split, turn), barrier)
        return None if stop() else reduce(operator.add, reports)

    def rescore(self) -> StepLosses:
        """Return how the model now scores the batches that it has last trained on."""
        return reduce(operator.add, self._calls.each("rescore", next(self._turns)))

    def save_sizes(self) -> list[dict[Stamp, int]]:
        return self._calls.each("save_sizes")

    def snapshot(self, save: Save) -> None:
        self._calls.each("snapshot", save)

    def when_written(self, then: Callable[[list[Written]], None]) -> None:
        self._calls.in_background("written", then)

    def finish_writing(self, leave: int = 0) -> None:
        self._calls.finish_background(leave)

    def on_every_poll(self, chore: Callable[[], None]) -> None:
        self._calls.on_every_poll(chore)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        self._calls.wait_until(condition)

    def failure_logs(self) -> dict[int, str]:
        """Return the end of each failed worker's log, by rank. It is quick and never raises."""
        return self._calls.failure_logs()

    def _turn(self, stop: Stop) -> tuple[int, Callable[[], None]]:
        """Return a number for a run of batches, and a function that ends it once `stop` says so."""
        turn = next(self._turns)
        has_stopped = False

        def barrier() -> None:
            nonlocal has_stopped
            if not has_stopped and stop():
                has_stopped = True
                self._calls.each("release", turn, max(self._calls.each("hold", turn)))

        return turn, barrier
