"""Decides when a run's workers are restarted: after a failure, and to regain lost workers."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from actors.cluster import placement
from actors.cluster.gpu_nodes import faulty_nodes, request_placement_group
from trainer.core.errors import RunError, WorkerLostError
from trainer.core.sections.cluster import ClusterConfig

POLL_SECONDS = 1
# Nodes come back one by one, and each growth costs a save and a restore.
SETTLE_SECONDS = 60


class Restarts:
    """Enforces `cluster.max_restarts`.

    The count starts again with each new checkpoint, so a long run survives any number of failures
    as long as it makes progress.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.in_a_row = 0
        self._furthest_step = 0

    def count(self, lost: WorkerLostError, saved_step: int) -> None:
        """Raise if this failure is one too many. `saved_step` is where a restart would begin."""
        if saved_step > self._furthest_step:
            self._furthest_step = saved_step
            self.in_a_row = 0
        self.in_a_row += 1
        if self.in_a_row > self.limit:
            raise RunError(
                f"{lost}\ncluster.max_restarts allows only {self.limit} with no new checkpoint "
                "in between."
            ) from None


class MissingWorkers:
    """Tracks the resources that Ray has found for the workers that a shrunken run lacks.

    Each of the `requests` is an object ref that is ready once Ray has placed one worker's bundle.
    """

    def __init__(self, requests: list[Any]) -> None:
        self._waiting = requests
        self._granted = 0
        self._polled_at = time.monotonic()
        self._granted_at = self._polled_at

    def available(self) -> int:
        """Return how many more workers it is worth restarting for."""
        now = time.monotonic()
        if self._waiting and now - self._polled_at > POLL_SECONDS:
            self._polled_at = now
            granted, self._waiting = ray.wait(
                self._waiting, num_returns=len(self._waiting), timeout=0
            )
            if granted:
                self._granted += len(granted)
                self._granted_at = now
        may_get_more = self._waiting and now - self._granted_at < SETTLE_SECONDS
        return 0 if may_get_more else self._granted


@contextmanager
def request_missing_workers(config: ClusterConfig, workers: int) -> Iterator[MissingWorkers]:
    """Request resources for each worker that the config wants beyond the current `workers`.

    A request also makes an autoscaler add a node. And unlike Ray's counts of free resources, it is
    not misled by a dead node.
    """
    assert config.workers
    needs = placement.worker_needs(config)
    with ExitStack() as stack:
        requests = []
        for _ in range(config.workers - workers):
            group = request_placement_group(needs, 1, faulty_nodes(needs))
            stack.callback(ray.util.remove_placement_group, group)
            requests.append(group.ready())
        yield MissingWorkers(requests)
