"""The bytes that a step's collectives put on each worker's links."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.embeddings.plan import Machine, node_size


class Flow(NamedTuple):
    """The bytes of one collective. Each array is [2, workers]: within a node, and between nodes."""

    sent: np.ndarray
    received: np.ndarray

    @property
    def busiest(self) -> np.ndarray:
        """The most [2] that any one worker sends, or receives, over each kind of link."""
        return np.maximum(self.sent, self.received).max(axis=1)


class Traffic(NamedTuple):
    """A step's collectives. Embeddings take the routes of their gradients, the other way."""

    ids: Flow  # with their lengths
    gradients: list[Flow]  # of pooled sums, of single rows, and the two of a hierarchical reduce
    all_reduce: Flow

    @property
    def embeddings_and_gradients(self) -> Flow:
        both_ways = np.sum([flow.sent + flow.received for flow in self.gradients], axis=0)
        return Flow(both_ways, both_ways)


class Links:
    """Works out the `Flow` of each kind of collective among these machines.

    A `group` is `node_size` consecutive workers. It is a whole node, unless the nodes differ.
    """

    def __init__(self, machines: Sequence[Machine]) -> None:
        _, self._node = np.unique([machine.node for machine in machines], return_inverse=True)
        self._workers = len(machines)
        self._group_size = node_size(machines)
        self._groups = self._workers // self._group_size
        self._neighbours = self.node_totals(np.ones(self._workers))

    @property
    def spans_nodes(self) -> bool:
        return bool(self._node.any())

    def node_totals(self, amounts: np.ndarray) -> np.ndarray:
        """Given an amount [workers] for each worker, return that of its whole node [workers]."""
        return np.bincount(self._node, amounts)[self._node]

    def all_to_all(self, sizes: np.ndarray) -> Flow:
        """Each worker gets `sizes` [workers] bytes from every other."""
        return self._among_peers(sizes, stride=1)

    def hierarchical(self, sizes: np.ndarray) -> list[Flow]:
        """Each worker's whole group gets `sizes` [workers] bytes from every worker, in two hops.

        A worker sends that to the group's worker of its own local rank, which passes what it got
        from all groups on to the rest of its group.
        """
        passed_on = np.stack([(self._group_size - 1) * self._groups * sizes, 0 * sizes])
        return [self._among_peers(sizes, self._group_size), Flow(passed_on, passed_on)]

    def all_reduce(self, size: float) -> Flow:
        """There is a ring in each group, and those between groups use every worker's card."""
        within = 2 * size * (self._group_size - 1) / self._group_size
        between = 2 * size * (self._groups - 1) / self._workers
        each = np.tile([[within], [between]], self._workers)
        return Flow(each, each)

    def _among_peers(self, sizes: np.ndarray, stride: int) -> Flow:
        """An all-to-all among every `stride`th worker. `sizes` is equal within each stride."""
        in_node = self.node_totals(sizes) / stride
        peers_in_node = self._neighbours / stride
        return Flow(
            sent=np.stack([in_node - sizes, sizes.sum() / stride - in_node]),
            received=sizes * np.stack([peers_in_node - 1, self._workers / stride - peers_in_node]),
        )
