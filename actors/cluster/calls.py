"""Waiting for calls to a group of actors and, when they fail, finding the failure's cause."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from actors.cluster import failures
from actors.cluster.failures import Failure, Kind
from actors.cluster.heartbeat import Findings, Heartbeat
from actors.cluster.log_files import masked
from actors.cluster.logs import Logs
from trainer.config import ClusterConfig
from trainer.core.errors import WorkerLostError

POLL_SECONDS = 0.1
SHORT_POLL_SECONDS = 0.005
NOTICE_SECONDS = 2  # by which the news of a failure may come after that of its effects
MAX_LOGS = 8  # of the likeliest causes, as one failure may bring down hundreds of peers

Then = Callable[[list[Any]], None]


class Calls:
    """Every wait also watches the heartbeat, and follows up the calls in the background."""

    def __init__(
        self, config: ClusterConfig, actors: list[Any], nodes: list[str], role: str = "Worker"
    ) -> None:
        self._config = config
        self._actors = dict(enumerate(actors))
        self._role = role
        self._logs = Logs(nodes)
        self._heartbeat = Heartbeat(config, actors, nodes, role, self._logs)
        self._open: dict[Any, int] = {}  # the calls whose end has not been seen, with their ranks
        self._drained: dict[Any, deque[Any]] = {}  # streams' items, taken in search of an error
        self._failures: dict[int, Failure] = {}
        self._background: deque[tuple[list[Any], Then]] = deque()
        self._chores: list[Callable[[], None]] = []

    @property
    def ranks(self) -> list[int]:
        return list(self._actors)

    def call(self, rank: int, method: str, *arguments: Any) -> Any:
        """Return a reference to the result or, if the method yields, a stream."""
        call = getattr(self._actors[rank], method).remote(*arguments)
        self._open[call] = rank
        return call

    def each(self, method: str, *arguments: Any) -> list[Any]:
        return self.gather(self.send(method, *arguments))

    def send(self, method: str, *arguments: Any) -> dict[Any, int]:
        """Return each call, with its worker."""
        return {self.call(rank, method, *arguments): rank for rank in self._actors}

    def gather(self, ranks: dict[Any, int], tick: Callable[[], None] | None = None) -> list[Any]:
        """Get the results in order, but fail at the first error: the rest may be stuck on it."""
        self._open |= ranks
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
        """Return the result of a call that is ready."""
        self._open.pop(call, None)
        try:
            return ray.get(call, timeout=self._config.timeout_seconds)
        except RayError as error:
            if isinstance(error, RayTaskError) and failures.is_explained(error):
                raise failures.of_exception(self._role, rank, error).error from None
            raise self._cause([(rank, error)]) from None

    def next_item(self, stream: Any, rank: int) -> Any:
        """Return the next item of a stream that is ready, or None at its end."""
        drained = self._drained.get(stream)
        if (item := drained.popleft() if drained else next(stream, None)) is None:
            del self._open[stream]
            self._drained.pop(stream, None)
            return None
        return self.get(item, rank)

    def drop_failed(self) -> None:
        """End the actors that have failed, and go on with the rest."""
        for rank in self._failures.keys() & self._actors.keys():
            ray.kill(self._actors.pop(rank))
            self._heartbeat.drop(rank)
        self._open = {call: rank for call, rank in self._open.items() if rank in self._actors}
        self._drained = {s: items for s, items in self._drained.items() if s in self._open}

    def failure_logs(self) -> dict[int, str]:
        """Return the end of the failed actors' logs, and then how each failed."""
        logs = self._logs.fetch(list(self._failures)[:MAX_LOGS])
        for rank in logs:
            failure = self._failures[rank]
            error = str(failure.error)
            details = "" if failure.details in error else f"{failure.details}\n"
            logs[rank] = masked(f"{logs[rank]}--- failure ---\n{error}\n{details}")
        return logs

    def _poll(self, calls: list[Any]) -> list[Any]:
        if findings := self._heartbeat.check():
            raise self._cause(findings)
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
        watched = [*calls, *unfinished]
        ready = ray.wait(watched, timeout=POLL_SECONDS)[0] if watched else []
        if ready or not watched:
            self._heartbeat.idle_seconds = 0
        elif self._heartbeat.idle_seconds > self._config.timeout_seconds:
            raise self._undelivered(watched[0])
        return [call for call in ready if call in calls]

    def _undelivered(self, call: Any) -> BaseException:
        """No actor is at work, so the call or its result is stuck on the way."""
        self._heartbeat.idle_seconds = 0
        rank = self._open.get(call, self.ranks[0])
        seconds = self._config.timeout_seconds
        lost = WorkerLostError(
            f"{self._role} {rank} has been idle for {seconds:g} s with a call unanswered."
        )
        return self._cause([(rank, Failure(rank, Kind.STUCK, lost))])

    def _cause(self, findings: Findings) -> BaseException:
        """Hear the other actors out, as the first failure to arrive may be another's effect."""
        findings = findings + self._errors_of_open_calls()
        findings += self._heartbeat.check_now(NOTICE_SECONDS)
        dead = {rank for rank, found in findings if not isinstance(found, Failure | RayTaskError)}
        logs = self._logs.fetch(dead)
        judged = []
        for rank, found in findings:
            if isinstance(found, RayTaskError):
                judged.append(failures.of_exception(self._role, rank, found))
            elif isinstance(found, Failure):
                judged.append(found)
            else:
                judged.append(failures.of_death(self._role, rank, found, logs[rank]))
        judged.sort(key=lambda failure: failure.kind)
        for failure in judged:
            self._failures.setdefault(failure.rank, failure)
        return judged[0].error

    def _errors_of_open_calls(self) -> Findings:
        calls = {
            call.completed() if isinstance(call, ray.ObjectRefGenerator) else call: call
            for call in self._open
        }
        errors: Findings = []
        for end in ray.wait(list(calls), num_returns=len(calls) or 1, timeout=NOTICE_SECONDS)[0]:
            call = calls[end]
            outcomes = [end]
            if isinstance(call, ray.ObjectRefGenerator):  # its exception is its last item
                items = self._drained.setdefault(call, deque())
                items.extend(call)
                outcomes += list(items)[-1:]
            try:
                # A large result may have to be fetched, but an exception is at hand.
                with suppress(GetTimeoutError):
                    ray.get(outcomes, timeout=POLL_SECONDS)
            except RayError as error:
                errors.append((self._open[call], error))
        return errors
