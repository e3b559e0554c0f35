"""Adds up the workers' reports in a tree, so that no process merges more than a few.

A report has a histogram of up to a million bins. One thread could not merge hundreds of them as
often as they come. So each worker adds its children's to its own and sends the sum to its parent,
and the driver gets only those of the roots.
"""

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from queue import SimpleQueue

from trainer.monitoring.meter import Report

FAN_IN = 8  # the most roots, and the most branches that meet at one level

Parents = Sequence[int | None]  # each worker's parent by rank, and None for a root


def parents_of(workers: int) -> list[int | None]:
    """Return a tree in which each worker's branch is a run of ranks that begins with its own.

    Sums therefore keep the workers' order. With eight workers on a node, a node is one branch.
    """
    parents: list[int | None] = [None] * workers
    size = 1  # of the branches that are joined at this level
    while workers > size * FAN_IN:
        for rank in range(0, workers, size):
            if offset := rank % (size * FAN_IN):
                parents[rank] = rank - offset
        size *= FAN_IN
    return parents


class ReportTree:
    """One worker's place in the tree. All workers must add reports of the same steps, in order.

    `send(parent, report)` calls `receive` on the parent, and returns once that is done.
    """

    def __init__(self, rank: int, parents: Parents, send: Callable[[int, Report], None]) -> None:
        self._parent = parents[rank]
        self._send = send
        self._inboxes = {
            child: SimpleQueue[Report]() for child, parent in enumerate(parents) if parent == rank
        }
        self._thread = ThreadPoolExecutor(1, "reports")

    def receive(self, child: int, report: Report) -> None:
        self._inboxes[child].put(report)

    def add(self, own: Future[Report]) -> Future[Report | None]:
        """Start to add up this worker's branch. A root gets the sum, and any other worker None."""
        return self._thread.submit(self._add_up, own)

    def _add_up(self, own: Future[Report]) -> Report | None:
        children = (inbox.get() for inbox in self._inboxes.values())
        total = reduce(operator.add, children, own.result())
        if self._parent is None:
            return total
        self._send(self._parent, total)
        return None
