"""Takes requests in: reads their bodies, and queues them for the threads that score.

Both steps are bounded, and apart from each other, so a slow client never holds a place in the
queue. The counts change only on the event loop's thread, and need no lock.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from starlette.requests import Request

from actors.serve.refusal import RefusedError
from actors.serve.settings import Settings
from trainer.core.errors import UserError

UPLOAD_BODIES = 16  # the unfinished bodies may together be as large as so many of the largest

Result = TypeVar("Result")


class Uploads:
    """Reads bodies within a size, a time, and a budget of memory that they all share.

    When the budget is spent, the oldest unfinished bodies are refused. So clients that stall cannot
    keep the others out.
    """

    def __init__(self, settings: Settings) -> None:
        self._max_bytes = settings.max_body_bytes
        self._seconds = settings.read_seconds
        self._free_bytes = UPLOAD_BODIES * settings.max_body_bytes
        self._unfinished: dict[asyncio.Timeout, bytearray] = {}  # the oldest first

    async def read(self, request: Request) -> bytearray:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise RefusedError("wrong_content_type", "Send the body without compression.")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        deadline = asyncio.timeout(self._seconds)
        self._unfinished[deadline] = body
        try:
            async with deadline:
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))
                    self._make_room(len(chunk))
                    if deadline not in self._unfinished:
                        raise TimeoutError
                    body += chunk
                    self._free_bytes -= len(chunk)
            return body
        except TimeoutError:
            if deadline in self._unfinished:
                message = f"The body did not arrive within {self._seconds:g} s."
                raise RefusedError("slow_body", message) from None
            raise RefusedError("overloaded", "Too many bodies are arriving. Try again.") from None
        finally:
            if self._unfinished.pop(deadline, None) is not None:
                self._free_bytes += len(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise RefusedError(
                "too_large", f"The body is over the limit of {self._max_bytes:,} bytes."
            )

    def _make_room(self, size: int) -> None:
        while self._free_bytes < size:
            deadline = next(deadline for deadline, body in self._unfinished.items() if body)
            body = self._unfinished.pop(deadline)
            self._free_bytes += len(body)
            body.clear()
            if not deadline.expired():
                deadline.reschedule(0)


class WorkQueue:
    """Runs requests on the scoring threads, in the order in which they came.

    It has threads of its own, as an executor's futures and locks would add to every latency.
    """

    def __init__(self, settings: Settings, prepare_thread: Callable[[], None]) -> None:
        self.length = 0  # requests that wait or are being scored
        self.idle = threading.Event()  # set while there are none
        self.idle.set()
        self._capacity = settings.threads + settings.max_queue
        self._waiting = SimpleQueue[tuple[Callable[[], Any], asyncio.Future] | None]()
        self._threads = [
            threading.Thread(target=self._work, args=(prepare_thread,), name="score", daemon=True)
            for _ in range(settings.threads)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def check_room(self) -> None:
        if self.length >= self._capacity:
            raise RefusedError("overloaded", "The server's queue is full. Try again.")

    async def run(self, work: Callable[[], Result]) -> Result:
        self.check_room()
        self.length += 1
        self.idle.clear()
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._waiting.put((work, future))
        try:
            return await future
        finally:
            self.length -= 1
            del future  # or it, its error and this frame would keep each other and the body alive
            loop.call_soon(self._note_idle)  # after the answer has been sent

    def close(self) -> None:
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()

    def _note_idle(self) -> None:
        if not self.length:
            self.idle.set()

    def _work(self, prepare_thread: Callable[[], None]) -> None:
        prepare_thread()
        while job := self._waiting.get():
            _run(*job)
            del job


def _run(work: Callable[[], Any], future: asyncio.Future) -> None:
    """Do the work, unless nobody waits for it any more, and hand its outcome to the event loop."""
    if future.cancelled():
        return
    try:
        outcome = work()
    except (UserError, RefusedError) as refusal:
        # Its frames hold the request's columns, which only the garbage collector would free.
        outcome = refusal.with_traceback(None)
        outcome.__context__ = None
    except Exception as error:
        outcome = error
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_settle, future, outcome)


def _settle(future: asyncio.Future, outcome: Any) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
