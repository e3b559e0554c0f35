"""A thread pool for calls to storage, which may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreads:
    """A pool that, unlike `ThreadPoolExecutor`, does not keep the process from ending."""

    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self._calls = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        for _ in range(count):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Queue a call. Calls begin in the order in which they are submitted."""
        future = Future[T]()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        """Let the threads end once they have run all calls that are not cancelled."""
        for _ in range(self._count):
            self._calls.put(None)

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
