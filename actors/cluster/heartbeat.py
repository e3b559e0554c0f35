"""Notices an actor that has frozen, got stuck or been cut off, which Ray does late or never."""

import time
from typing import Any

import ray
from ray.exceptions import RayError

from actors.cluster.actor import HeartbeatReply
from actors.cluster.failures import Failure, Kind
from actors.cluster.logs import Logs
from trainer.config import ClusterConfig
from trainer.core.errors import WorkerLostError
from trainer.io import outage

BEAT_SECONDS = 0.5

# By rank. An error of Ray's has yet to be judged.
Findings = list[tuple[int, Failure | RayError]]


class Heartbeat:
    """Keeps one call of `heartbeat` under way to each actor."""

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
        self._silences = [0.0] * len(actors)
        self._starting = set(self._replies)
        self._idle: set[int] = set()
        self.idle_seconds = 0.0  # grows while no actor is in any call

    def check(self) -> Findings:
        """Return what is wrong with any actor. This does not block."""
        if (elapsed := time.monotonic() - self._checked_at) < BEAT_SECONDS:
            return []
        self._checked_at += elapsed
        # While the driver itself stood still, as after Ctrl-Z, it could not have heard.
        elapsed = min(elapsed, 2 * BEAT_SECONDS)
        for rank in self._replies:
            self._silences[rank] += elapsed
        findings = self._listen(0)
        if self._idle >= self._replies.keys():
            self.idle_seconds += elapsed
        for rank in self._replies:
            if self._silences[rank] > (patience := self._patience(rank)):
                lost = WorkerLostError(f"{self._role} {rank} has not answered for {patience:g} s.")
                findings.append((rank, Failure(rank, Kind.STUCK, lost)))
        if self._starting:  # Ray would wait for another node to put them on
            dead = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
            for rank in self._starting:
                if self._nodes[rank] in dead:
                    lost = WorkerLostError(f"{self._role} {rank} was lost: its node has died.")
                    findings.append((rank, Failure(rank, Kind.DIED, lost)))
        return findings

    def check_now(self, seconds: float) -> Findings:
        """Ask every actor afresh, and wait so long for the answers."""
        return self._listen(0) + self._listen(seconds)

    def drop(self, rank: int) -> None:
        del self._replies[rank]
        self._starting.discard(rank)

    def _listen(self, seconds: float) -> Findings:
        """Take the answers that have come, and ask those actors again."""
        ranks = {reply: rank for rank, reply in self._replies.items()}
        findings: Findings = []
        for answer in ray.wait(list(ranks), num_returns=len(ranks), timeout=seconds)[0]:
            rank = ranks[answer]
            self._replies[rank] = self._actors[rank].heartbeat.remote()
            self._silences[rank] = 0
            self._starting.discard(rank)
            try:
                reply = ray.get(answer, timeout=self._config.timeout_seconds)
            except RayError as error:
                findings.append((rank, error))
                continue
            if failure := self._note(rank, reply):
                findings.append((rank, failure))
        return findings

    def _note(self, rank: int, reply: HeartbeatReply) -> Failure | None:
        self._logs.note(rank, reply)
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
        return Failure(rank, Kind.STUCK, lost, f"It stood at:\n{reply.stack}")

    def _patience(self, rank: int) -> float:
        """A worker cannot answer until it has imported torch."""
        limits = self._config.heartbeat_seconds, self._config.timeout_seconds
        return max(limits) if rank in self._starting else min(limits)
