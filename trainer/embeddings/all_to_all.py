"""`AllToAll`, through which ids, keys and embeddings travel, and which sizes each message.

Each worker serves some `targets`, such as its groups of shards. A worker sends a piece to every
target, and gets a piece back from it. All workers' pieces for one target have the same size, so a
piece of varying content is padded. Lists of all targets go worker by worker.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainer.runtime.comm import Communicator


class Splits(NamedTuple):
    """The elements that this worker exchanges with each worker, on the way to the shards."""

    send: list[int]
    receive: list[int]


class AllToAll:
    """The exchanges with one set of targets. With `in_bf16`, floats travel as bf16.

    `own` picks this worker's targets from a list of all.
    """

    def __init__(self, comm: Communicator, targets: Sequence[int], in_bf16: bool) -> None:
        """`targets` has the number of targets that each worker serves."""
        self._comm = comm
        self._in_bf16 = in_bf16
        self._bounds = list(accumulate(targets, initial=0))
        self.own = slice(*self._bounds[comm.rank : comm.rank + 2])

    def splits(self, sizes: np.ndarray) -> Splits:
        """Add up the `sizes` [all targets] of the pieces for each worker."""
        ends = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        send = np.diff(ends[self._bounds]).tolist()
        return Splits(send, [send[self._comm.rank]] * self._comm.size)

    def to_shards(self, values: Tensor, splits: Splits) -> Tensor:
        """Send flat ids or gradients, and return those received, worker by worker."""
        return self._exchange(values, splits.send, splits.receive)

    def from_shards(self, values: Tensor, splits: Splits) -> Tensor:
        """Send flat embeddings or answers the opposite way, given the splits of the way there."""
        return self._exchange(values, splits.receive, splits.send)

    def _exchange(self, values: Tensor, send: list[int], receive: list[int]) -> Tensor:
        in_bf16 = self._in_bf16 and values.is_floating_point()
        return self._comm.all_to_all(values, send, receive, in_bf16)
