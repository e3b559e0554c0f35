"""Starts the scorers that a job needs, and distributes the shares of its input among them."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from math import ceil
from typing import Any

from actors.cluster import connection, placement
from actors.cluster.calls import Calls
from actors.cluster.signals import Signals
from actors.score.scorer import THREADS, ScorerActor
from actors.tracking.terminal import Terminal
from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import RunError, UserError, WorkerLostError
from trainer.core.sections.cluster import ClusterConfig
from trainer.data.catalogue import Catalogue
from trainer.data.sources.source import UserFile
from trainer.inference.inputs.shares import Share, shares, whole_input, worthwhile_scorers
from trainer.inference.memory_model import explain_gpus
from trainer.inference.options import Options
from trainer.runtime import gpus

SHARES_AHEAD = 2  # in flight for each scorer, which bounds the results that wait for their turn


@dataclass(frozen=True)
class Scorers:
    """A job's scorers, whether one in this process or several on Ray, and its input."""

    shares: list[Share]
    # Takes units of work such as the shares, a scorer's method, and the method's other arguments.
    # It calls the method on every unit, and yields all that those yield, in the units' order.
    in_order: Callable[..., Iterator[Any]]


@dataclass(frozen=True)
class Demand:
    """The scorers that the user has asked for."""

    options: Options
    scorers: int | None  # None: as many as there are GPUs and shares for
    address: str | None  # of a Ray cluster
    catalogue: Catalogue | None = None  # the items among which they are to search


@contextmanager
def start_scorers(
    saved: CheckpointReader,
    demand: Demand,
    files: Sequence[UserFile],
    terminal: Terminal,
    signals: Signals,
    cuts_text: bool,
) -> Iterator[Scorers]:
    """Start scorers for these files, and stop them on exit.

    A single scorer on this machine runs in this process, which saves starting Ray. `cuts_text` is
    as for `shares`.
    """
    device = "cuda" if demand.options.uses_gpu(0) else demand.options.device
    config = ClusterConfig(address=demand.address, device=device)
    is_local = not connection.address(config)
    local_gpus = len(gpus.survey().usable) if is_local and device != "cpu" else 0
    count, _ = _resolve(demand, files, local_gpus, cuts_text)
    if count == 1 and is_local:
        explain_gpus(demand.options, "--device", terminal.warn)
        scorer = ScorerActor()
        terminal.scorers(1, *scorer.build(saved, demand.options, demand.catalogue))

        def here(work: Sequence[Any], method: str, *arguments: Any) -> Iterator[Any]:
            for unit in work:
                yield from getattr(scorer, method)(unit, *arguments)

        yield Scorers([whole_input(files, cuts_text)], here)
        return

    connection.check_working_directory()
    config = config.model_copy(update={"workers": count})
    with connection.connect(config, ("--address", "--scorers")) as embedded, signals.handled():
        wanted = config.model_copy(update={"workers": ceil(count * demand.options.gpus)})
        usable = placement.usable_gpus(wanted, "--device", terminal.warn)
        count, options = _resolve(demand, files, usable, cuts_text)
        config = config.model_copy(update={"workers": count})
        group = ScorerGroup(config, embedded, saved, options, terminal, demand.catalogue)
        with closing(group):
            group.start()
            yield Scorers(shares(files, count, cuts_text), group.in_order)


def _resolve(
    demand: Demand, files: Sequence[UserFile], usable: int, cuts_text: bool
) -> tuple[int, Options]:
    """Return how many scorers to start on the `usable` GPUs, and options with a set device."""
    on_gpu = demand.options.uses_gpu(usable)
    options = demand.options.model_copy(update={"device": "cuda" if on_gpu else "cpu"})
    capacity = max(int(usable / options.gpus), 1) if on_gpu else 1
    wanted = demand.scorers or min(capacity, worthwhile_scorers(files)) or 1
    return min(wanted, len(shares(files, wanted, cuts_text))) or 1, options


@dataclass
class _Assignment:
    """A share whose results have not all been yielded."""

    share: Any  # a `Share`, or another unit of work
    yielded: int = 0  # results, over all attempts
    # The rest is of the present attempt.
    rank: int | None = None  # None: no scorer has the share
    stream: Any = None  # Ray's generator of the results
    received: int = 0


