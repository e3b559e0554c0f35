"""The operators of an embedding cache: hash table probes, and moving rows in and out of slots.

`swap_cpu` and `swap_gpu` implement them. The GPU has kernels of its own so that the host never
waits to learn how many rows missed. Keys, slots and indices of records count from 1. Zero means
none, and pads the lists whose true length only the device knows.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from trainer.ops import swap_cpu
from trainer.ops.initializer import KeyedRows


class Operators(Protocol):
    """What the modules `swap_cpu` and `swap_gpu` both provide."""

    def compact(self, values: Tensor, limit: int) -> Tensor:
        """Return the non-zero values in order, of which there are at most `limit`.

        On a GPU, the result is padded with zeros to `limit`.
        """

    def sort(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys with equal ones adjacent, and where each was. On a GPU, 0 comes last."""

    def scatter(self, target: Tensor, indices: Tensor, values: Tensor) -> None:
        """Set `target[indices]` to `values` [indices] or [1]. `target[0]` may be left out."""

    def find(self, buckets: Tensor, keys: Tensor, wanted: Tensor) -> Tensor:
        """Return each wanted key's position in `keys`, or 0, by linear probing in `buckets`."""

    def insert(self, buckets: Tensor, positions: Tensor, keys: Tensor) -> None:
        """Put each non-zero key's position into a bucket on that key's probe sequence."""

    def route(self, records: int, sources: Tensor, targets: Tensor) -> Sequence[Tensor]:
        """Prepare `swap`'s `route` from `sources` and `targets` [moves], which index the records.

        `records` is the number of records.
        """

    def swap(
        self, records: Tensor, parts: list[Tensor], slots: Tensor, route: Sequence[Tensor]
    ) -> None:
        """For each move, copy the slot's row to `records[target]`, and `records[source]` into it.

        `records` [rows, floats] is in host memory, with each row's weights and optimizer state side
        by side. `parts` are the cache's weights and states, each [slots, its floats]. A source or
        target of 0 skips that copy. A move's source and target may be the same.
        """

    def make_rows(self, parts: list[Tensor], slots: Tensor, new: Tensor, keys: KeyedRows) -> None:
        """Give the slot of each non-zero key in `new` its initial weights and zero state."""


def operators_for(device: torch.device) -> Operators:
    if device.type == "cpu":
        return swap_cpu
    from trainer.ops import swap_gpu  # Triton is slow to import

    return swap_gpu
