"""Starts the scorers that a job needs, and deals its input out to them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from actors import cluster, placement
from actors.calls import Calls
from actors.scorer import THREADS, ScorerActor
from actors.signals import Signals
from actors.terminal import Terminal
from trainer.checkpoint.saved import Saved
from trainer.config import ClusterConfig
from trainer.data.user_file import UserFile
from trainer.errors import UserError
from trainer.scoring.options import Options
from trainer.scoring.shares import Share, shares

SHARES_AHEAD = 2  # for each scorer, of the one whose results are being taken

# Calls a scorer's method on every share, and yields all that they yield, in the input's order.
Scorers = Callable[..., Iterator[Any]]


@dataclass(frozen=True)
class Demand:
    options: Options
    scorers: int | None  # None: as many as there are GPUs and shares for
    address: str | None


@contextmanager
def start_scorers(
    saved: Saved, demand: Demand, files: Sequence[UserFile], terminal: Terminal, signals: Signals
) -> Iterator[Scorers]:
    """A lone scorer on this machine runs in this process, which spares it the start of Ray."""
    config = ClusterConfig(address=demand.address)
    count, _ = _resolve(demand, files, torch.cuda.device_count())
    if count == 1 and not cluster.address(config):
        scorer = ScorerActor()
        terminal.scorers(1, *scorer.build(saved, demand.options))
        yield lambda method, *arguments: getattr(scorer, method)(files, *arguments)
        return

    cluster.check_working_directory()
    config = config.model_copy(update={"workers": count})
    with cluster.connect(config, ("--address", "--scorers")) as embedded, signals.handled():
        count, options = _resolve(demand, files, cluster.gpus())
        needs = {"CPU": 1, "GPU": options.gpus} if options.device == "cuda" else {"CPU": 1.0}
        with placement.reserved(needs, count, config.wait_seconds) as room:
            if not room:
                raise UserError(
                    f"--scorers: {placement.shortage(needs, f'{count} scorers')} Lower --scorers "
                    "or --gpus, or choose --device cpu."
                )
            actors = room.start(ScorerActor, THREADS, embedded)
            calls = Calls(config, actors, [seat.node for seat in room.seats], "Scorer")
            terminal.scorers(count, *calls.each("build", saved, options)[0])
            dealt = shares(files, count)
            yield lambda method, *arguments: _in_order(calls, actors, dealt, method, arguments)


def _resolve(demand: Demand, files: Sequence[UserFile], gpus: int) -> tuple[int, Options]:
    on_gpu = demand.options.uses_gpu(gpus)
    options = demand.options.model_copy(update={"device": "cuda" if on_gpu else "cpu"})
    room = max(int(gpus / options.gpus), 1) if on_gpu else 1
    wanted = demand.scorers or min(room, len(shares(files))) or 1
    return min(wanted, len(shares(files, wanted))) or 1, options


def _in_order(
    calls: Calls, actors: list[Any], dealt: list[Share], method: str, arguments: tuple[Any, ...]
) -> Iterator[Any]:
    """Results that are early wait in Ray's object store, which spills to disk."""
    sent = (
        (rank, getattr(actor, method).remote(share, *arguments))
        for share, (rank, actor) in zip(dealt, cycle(enumerate(actors)))
    )
    streams = deque(islice(sent, SHARES_AHEAD * len(actors)))
    while streams:
        rank, stream = streams.popleft()
        while (result := next(calls.next_ready([stream]), None)) is not None:
            yield calls.get(result, rank)
        streams.extend(islice(sent, 1))
