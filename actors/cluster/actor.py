"""The base class of training workers and scorers, and the actor's side of the heartbeat.

Every call to an actor is watched for progress. The driver's `Heartbeat` asks for the result on a
separate thread, so an actor answers even while its main thread is stuck.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import ray
from ray._private.worker import global_worker

from actors.cluster.log_files import read_tails
from trainer.core import stalls
from trainer.io import outage

HEARTBEAT_LOG_BYTES = 2**13  # of each file


@dataclass(frozen=True)
class HeartbeatReply:
    """An actor's answer to the heartbeat."""

    stalled_seconds: float
    work: str  # the call or file that has been stalled the longest; '' if the actor is idle
    stack: str  # of the thread that does that work
    log_files: dict[str, str]  # the paths of stdout and stderr, on the actor's node
    log_tail: str | None  # None unless they have grown; the driver keeps it in case the node dies
    outage: str | None  # a warning for the user, while the actor waits for an object store


class Actor:
    """An actor whose public methods are all watched for stalls.

    It must be started with a concurrency group named `control`, which answers the heartbeat.
    """

    _log_bytes = -1  # at the last heartbeat

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(cls, name, _watched(method))

    @ray.method(concurrency_group="control")
    def heartbeat(self) -> HeartbeatReply:
        files = {
            "stdout": global_worker.get_out_file_path(),
            "stderr": global_worker.get_err_file_path(),
        }
        size = sum(path.stat().st_size for path in map(Path, files.values()) if path.is_file())
        has_grown = size != self._log_bytes
        log_tail = read_tails(files, HEARTBEAT_LOG_BYTES) if has_grown else None
        self._log_bytes = size
        stalled_seconds = stalls.longest_wait()
        work, stack = stalls.slowest()
        return HeartbeatReply(stalled_seconds, work, stack, files, log_tail, outage.current())


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method so that `stalls` watches it. A generator is watched until it ends."""

    @wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        with stalls.watched(method.__name__):
            return method(*arguments, **options)

    @wraps(method)
    def stream(*arguments: Any, **options: Any) -> Iterator[Any]:
        with stalls.watched(method.__name__):
            yield from method(*arguments, **options)

    return stream if inspect.isgeneratorfunction(method) else call
