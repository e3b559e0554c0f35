"""Uvicorn's HTTP connection, with the bounds that it lacks: on headers, and on connections.

Uvicorn's own `limit_concurrency` counts idle connections, so with it, clients that connect and then
stall would keep all others out.
"""

import asyncio
import time
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 65_536
MAX_PIPELINED = 64  # requests that a client has sent without waiting for the answers


class BoundedConnection(HttpToolsProtocol):
    """A client's connection. One too many ends the one that has longest waited for its client."""

    max_connections: int

    @classmethod
    def limited_to(cls, connections: int) -> type["BoundedConnection"]:
        return type(cls.__name__, (cls,), {"max_connections": connections})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_request_at = time.monotonic()
        self._is_in_body = False
        self._header_bytes = 0  # received since the last request or part of a body
        if len(self.connections) > self.max_connections:
            connections = cast(set[BoundedConnection], self.connections)
            waiting = (other for other in connections if other._waits_for_client())
            min(waiting, key=lambda other: other._last_request_at)._drop()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES:,} bytes.")
        elif len(self.pipeline) > MAX_PIPELINED:
            self._drop()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._last_request_at = time.monotonic()
        self._is_in_body = True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()

    def _waits_for_client(self) -> bool:
        is_idle = self.cycle is None or self.cycle.response_complete
        return is_idle or self._is_in_body or self.flow.write_paused

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()
