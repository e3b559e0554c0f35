"""Evens out a placement, by moving tables off the busiest worker or swapping them for others.

`place` balances one rough figure for each shard. This goes by the predicted step.
"""

from collections.abc import Iterator

import numpy as np

from trainer.planner.costs.step_time import CostModel
from trainer.planner.search.options import Option
from trainer.planner.search.placement import Capacity

MAX_TRIES = 1000
MOVABLE = ("table_wise", "table_row_wise")  # they take one worker, or one node

# The new workers of some options, by their index.
Move = dict[int, np.ndarray]


class Placed:
    """An option for each table, with the `workers` of each one's places.

    `fixed` is the work [workers, fields] of all other tables.
    """

    def __init__(
        self,
        options: list[Option],
        workers: list[np.ndarray],
        capacity: Capacity,
        costs: CostModel,
        fixed: np.ndarray,
    ) -> None:
        self.options = options
        self.workers = workers
        self._costs = costs
        self._work = fixed.copy()
        self._free = np.stack([capacity.device_bytes, capacity.host_bytes], axis=1)
        for option, its_workers in zip(options, workers, strict=True):
            _add(option, its_workers, self._work, self._free)
        self.seconds = self._seconds(self._work)

    def balance(self) -> None:
        """Make moves that fit and shorten the step, until none does or the tries run out."""
        moves = self._moves()
        for _ in range(MAX_TRIES):
            move = next(moves, None)
            if move is None:
                return
            if self._make_if_better(move):
                moves = self._moves()

    def _seconds(self, work: np.ndarray) -> tuple[float, float]:
        """Return the step and, to decide ties, the step with nothing hidden. Both are rounded."""
        step = self._costs.step_time(work)
        in_turn = self._costs.step_time(work, overlaps=False)
        return round(step.device, 12), round(in_turn.device, 12)

    def _moves(self) -> Iterator[Move]:
        busy = self._work @ self._costs.prices
        movable = [n for n, option in enumerate(self.options) if option.cut.sharding in MOVABLE]
        movable.sort(key=lambda n: busy[self.workers[n][0]])  # so the idlest are swapped with first
        busiest = int(busy.argmax())
        for index in (n for n in movable if busiest in self.workers[n]):
            here = self.workers[index]
            first = len(here) * int(busy.reshape(-1, len(here)).max(axis=1).argmin())
            yield {index: first + np.arange(len(here))}
            for other in movable:
                there = self.workers[other]
                if len(there) == len(here) and busiest not in there:
                    yield {index: there, other: here}

    def _make_if_better(self, move: Move) -> bool:
        work = self._work.copy()
        free = self._free.copy()
        for index, workers in move.items():
            _add(self.options[index], self.workers[index], work, free, times=-1)
            _add(self.options[index], workers, work, free)
        if np.any(free < np.minimum(self._free, 0)):
            return False
        seconds = self._seconds(work)
        if seconds >= self.seconds:
            return False
        self._work = work
        self._free = free
        self.seconds = seconds
        for index, workers in move.items():
            self.workers[index] = workers
        return True


def _add(
    option: Option, workers: np.ndarray, work: np.ndarray, free: np.ndarray, times: int = 1
) -> None:
    """Add an option to `work`, and take its bytes from `free` [workers, device and host]."""
    option.work.add_to(work, workers, times)
    free[:, 0] -= times * option.shared_bytes
    np.subtract.at(free, workers, (times * option.device_bytes, times * option.host_bytes))
