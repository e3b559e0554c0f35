"""What every actor has: a watch on each of its calls, and a heartbeat that reports on them."""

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
    work: str  # the call or file that has stood still for so long; '' if the actor is idle
    stack: str  # of that work's thread
    log_files: dict[str, str]  # the paths of stdout and stderr, on the actor's node
    log: str | None  # their ends, if they have grown, in case the node is about to vanish
    outage: str | None  # a warning for the user, while it waits for an object store


class Actor:
    """Every public method of a subclass is watched. The actor needs a thread named `control`."""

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
        log = read_tails(files, HEARTBEAT_LOG_BYTES) if size != self._log_bytes else None
        self._log_bytes = size
        return HeartbeatReply(
            stalls.longest_wait(), *stalls.slowest(), files, log, outage.current()
        )


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        with stalls.watched(method.__name__):
            return method(*arguments, **options)

    @wraps(method)
    def stream(*arguments: Any, **options: Any) -> Iterator[Any]:
        with stalls.watched(method.__name__):
            yield from method(*arguments, **options)

    return stream if inspect.isgeneratorfunction(method) else call
