"""The few operators that a GPU needs kernels of our own for, so that no count reaches the host."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from trainer.ops import swap_cpu
from trainer.ops.initializer import KeyedRows


class Operators(Protocol):
    def compact(self, values: Tensor, limit: int) -> Tensor:
        """Return the at most `limit` values that are not zero, in order. Zeros may follow."""

    def find(self, buckets: Tensor, keys: Tensor, wanted: Tensor) -> Tensor:
        """Return each wanted key's position in `keys`, or 0, by linear probing in `buckets`."""

    def insert(self, buckets: Tensor, positions: Tensor, keys: Tensor) -> None:
        """Put the position of each key but 0 into a bucket that its probe reaches."""

    def route(self, records: int, sources: Tensor, targets: Tensor) -> Sequence[Tensor]:
        """Return what `swap` needs to know of these places, among so many records."""

    def swap(
        self, records: Tensor, parts: list[Tensor], slots: Tensor, route: Sequence[Tensor]
    ) -> None:
        """Move each slot's row to `records[target]`, and `records[source]` into the slot.

        `parts` are the cache's weights and state. A row's source and target may be one place.
        """

    def make_rows(self, parts: list[Tensor], slots: Tensor, new: Tensor, keys: KeyedRows) -> None:
        """Give the slot of each key in `new` but 0 the row's initial value, and no state."""


def operators_for(device: torch.device) -> Operators:
    if device.type == "cpu":
        return swap_cpu
    from trainer.ops import swap_gpu  # Triton is slow to import

    return swap_gpu
