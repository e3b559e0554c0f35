"""The driver's remote calls to a group of actors: sending, waiting, and diagnosing failures.

A plain `ray.get` would hang on a frozen actor, and would raise whichever error arrives first, which
is often only a peer's broken collective. `Calls` waits in short polls instead. When anything fails,
it collects every actor's failure and raises the root cause.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from actors.cluster import failures
from actors.cluster.failures import Failure, FailureKind
from actors.cluster.heartbeat import Faults, Heartbeat
from actors.cluster.logs import Logs
from trainer.core.errors import WorkerLostError
from trainer.core.sections.cluster import ClusterConfig
from trainer.io.masking import mask_credentials

POLL_SECONDS = 0.1
SHORT_POLL_SECONDS = 0.005
GRACE_SECONDS = 2  # a failure may be reported this much later than the errors that it causes
MAX_LOGS = 8  # only the likeliest causes' logs are kept, as one failure can end hundreds of peers

OnResults = Callable[[list[Any]], None]


class Calls:
    """Calls methods on a group of actors, and waits for the results.

    Every wait also checks the heartbeat, runs the poll hooks and completes background calls, so any
    wait may raise another call's failure. `nodes` has each actor's node id, and `role` is what
    messages call an actor.
    """

    def __init__(
        self, config: ClusterConfig, actors: list[Any], nodes: list[str], role: str = "Worker"
    ) -> None:
        self._config = config
        self._actors = dict(enumerate(actors))
        self._role = role
        self._logs = Logs(nodes)
        self._heartbeat = Heartbeat(config, actors, nodes, role, self._logs)
        self._pending: dict[Any, int] = {}  # the rank of each call that has not been seen to end
        # Items that were taken from a stream in search of an error, and are yet to be returned.
        self._drained: dict[Any, deque[Any]] = {}
        self._failures: dict[int, Failure] = {}
        self._background: deque[tuple[list[Any], OnResults]] = deque()
        self._poll_hooks: list[Callable[[], None]] = []

    @property
    def ranks(self) -> list[int]:
        """The ranks of the actors that have not been dropped."""
        return list(self._actors)

    def call(self, rank: int, method: str, *arguments: Any) -> Any:
        """Start a call on one actor. Return its object ref, or a stream if the method yields."""
        call = getattr(self._actors[rank], method).remote(*arguments)
        self._pending[call] = rank
        return call

    def each(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method on every actor, and return the results in rank order."""
        return self.gather(self.send(method, *arguments))

    def send(self, method: str, *arguments: Any) -> dict[Any, int]:
        """Start a call on every actor without waiting. Return each call, mapped to its rank."""
        return {self.call(rank, method, *arguments): rank for rank in self._actors}

    def gather(self, ranks: dict[Any, int], on_poll: Callable[[], None] | None = None) -> list[Any]:
        """Return the results of the calls in `ranks`, in order.

        The first error is raised at once, as the other actors may be blocked on the one that
        failed. `on_poll` is called repeatedly during the wait.
        """
        self._pending |= ranks
        results: dict[Any, Any] = {}
        while waiting := [call for call in ranks if call not in results]:
            for call in self.ready(waiting, on_poll):
                results[call] = self.get(call, ranks[call])
        return [results[call] for call in ranks]

    def in_background(self, method: str, then: OnResults) -> None:
        """Start a call on every actor, and pass the results to `then` during a later wait.

        Background calls are completed in the order in which they were started.
        """
        self._background.append((list(self.send(method)), then))

    def on_every_poll(self, hook: Callable[[], None]) -> None:
        """Run `hook` in every poll of every later wait. It must not block."""
        self._poll_hooks.append(hook)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for something other than a call, and watch the workers meanwhile."""
        while not condition():
            self._poll([])
            time.sleep(SHORT_POLL_SECONDS)

    def finish_background(self, leave: int = 0) -> None:
        """Wait until at most `leave` background calls are outstanding."""
        while len(self._background) > leave:
            self._poll([])

    def ready(self, calls: list[Any], on_poll: Callable[[], None] | None = None) -> list[Any]:
        """Wait until some of the calls have a result, or streams an item, and return those."""
        while not (ready := self._poll(calls)):
            if on_poll:
                on_poll()
        return ready

    def get(self, call: Any, rank: int) -> Any:
        """Return the result of a call that is ready."""
        self._pending.pop(call, None)
        try:
            return ray.get(call, timeout=self._config.timeout_seconds)
        except RayError as error:
            if isinstance(error, RayTaskError) and failures.is_explained(error):
                raise failures.classify_exception(self._role, rank, error).error from None
            raise self._root_cause([(rank, error)]) from None

    def next_item(self, stream: Any, rank: int) -> Any:
        """Return the next item of a stream that is ready, or None at its end."""
        drained = self._drained.get(stream)
        item = drained.popleft() if drained else next(stream, None)
        if item is None:
            del self._pending[stream]
            self._drained.pop(stream, None)
            return None
        return self.get(item, rank)

    def drop_failed(self) -> None:
        """Kill the actors that have failed, so that the group can go on with the rest."""
        for rank in self._failures.keys() & self._actors.keys():
            ray.kill(self._actors.pop(rank))
            self._heartbeat.drop(rank)
        self._pending = {call: rank for call, rank in self._pending.items() if rank in self._actors}
        self._drained = {
            stream: items for stream, items in self._drained.items() if stream in self._pending
        }

    def failure_logs(self) -> dict[int, str]:
        """Return the tail of each failed actor's log, followed by its error, by rank."""
        logs = self._logs.fetch(list(self._failures)[:MAX_LOGS])
        for rank in logs:
            failure = self._failures[rank]
            error = str(failure.error)
            details = "" if failure.details in error else f"{failure.details}\n"
            logs[rank] = mask_credentials(f"{logs[rank]}--- failure ---\n{error}\n{details}")
        return logs

    def _poll(self, calls: list[Any]) -> list[Any]:
        """Do one round of waiting, and return those of `calls` that are ready."""
        if faults := self._heartbeat.check():
            raise self._root_cause(faults)
        for hook in self._poll_hooks:
            hook()
        unfinished = self._advance_background()
        watched = [*calls, *unfinished]
        ready = ray.wait(watched, timeout=POLL_SECONDS)[0] if watched else []
        if ready or not watched:
            self._heartbeat.idle_seconds = 0
        elif self._heartbeat.idle_seconds > self._config.timeout_seconds:
            raise self._undelivered(watched[0])
        # A wait takes time for each of its calls, so one more collects all that are ready.
        return ray.wait(calls, num_returns=len(calls), timeout=0)[0] if ready and calls else []

    def _advance_background(self) -> list[Any]:
        """Complete the oldest background call if all actors are done, or return what it awaits."""
        if not self._background:
            return []
        oldest, then = self._background[0]
        _, unfinished = ray.wait(oldest, num_returns=len(oldest), timeout=0)
        if not unfinished:
            # The later calls are set aside, so that they are dropped if this one raises.
            _, *later = self._background
            self._background.clear()
            then([self.get(call, rank) for rank, call in enumerate(oldest)])
            self._background.extend(later)
        return unfinished

    def _undelivered(self, call: Any) -> BaseException:
        """Return the error for a call that is stuck in transit, since every actor is idle."""
        self._heartbeat.idle_seconds = 0
        rank = self._pending.get(call, self.ranks[0])
        seconds = self._config.timeout_seconds
        lost = WorkerLostError(
            f"{self._role} {rank} has been idle for {seconds:g} s with a call unanswered."
        )
        return self._root_cause([(rank, Failure(rank, FailureKind.STUCK, lost))])

    def _root_cause(self, faults: Faults) -> BaseException:
        """Record every actor's failure, and return the error of the likeliest cause.

        The first failure to arrive may be the effect of another, so this waits briefly for more.
        """
        faults = faults + self._errors_of_pending_calls()
        faults += self._heartbeat.check_now(GRACE_SECONDS)
        dead = {rank for rank, fault in faults if not isinstance(fault, Failure | RayTaskError)}
        logs = self._logs.fetch(dead)
        classified = []
        for rank, fault in faults:
            if isinstance(fault, RayTaskError):
                classified.append(failures.classify_exception(self._role, rank, fault))
            elif isinstance(fault, Failure):
                classified.append(fault)
            else:
                classified.append(failures.classify_death(self._role, rank, fault, logs[rank]))
        classified.sort(key=lambda failure: failure.kind)
        for failure in classified:
            self._failures.setdefault(failure.rank, failure)
        return classified[0].error

    def _errors_of_pending_calls(self) -> Faults:
        calls = {}  # by the object ref that is ready once the call has ended
        for call in self._pending:
            end = call.completed() if isinstance(call, ray.ObjectRefGenerator) else call
            calls[end] = call
        ended, _ = ray.wait(list(calls), num_returns=len(calls) or 1, timeout=GRACE_SECONDS)
        errors: Faults = []
        for end in ended:
            call = calls[end]
            outcomes = [end]
            if isinstance(call, ray.ObjectRefGenerator):  # a stream's error is its last item
                items = self._drained.setdefault(call, deque())
                items.extend(call)
                outcomes += list(items)[-1:]
            try:
                # A large result may time out while it is fetched, but an error arrives at once.
                with suppress(GetTimeoutError):
                    ray.get(outcomes, timeout=POLL_SECONDS)
            except RayError as error:
                errors.append((self._pending[call], error))
        return errors
