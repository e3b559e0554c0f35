"""`AllToAll`, through which the model-parallel shardings communicate, and which sizes each message.

Each worker serves some `targets`: its pooled lookups, or its unpooled shards. A worker sends a
piece to every target, and gets a piece back from it. Lists of all targets go worker by worker.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainer.runtime.comm import Communicator


class Splits(NamedTuple):
    """The elements that this worker exchanges with each worker, on the way to the shards."""

    send: list[int]
    receive: list[int]


class AllToAll:
    """One sharding's exchanges. With `in_bf16`, floats travel as bf16."""

    def __init__(self, comm: Communicator, targets: Sequence[int], in_bf16: bool) -> None:
        """`targets` has the number of targets that each worker serves."""
        self._comm = comm
        self._in_bf16 = in_bf16
        self._targets = targets
        self._own_targets = targets[comm.rank]
        self._bounds = np.cumsum([0, *targets])

    def splits(self, sent: np.ndarray, received: np.ndarray) -> Splits:
        """Add up the sizes of the pieces for each worker.

        `sent` [all targets] has the size of this worker's piece for each target, and `received`
        [workers, own targets] that of each worker's piece for each target here.
        """
        ends = np.concatenate([[0], np.cumsum(sent, dtype=np.int64)])
        return Splits(np.diff(ends[self._bounds]).tolist(), received.sum(axis=1).tolist())

    def equal_pieces(self, values: Tensor) -> Tensor:
        """Send a row of `values` [all targets, n] to each target, which needs no sizes first.

        Return the rows received, [workers * own targets, n].
        """
        workers = self._comm.size
        size = values.shape[1]
        send = [size * count for count in self._targets]
        splits = Splits(send, [size * self._own_targets] * workers)
        return self.to_shards(values.flatten(), splits).view(workers * self._own_targets, size)

    def to_shards(self, values: Tensor, splits: Splits) -> Tensor:
        """Send flat ids or gradients, and return those received, worker by worker."""
        return self._exchange(values, splits.send, splits.receive)

    def from_shards(self, values: Tensor, splits: Splits) -> Tensor:
        """Send flat embeddings the opposite way, given the splits of their gradients."""
        return self._exchange(values, splits.receive, splits.send)

    def _exchange(self, values: Tensor, send: list[int], receive: list[int]) -> Tensor:
        in_bf16 = self._in_bf16 and values.is_floating_point()
        return self._comm.all_to_all(values, send, receive, in_bf16)
