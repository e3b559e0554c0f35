"""The device memory that training leaves unused, in which a snapshot's rows can wait.

A copy within a GPU is many times faster than one to RAM, and needs no RAM. But a step must
never find its memory taken. So snapshots get the lesser of what the plan leaves and what
measurements show to be free, since a user's model may take more than planned, keyed tables grow,
and another process may share the GPU. This decides how long a save pauses, never what it holds.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch

from trainer.runtime.memory_stats import free_memory, peak_above_present, total_memory

# Of the device's memory. This stays free even at training's peak, for libraries, fragmentation and
# the snapshot's own temporaries.
MARGIN_SHARE = 0.15


class SpareMemory:
    """Counts the bytes that are lent to unwritten files, and says whether more may be.

    Only the training thread may call it.
    """

    def __init__(self, planned: int, device: torch.device) -> None:
        self.planned = planned
        self._device = device
        self._loans: deque[tuple[Future[Any], int]] = deque()  # each file's write and bytes
        self._lent = 0
        self._most_lent = 0  # since the last snapshot began
        self._step_bytes = 0  # the most that a step or an evaluation has taken beside the model
        self._growth_bytes = 0  # that the limit leaves for keyed tables
        self._limit = 0

    def measure(self, growth_bytes: int) -> None:
        """Set the limit for a snapshot. Call this before each, with no batch in flight.

        `growth_bytes` is what the keyed tables would take if they grew.
        """
        if not self.planned:
            return
        self._collect()
        # The last snapshot's files were part of the peak, and are no part of a step.
        returned = self._most_lent - self._lent
        self._step_bytes = max(self._step_bytes, peak_above_present(self._device) - returned)
        self._most_lent = self._lent
        self._set_limit(growth_bytes)

    def has_room(self, size: int) -> bool:
        self._collect()
        return self._lent + size <= self._limit

    def lend(self, size: int, write: Future[Any]) -> None:
        """Count so many bytes as taken until `write` is done."""
        self._loans.append((write, size))
        self._lent += size
        self._most_lent = max(self._most_lent, self._lent)

    def leave_room_to_grow(self, growth_bytes: Callable[[], int]) -> None:
        """If keyed tables have grown, wait for as many files as stand in the way of more growth."""
        self._collect()
        if not self._loans or growth_bytes() == self._growth_bytes:
            return
        self._set_limit(growth_bytes())
        while self._loans and self._lent > self._limit:
            wait([self._loans[0][0]])
            self._collect()

    def _set_limit(self, growth_bytes: int) -> None:
        self._growth_bytes = growth_bytes
        margin = int(MARGIN_SHARE * total_memory(self._device))
        unused = free_memory(self._device) - self._step_bytes - growth_bytes - margin
        self._limit = min(self.planned, self._lent + unused)

    def _collect(self) -> None:
        while self._loans and self._loans[0][0].done():
            self._lent -= self._loans.popleft()[1]
