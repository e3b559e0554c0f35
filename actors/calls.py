"""Waiting for calls to the workers, and telling a lost worker from one that has failed."""

import re
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from actors.heartbeat import Heartbeat
from trainer.checkpoint.manifest import Damaged
from trainer.config import ClusterConfig
from trainer.errors import Lost, RunError, UserError

POLL_SECONDS = 0.1
SHORT_POLL_SECONDS = 0.005
DEATH_NOTICE_SECONDS = 2

Then = Callable[[list[Any]], None]


class Calls:
    """Every wait also watches the heartbeat, and follows up the calls in the background."""

    def __init__(
        self, config: ClusterConfig, actors: list[Any], nodes: list[str], role: str = "Worker"
    ) -> None:
        self._actors, self._heartbeat = actors, Heartbeat(config, actors, nodes, role)
        self._role = role
        self._background: deque[tuple[list[Any], Then]] = deque()
        self._chores: list[Callable[[], None]] = []

    def each(self, method: str, *arguments: Any) -> list[Any]:
        return self.gather(self.send(method, *arguments))

    def send(self, method: str, *arguments: Any) -> dict[Any, int]:
        """Return each call, with its worker."""
        actors = enumerate(self._actors)
        return {getattr(actor, method).remote(*arguments): rank for rank, actor in actors}

    def gather(self, ranks: dict[Any, int], tick: Callable[[], None] | None = None) -> list[Any]:
        """Get the results in order, but fail at the first error: the rest may be stuck on it."""
        results: dict[Any, Any] = {}
        while waiting := [call for call in ranks if call not in results]:
            call = self.next_ready(waiting, tick)
            results[call] = self.get(call, ranks[call])
        return [results[call] for call in ranks]

    def in_background(self, method: str, then: Then) -> None:
        """`then` gets the results, during some later wait, in the order of these calls."""
        self._background.append((list(self.send(method)), then))

    def on_every_poll(self, chore: Callable[[], None]) -> None:
        """Have every later wait do this too. It must not block."""
        self._chores.append(chore)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for something other than a call, and watch the workers meanwhile."""
        while not condition():
            self._poll([])
            time.sleep(SHORT_POLL_SECONDS)

    def finish_background(self, leave: int = 0) -> None:
        while len(self._background) > leave:
            self._poll([])

    def next_ready(self, calls: list[Any], tick: Callable[[], None] | None = None) -> Any:
        while not (ready := self._poll(calls)):
            if tick:
                tick()
        return ready[0]

    def get(self, call: Any, rank: int) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            cause = error.cause
            if isinstance(cause, Lost | torch.AcceleratorError):
                self._check_alive()
                raise Lost(f"{self._role} {rank} failed. {cause}") from None
            if isinstance(cause, UserError | RunError | Damaged):
                raise type(cause)(*cause.args) from None
            self._check_alive()
            colourless = re.sub(r"\x1b\[\d+m", "", str(error))
            raise RunError(f"{self._role} {rank} failed:\n{colourless}") from None
        except RayError as error:
            raise Lost(f"{self._role} {rank} was lost: {_gist(error)}") from None

    def _poll(self, calls: list[Any]) -> list[Any]:
        self._heartbeat.check(self.get)
        for chore in self._chores:
            chore()
        unfinished: list[Any] = []
        if self._background:
            oldest, then = self._background[0]
            if not (unfinished := ray.wait(oldest, num_returns=len(oldest), timeout=0)[1]):
                # After a failure, later ones must not be followed up as if it had worked.
                _, *later = self._background
                self._background.clear()
                then([self.get(call, rank) for rank, call in enumerate(oldest)])
                self._background.extend(later)
        if not (watched := [*calls, *unfinished]):
            return []
        return [call for call in ray.wait(watched, timeout=POLL_SECONDS)[0] if call in calls]

    def _check_alive(self) -> None:
        """A worker's death breaks its peers' connections, and their errors can arrive first."""
        pulses = self.send("pulse")
        for pulse in ray.wait([*pulses], num_returns=len(pulses), timeout=DEATH_NOTICE_SECONDS)[0]:
            self.get(pulse, pulses[pulse])


def _gist(error: RayError) -> str:
    """Ray's message has the actor's every detail, and the cause last."""
    return str(error).strip().splitlines()[-1].strip().partition(" Worker exit detail:")[0][:300]
