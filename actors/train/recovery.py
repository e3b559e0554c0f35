"""When a run's workers are replaced: after a failure, and when there is room for more of them."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from actors.cluster import placement
from actors.cluster.gpu_nodes import ask_for, unfit_nodes
from trainer.config import ClusterConfig
from trainer.core.errors import RunError, WorkerLostError

LOOK_SECONDS = 1
# Nodes come back one by one, and each growth costs a save and a restore.
SETTLE_SECONDS = 60


class Restarts:
    """Counts the failures since the run last got further, so that any length of run can finish."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.in_a_row = 0
        self._furthest = 0

    def count(self, lost: WorkerLostError, saved_step: int) -> None:
        """Raise if this failure is one too many. `saved_step` is where a restart would begin."""
        if saved_step > self._furthest:
            self._furthest = saved_step
            self.in_a_row = 0
        self.in_a_row += 1
        if self.in_a_row > self.limit:
            raise RunError(
                f"{lost}\ncluster.max_restarts allows only {self.limit} with no new checkpoint "
                "in between."
            ) from None


class Vacancies:
    """The workers that a shrunken run lacks. It asks Ray for their room while it trains on."""

    def __init__(self, requests: list[Any]) -> None:
        """Each request is a call that ends once Ray has reserved room for one worker."""
        self._waiting = requests
        self._granted = 0
        self._looked_at = self._granted_at = time.monotonic()

    def fillable(self) -> int:
        """Return how many more workers it is worth restarting for."""
        now = time.monotonic()
        if self._waiting and now - self._looked_at > LOOK_SECONDS:
            self._looked_at = now
            granted, self._waiting = ray.wait(
                self._waiting, num_returns=len(self._waiting), timeout=0
            )
            if granted:
                self._granted += len(granted)
                self._granted_at = now
        may_get_more = self._waiting and now - self._granted_at < SETTLE_SECONDS
        return 0 if may_get_more else self._granted


@contextmanager
def vacancies(config: ClusterConfig, workers: int) -> Iterator[Vacancies]:
    """A request also has an autoscaler add a node. Unlike Ray's counts, it passes dead ones by."""
    assert config.workers
    needs = placement.worker_needs(config)
    with ExitStack() as stack:
        requests = []
        for _ in range(config.workers - workers):
            group = ask_for(needs, 1, unfit_nodes(needs))
            stack.callback(ray.util.remove_placement_group, group)
            requests.append(group.ready())
        yield Vacancies(requests)