class ScorerGroup:
    """Scorers as Ray actors.

    If one is lost, the others redo its shares. If none is left, new ones are started.
    """

    def __init__(
        self,
        config: ClusterConfig,
        embedded: connection.Embedded | None,
        saved: CheckpointReader,
        options: Options,
        terminal: Terminal,
        catalogue: Catalogue | None = None,
    ) -> None:
        assert config.workers
        self._config = config
        self._count = config.workers
        self._embedded = embedded
        self._saved = saved
        self._options = options
        self._catalogue = catalogue
        self._terminal = terminal
        on_gpu = options.device == "cuda"
        self._resources = {"CPU": 1, "GPU": options.gpus} if on_gpu else {"CPU": 1.0}  # for each
        self._reservation = ExitStack()
        self._losses = 0  # how many scorers were lost since the last result

    def start(self) -> None:
        """Return once there are scorers that have loaded the model."""
        reservation = self._reserve(self._count, self._config.wait_seconds)
        if not reservation:
            raise UserError(
                f"--scorers: {placement.shortage(self._resources, f'{self._count} scorers')} Lower "
                "--scorers or --gpus, or choose --device cpu."
            )
        self._build(reservation)

    def close(self) -> None:
        self._reservation.close()

    def in_order(self, work: Sequence[Any], method: str, *arguments: Any) -> Iterator[Any]:
        """Call a scorer's `method` on each share, and yield the results in the shares' order.

        Results that come early wait in Ray's object store, which spills to disk.
        """
        assignments = deque(map(_Assignment, work))
        while assignments:
            self._assign(assignments, method, arguments)
            assignment = assignments[0]
            assert assignment.rank is not None
            try:
                (ready,) = self._calls.ready([assignment.stream])
                result = self._calls.next_item(ready, assignment.rank)
            except WorkerLostError as lost:
                self._recover(lost, assignments)
                continue
            if result is None:
                assignments.popleft()
                continue
            # Every attempt cuts a share into the same results, so they can be matched by number.
            assignment.received += 1
            if assignment.received > assignment.yielded:
                assignment.yielded += 1
                self._losses = 0
                yield result

    def _assign(
        self, assignments: deque[_Assignment], method: str, arguments: tuple[Any, ...]
    ) -> None:
        """Give each of the next few shares that has no scorer to the one with the fewest."""
        ranks = self._calls.ranks
        ahead = list(islice(assignments, SHARES_AHEAD * len(ranks)))
        for assignment in ahead:
            if assignment.rank is None:
                load = Counter(other.rank for other in ahead)
                assignment.rank = min(ranks, key=load.__getitem__)
                assignment.stream = self._calls.call(
                    assignment.rank, method, assignment.share, *arguments
                )
                assignment.received = 0

    def _recover(self, lost: WorkerLostError, assignments: deque[_Assignment]) -> None:
        """Free the lost scorers' shares for others, and start new scorers if none is left."""
        self._drop(lost)
        for assignment in assignments:
            if assignment.rank not in self._calls.ranks:
                assignment.rank = None
                assignment.stream = None
        if not self._calls.ranks:
            self._build(self._reserve_again())

    def _drop(self, lost: WorkerLostError) -> None:
        """Go on without the failed scorers, unless too many have been lost in a row."""
        self._losses += 1
        if self._losses > self._config.max_restarts:
            raise RunError(
                f"{lost}\nScorers have been lost {self._losses} times with no result in between, "
                "so the input or the model may be the cause."
            ) from None
        self._calls.drop_failed()
        left = len(self._calls.ranks)
        outcome = f"Scoring goes on with {left}." if left else "Starting new scorers."
        self._terminal.warn(f"{lost}\n{outcome}")

    def _build(self, reservation: placement.Reservation) -> None:
        """Start an actor in each bundle, and wait until those that survive have the model."""
        actors = reservation.start(ScorerActor, THREADS, self._embedded)
        self._calls = Calls(
            self._config, actors, [bundle.node for bundle in reservation.bundles], "Scorer"
        )
        builds = self._calls.send("build", self._saved, self._options, self._catalogue)
        while builds:
            try:
                table_placement, warning = self._calls.gather(builds)[0]
                self._terminal.scorers(len(builds), table_placement, warning)
                return
            except WorkerLostError as lost:
                self._drop(lost)
                builds = {call: rank for call, rank in builds.items() if rank in self._calls.ranks}
        self._build(self._reserve_again())

    def _reserve_again(self) -> placement.Reservation:
        """Reserve for as many scorers as at the start or, failing that, half as many, and so on."""
        count = self._count
        while count > 1:
            if reservation := self._reserve(count, self._config.wait_seconds):
                return reservation
            count //= 2
        # Ray may take a minute to give up on a node, and until then it can place nothing.
        if reservation := self._reserve(1, self._config.timeout_seconds):
            return reservation
        raise RunError(f"No scorer is left, with {placement.shortage(self._resources, '1 scorer')}")

    def _reserve(self, count: int, seconds: float) -> placement.Reservation | None:
        self._reservation.close()
        reservation = placement.reserved(self._resources, count, seconds, as_peers=False)
        return self._reservation.enter_context(reservation)
