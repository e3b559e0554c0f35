"""`RowSupply`: the rows that a store has left to give to new ids."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.ops.keys.interface import END, FREE_COUNT, GIVEN

# A row that is freed in one step may be given out so many steps later. Under `semi_sync`, the next
# step is looked up before the row's last update.
REUSE_STEPS = 2


def end_of(state: Sequence[int]) -> int:
    """Return the number of rows that were ever given out, from a supply's `state`."""
    return state[END] + max(state[GIVEN] - state[FREE_COUNT], 0)


class RowSupply:
    """Evicted rows, and then all from `first` on. Kernels take them through `state` [4]."""

    def __init__(self, first: int, device: torch.device) -> None:
        self.state = torch.zeros(4, dtype=torch.int64, device=device)
        self._resting = deque[tuple[int, Tensor]]()  # freed rows, each with its step
        self._restart(self.state.new_empty(0), first)

    @property
    def end(self) -> int:
        """This waits for the current stream."""
        return end_of(self.state.tolist())

    def take(self, count: int) -> np.ndarray:
        """Return so many rows that were never used, before the first batch."""
        first = self.end
        self._restart(self._free, first + count)
        return np.arange(first, first + count)

    def give_back(self, rows: Tensor, step: int) -> None:
        if len(rows):
            self._resting.append((step, rows.to(self.state.device)))

    def prepare(self, step: int) -> None:
        """Offer the rows that have rested long enough by this step."""
        rested = []
        while self._resting and self._resting[0][0] + REUSE_STEPS <= step:
            rested.append(self._resting.popleft()[1])
        if rested:
            state = self.state.tolist()
            self._restart(torch.cat([self._free[state[GIVEN] :], *rested]), end_of(state))

    def _restart(self, free: Tensor, end: int) -> None:
        self._free = free
        self.state.copy_(torch.tensor([free.data_ptr(), len(free), end, 0]))
