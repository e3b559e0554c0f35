"""The driver's side of the heartbeat, which detects frozen, stalled and unreachable actors.

Ray notices these late or never. `Calls` checks the heartbeat during every wait, and
`Actor.heartbeat` answers it.
"""

import time
from typing import Any

import ray
from ray.exceptions import RayError

from actors.cluster.actor import HeartbeatReply
from actors.cluster.failures import Failure, FailureKind
from actors.cluster.logs import Logs
from trainer.core.errors import WorkerLostError
from trainer.core.sections.cluster import ClusterConfig
from trainer.io import outage

INTERVAL_SECONDS = 0.5

# What is wrong, with the rank of the actor. A `RayError` has not been classified yet.
Faults = list[tuple[int, Failure | RayError]]


class Heartbeat:
    """Keeps one `heartbeat` call in flight to each actor, and times the silences."""

    def __init__(
        self, config: ClusterConfig, actors: list[Any], nodes: list[str], role: str, logs: Logs
    ) -> None:
        self._config = config
        self._actors = actors
        self._nodes = nodes
        self._role = role
        self._logs = logs
        self._checked_at = time.monotonic()
        self._replies = {rank: actor.heartbeat.remote() for rank, actor in enumerate(actors)}
        self._silent_seconds = [0.0] * len(actors)
        self._starting = set(self._replies)  # the ranks that have never answered
        self._idle: set[int] = set()
        self.idle_seconds = 0.0  # grows while no actor is in any call

    def check(self) -> Faults:
        """Return what is wrong with any actor. This does not block."""
        elapsed = time.monotonic() - self._checked_at
        if elapsed < INTERVAL_SECONDS:
            return []
        self._checked_at += elapsed
        # Time for which the driver itself was suspended, as by Ctrl-Z, does not count as silence.
        elapsed = min(elapsed, 2 * INTERVAL_SECONDS)
        for rank in self._replies:
            self._silent_seconds[rank] += elapsed
        faults = self._collect(0)
        if self._idle >= self._replies.keys():
            self.idle_seconds += elapsed
        for rank in self._replies:
            limit = self._silence_limit(rank)
            if self._silent_seconds[rank] > limit:
                lost = WorkerLostError(f"{self._role} {rank} has not answered for {limit:g} s.")
                faults.append((rank, Failure(rank, FailureKind.STUCK, lost)))
        if self._starting:  # if the node of such an actor dies, Ray waits for another node
            dead = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
            for rank in self._starting:
                if self._nodes[rank] in dead:
                    lost = WorkerLostError(f"{self._role} {rank} was lost: its node has died.")
                    faults.append((rank, Failure(rank, FailureKind.DIED, lost)))
        return faults

    def check_now(self, seconds: float) -> Faults:
        """Ask every actor again, wait up to `seconds` for the answers, and return the faults."""
        return self._collect(0) + self._collect(seconds)

    def drop(self, rank: int) -> None:
        del self._replies[rank]
        self._starting.discard(rank)

    def _collect(self, seconds: float) -> Faults:
        """Take the answers that have come, and ask those actors again."""
        ranks = {reply: rank for rank, reply in self._replies.items()}
        faults: Faults = []
        answers, _ = ray.wait(list(ranks), num_returns=len(ranks), timeout=seconds)
        for answer in answers:
            rank = ranks[answer]
            self._replies[rank] = self._actors[rank].heartbeat.remote()
            self._silent_seconds[rank] = 0
            self._starting.discard(rank)
            try:
                reply = ray.get(answer, timeout=self._config.timeout_seconds)
            except RayError as error:
                faults.append((rank, error))
                continue
            if failure := self._handle_reply(rank, reply):
                faults.append((rank, failure))
        return faults

    def _handle_reply(self, rank: int, reply: HeartbeatReply) -> Failure | None:
        """Record what the reply carries, and return a failure if the actor has stalled."""
        self._logs.record(rank, reply)
        if reply.outage:
            outage.warn_once(reply.outage)
        if reply.work:
            self._idle.discard(rank)
        else:
            self._idle.add(rank)
        if reply.stalled_seconds <= self._config.timeout_seconds:
            return None
        stall = f"has made no progress in {reply.work} for {reply.stalled_seconds:.0f} s."
        lost = WorkerLostError(f"{self._role} {rank} {stall}")
        return Failure(rank, FailureKind.STUCK, lost, f"It stood at:\n{reply.stack}")

    def _silence_limit(self, rank: int) -> float:
        """Allow a starting actor longer, as it cannot answer until it has imported torch."""
        limits = self._config.heartbeat_seconds, self._config.timeout_seconds
        return max(limits) if rank in self._starting else min(limits)
