"""Sends requests at a fixed rate, whether or not the earlier ones have been answered.

A latency counts from the request's planned arrival, so a stall is charged to every request that it
delays. One thread waits in `select`, whose timeout is far finer than asyncio's millisecond.
"""

import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import httptools

CONNECTIONS = 128  # twice the server's queue, so that an overload reaches it
PATIENCE_SECONDS = 10  # after the last planned arrival


class Outcome(NamedTuple):
    """What became of one request."""

    planned: float  # its arrival, by `time.perf_counter`
    seconds: float  # from then to its answer
    status: int = 200
    body: bytes = b""


class _Connection:
    """Has one request at a time. httptools calls the `on_` methods."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._parser = httptools.HttpResponseParser(self)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: bytes, planned: float) -> None:
        self._planned = planned
        self._body = b""
        self._outcome: Outcome | None = None
        self.socket.sendall(message)

    def receive(self) -> Outcome | None:
        data = self.socket.recv(2**16)
        if not data:
            raise SystemExit("The server has closed a connection.")
        self._parser.feed_data(data)
        return self._outcome

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        seconds = time.perf_counter() - self._planned
        self._outcome = Outcome(self._planned, seconds, self._parser.get_status_code(), self._body)


def post_at_rate(port: int, bodies: Sequence[bytes], rate: float, seconds: float) -> list[Outcome]:
    """Post the bodies in turn to `/predict` on loopback. Exit if any request gets no answer."""
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    messages = [head + b"Content-Length: %d\r\n\r\n" % len(body) + body for body in bodies]
    count = round(rate * seconds)
    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        idle = [_Connection(port) for _ in range(CONNECTIONS)]
        for connection in idle:
            stack.enter_context(connection.socket)
        busy: set[_Connection] = set()
        start = time.perf_counter() + 0.2  # by when the server has accepted the connections
        deadline = start + seconds + PATIENCE_SECONDS
        while len(outcomes) < count:
            now = time.perf_counter()
            if now > deadline:
                raise SystemExit(f"{count - len(outcomes):,} requests got no answer in time.")
            sent = len(outcomes) + len(busy)
            due = start + sent / rate if idle and sent < count else deadline
            if due <= now:
                connection = idle.pop()
                connection.send(messages[sent % len(messages)], due)
                busy.add(connection)
            for connection in select.select(busy, [], [], max(due - now, 0))[0]:
                if outcome := connection.receive():
                    outcomes.append(outcome)
                    busy.remove(connection)
                    idle.append(connection)
    return outcomes


def call_at_rate(
    calls: Sequence[Callable[[], object]], rate: float, seconds: float
) -> list[Outcome]:
    """Make the calls in turn, in this process, with the same arrivals as `post_at_rate`."""
    outcomes = []
    start = time.perf_counter()
    for n in range(round(rate * seconds)):
        due = start + n / rate
        time.sleep(max(due - time.perf_counter(), 0))
        calls[n % len(calls)]()
        outcomes.append(Outcome(due, time.perf_counter() - due))
    return outcomes
