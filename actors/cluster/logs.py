"""The driver's copy of its actors' logs, which survives their processes and even their nodes."""

from collections.abc import Iterable
from contextlib import suppress

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.cluster import log_files
from actors.cluster.actor import HeartbeatReply

LOG_BYTES = 2**16  # of each file
FETCH_SECONDS = 10

# Sent by reference, it would make the task's process import `actors`, and spend seconds on torch.
ray.cloudpickle.register_pickle_by_value(log_files)


class Logs:
    """Keeps the log tail from each actor's heartbeat, and fetches a longer one after a failure."""

    def __init__(self, nodes: list[str]) -> None:
        self._nodes = nodes
        self._tails: dict[int, str] = {}
        self._unread_files: dict[int, dict[str, str]] = {}

    def record(self, rank: int, reply: HeartbeatReply) -> None:
        self._unread_files[rank] = reply.log_files
        if reply.log_tail is not None:
            self._tails[rank] = reply.log_tail

    def fetch(self, ranks: Iterable[int]) -> dict[int, str]:
        """Return these actors' logs. A node that does not answer is waited for only once."""
        ranks = list(ranks)
        with suppress(RayError):  # without the head, the heartbeat's copies are all there is
            self._read([rank for rank in ranks if rank in self._unread_files])
        return {rank: self._tails.get(rank, "") for rank in ranks}

    def _read(self, ranks: list[int]) -> None:
        """Replace the kept tails with longer ones, read on each actor's node."""
        reads = {}
        for rank in ranks:
            files = self._unread_files.pop(rank)
            if self._nodes[rank] == ray.get_runtime_context().get_node_id():
                self._tails[rank] = log_files.read_tails(files, LOG_BYTES)
                continue
            task = ray.remote(log_files.read_tails).options(
                num_cpus=0,
                max_retries=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(self._nodes[rank], soft=False),
            )
            reads[task.remote(files, LOG_BYTES)] = rank
        if not reads:
            return
        done, late = ray.wait(list(reads), num_returns=len(reads), timeout=FETCH_SECONDS)
        for read in done:
            with suppress(RayError):  # the node is gone
                self._tails[reads[read]] = ray.get(read, timeout=FETCH_SECONDS)
        for read in late:
            ray.cancel(read)
