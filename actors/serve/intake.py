"""Takes requests in: reads their bodies, and queues them for the threads that score.

Both steps are bounded, and apart from each other, so a slow client never holds a place in the
queue. Everything here but the work itself runs on the event loop's thread, and needs no lock.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from actors.serve.refusal import RefusedError
from actors.serve.settings import Settings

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
    """Runs requests on the scoring threads, in the order in which they came."""

    def __init__(self, settings: Settings, prepare_thread: Callable[[], None]) -> None:
        self.length = 0  # requests that wait or are being scored
        self._capacity = settings.threads + settings.max_queue
        self._pool = ThreadPoolExecutor(settings.threads, "score", prepare_thread)

    def check_room(self) -> None:
        if self.length >= self._capacity:
            raise RefusedError("overloaded", "The server's queue is full. Try again.")

    async def run(self, work: Callable[[], Result]) -> Result:
        self.check_room()
        self.length += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)
        finally:
            self.length -= 1

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
