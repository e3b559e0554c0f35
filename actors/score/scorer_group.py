"""Starts the scorers that a job needs, and deals its input out to them."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import ceil
from typing import Any

from actors.cluster import connection, placement
from actors.cluster.calls import Calls
from actors.cluster.signals import Signals
from actors.score.scorer import THREADS, ScorerActor
from actors.tracking.terminal import Terminal
from trainer.checkpoint.reader import CheckpointReader
from trainer.config import ClusterConfig
from trainer.core.errors import RunError, UserError, WorkerLostError
from trainer.data.sources.source import UserFile
from trainer.inference.memory_model import explain_gpus
from trainer.inference.options import Options
from trainer.inference.shares import Share, shares
from trainer.runtime import gpus

SHARES_AHEAD = 2  # for each scorer, of the one whose results are being taken

# Calls a scorer's method on every share, and yields all that they yield, in the input's order.
Scorers = Callable[..., Iterator[Any]]


@dataclass(frozen=True)
class Demand:
    """The scorers that the user has asked for."""

    options: Options
    scorers: int | None  # None: as many as there are GPUs and shares for
    address: str | None


@contextmanager
def start_scorers(
    saved: CheckpointReader,
    demand: Demand,
    files: Sequence[UserFile],
    terminal: Terminal,
    signals: Signals,
) -> Iterator[Scorers]:
    """A lone scorer on this machine runs in this process, which spares it the start of Ray."""
    device = "cuda" if demand.options.uses_gpu(0) else demand.options.device
    config = ClusterConfig(address=demand.address, device=device)
    is_here = not connection.address(config)
    here = len(gpus.survey().usable) if is_here and device != "cpu" else 0
    count, _ = _resolve(demand, files, here)
    if count == 1 and is_here:
        explain_gpus(demand.options, "--device", terminal.warn)
        scorer = ScorerActor()
        terminal.scorers(1, *scorer.build(saved, demand.options))
        yield lambda method, *arguments: getattr(scorer, method)(files, *arguments)
        return

    connection.check_working_directory()
    config = config.model_copy(update={"workers": count})
    with connection.connect(config, ("--address", "--scorers")) as embedded, signals.handled():
        wanted = config.model_copy(update={"workers": ceil(count * demand.options.gpus)})
        usable = placement.usable_gpus(wanted, "--device", terminal.warn)
        count, options = _resolve(demand, files, usable)
        config = config.model_copy(update={"workers": count})
        with closing(ScorerGroup(config, embedded, saved, options, terminal)) as group:
            group.start()
            yield partial(group.in_order, shares(files, count))


def _resolve(demand: Demand, files: Sequence[UserFile], usable: int) -> tuple[int, Options]:
    on_gpu = demand.options.uses_gpu(usable)
    options = demand.options.model_copy(update={"device": "cuda" if on_gpu else "cpu"})
    reservation = max(int(usable / options.gpus), 1) if on_gpu else 1
    wanted = demand.scorers or min(reservation, len(shares(files))) or 1
    return min(wanted, len(shares(files, wanted))) or 1, options


@dataclass
class _Task:
    """A share whose results have not all been passed on."""

    share: Share
    passed_on: int = 0  # results, over all attempts
    # Of the present attempt:
    rank: int | None = None
    stream: Any = None
    received: int = 0


class ScorerGroup:
    """Scorers on Ray. The others redo a lost one's shares, or new ones if none is left."""

    def __init__(
        self,
        config: ClusterConfig,
        embedded: connection.Embedded | None,
        saved: CheckpointReader,
        options: Options,
        terminal: Terminal,
    ) -> None:
        assert config.workers
        self._config = config
        self._count = config.workers
        self._embedded = embedded
        self._saved = saved
        self._options = options
        self._terminal = terminal
        self._needs = {"CPU": 1, "GPU": options.gpus} if options.device == "cuda" else {"CPU": 1.0}
        self._reservation = ExitStack()
        self._losses = 0  # since the last result

    def start(self) -> None:
        """Return once there are scorers that have loaded the model."""
        reservation = self._reserve(self._count, self._config.wait_seconds)
        if not reservation:
            raise UserError(
                f"--scorers: {placement.shortage(self._needs, f'{self._count} scorers')} Lower "
                "--scorers or --gpus, or choose --device cpu."
            )
        self._build(reservation)

    def close(self) -> None:
        self._reservation.close()

    def in_order(self, dealt: list[Share], method: str, *arguments: Any) -> Iterator[Any]:
        """Yield every share's results. Early ones wait in Ray's object store, which spills."""
        tasks = deque(map(_Task, dealt))
        while tasks:
            self._deal(tasks, method, arguments)
            task = tasks[0]
            assert task.rank is not None
            try:
                result = self._calls.next_item(self._calls.next_ready([task.stream]), task.rank)
            except WorkerLostError as lost:
                self._recover(lost, tasks)
                continue
            if result is None:
                tasks.popleft()
                continue
            # Every attempt cuts a share into the same results, so they can be matched by number.
            task.received += 1
            if task.received > task.passed_on:
                task.passed_on += 1
                self._losses = 0
                yield result

    def _deal(self, tasks: deque[_Task], method: str, arguments: tuple[Any, ...]) -> None:
        """Give each of the next few shares that has no scorer to the one with the fewest."""
        ranks = self._calls.ranks
        ahead = list(islice(tasks, SHARES_AHEAD * len(ranks)))
        for task in ahead:
            if task.rank is None:
                task.rank = min(ranks, key=Counter(other.rank for other in ahead).__getitem__)
                task.stream = self._calls.call(task.rank, method, task.share, *arguments)
                task.received = 0

    def _recover(self, lost: WorkerLostError, tasks: deque[_Task]) -> None:
        self._drop(lost)
        for task in tasks:
            if task.rank not in self._calls.ranks:
                task.rank = task.stream = None
        if not self._calls.ranks:
            self._build(self._new_room())

    def _drop(self, lost: WorkerLostError) -> None:
        self._losses += 1
        if self._losses > self._config.max_restarts:
            raise RunError(
                f"{lost}\nScorers have been lost {self._losses} times with no result in between, "
                "so the input or the model may be the cause."
            ) from None
        self._calls.drop_failed()
        left = len(self._calls.ranks)
        sequel = f"Scoring goes on with {left}." if left else "Starting new scorers."
        self._terminal.warn(f"{lost}\n{sequel}")

    def _build(self, reservation: placement.Reservation) -> None:
        actors = reservation.start(ScorerActor, THREADS, self._embedded)
        self._calls = Calls(
            self._config, actors, [bundle.node for bundle in reservation.bundles], "Scorer"
        )
        builds = self._calls.send("build", self._saved, self._options)
        while builds:
            try:
                return self._terminal.scorers(len(builds), *self._calls.gather(builds)[0])
            except WorkerLostError as lost:
                self._drop(lost)
                builds = {call: rank for call, rank in builds.items() if rank in self._calls.ranks}
        self._build(self._new_room())

    def _new_room(self) -> placement.Reservation:
        """Take as many as before or, failing that, half as many, and so on."""
        count = self._count
        while count > 1:
            if reservation := self._reserve(count, self._config.wait_seconds):
                return reservation
            count //= 2
        # Ray may take a minute to give up on a node, and until then it can place nothing.
        if reservation := self._reserve(1, self._config.timeout_seconds):
            return reservation
        raise RunError(f"No scorer is left, with {placement.shortage(self._needs, '1 scorer')}")

    def _reserve(self, count: int, seconds: float) -> placement.Reservation | None:
        self._reservation.close()
        reservation = placement.reserved(self._needs, count, seconds, as_peers=False)
        return self._reservation.enter_context(reservation)
