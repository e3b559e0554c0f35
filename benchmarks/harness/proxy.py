"""An HTTP proxy in front of a real S3 server, which counts requests and makes them fail."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

Fault = int | tuple[int, str] | str
_Answer = tuple[int, list[tuple[str, str]], bytes]  # its status, headers and body

CUT = "cut"  # the store does the work, and the connection ends half way through its answer
DROP = "drop"  # the connection ends with no answer, and the store sees nothing

_CODES = {
    403: "AccessDenied",
    408: "RequestTimeout",
    429: "TooManyRequests",
    500: "InternalError",
    502: "BadGateway",
    503: "SlowDown",
    504: "GatewayTimeout",
}
_OF_ONE_HOP = ("connection", "content-length", "expect", "transfer-encoding")


@dataclass
class Request:
    """One request as it reached the proxy, and how it was answered."""

    method: str
    path: str  # /bucket/key
    query: dict[str, str]
    headers: Message
    request_bytes: int
    response_bytes: int = 0
    status: int | None = None  # until it is answered


class Proxy(ThreadingHTTPServer):
    """Its attributes may be set at any time.

    A fault is an HTTP status, a pair of a status and S3's error code, `CUT` or `DROP`.

    - `requests`: every request, from the moment it has arrived whole.
    - `latency`: the seconds that each request waits.
    - `status`: None, or the fault of every request.
    - `before`: is called with each request. It may block, and may return that request's fault.
    - `direct`: the environment variables that lead straight to the store.
    - `variables`: those that lead to it through the proxy.
    """

    def __init__(self, listener: socket.socket, direct: dict[str, str]) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.direct = direct
        url = "http://{}:{}".format(*listener.getsockname())
        self.variables = direct | {"AWS_ENDPOINT_URL": url}
        self.reset()

    def reset(self) -> None:
        self.requests: list[Request] = []
        self.latency = 0.0
        self.status: Fault | None = None
        self.before: Callable[[Request], Fault | None] = lambda request: None


class _Handler(BaseHTTPRequestHandler):
    server: Proxy
    protocol_version = "HTTP/1.1"  # for keep-alive and `Expect: 100-continue`
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a client may be killed at any time
            super().handle()

    def log_message(self, *arguments: object) -> None:
        pass

    def relay(self) -> None:
        proxy = self.server
        body = self._body()
        target = urlsplit(self.path)
        query = dict(parse_qsl(target.query, keep_blank_values=True))
        request = Request(self.command, unquote(target.path), query, self.headers, len(body))
        proxy.requests.append(request)
        time.sleep(proxy.latency)
        fault = proxy.before(request) or proxy.status
        self.close_connection |= fault in (CUT, DROP)
        if fault == DROP:
            return
        status, headers, answer = (
            _error(fault) if isinstance(fault, int | tuple) else self._forward(body)
        )
        if self.command == "HEAD":
            answer = b""
        elif fault == CUT:
            answer = answer[: len(answer) // 2]
        if fault == CUT and not answer:
            return
        request.status = status
        request.response_bytes = len(answer)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self._exactly(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self._line().partition(b";")[0], 16):
            chunks.append(self._exactly(size + 2)[:-2])
        while self._line().strip():  # trailers
            pass
        return b"".join(chunks)

    def _line(self) -> bytes:
        if not (line := self.rfile.readline()):
            raise ConnectionResetError
        return line

    def _exactly(self, size: int) -> bytes:
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionResetError
        return data

    def _forward(self, body: bytes) -> _Answer:
        # `Host` stays as it is, since the signature covers it.
        headers = dict(_end_to_end(self.headers))
        store = urlsplit(self.server.direct["AWS_ENDPOINT_URL"])
        with closing(HTTPConnection(store.netloc)) as connection:
            connection.request(self.command, self.path, body or None, headers)
            response = connection.getresponse()
            answer = response.read()
        size = response.headers["Content-Length"] or str(len(answer))
        return response.status, [*_end_to_end(response.headers), ("Content-Length", size)], answer


def _end_to_end(headers: Message) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _OF_ONE_HOP]


def _error(fault: int | tuple[int, str]) -> _Answer:
    status, code = fault if isinstance(fault, tuple) else (fault, _CODES[fault])
    body = (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        f"<Error><Code>{code}</Code><Message>The proxy refused it.</Message></Error>"
    ).encode()
    return status, [("Content-Type", "application/xml"), ("Content-Length", str(len(body)))], body


@contextmanager
def proxy_to(direct: dict[str, str], listener: socket.socket | None = None) -> Iterator[Proxy]:
    """Serve the store that these variables lead to, on loopback or on a listening socket."""
    with Proxy(listener or socket.create_server(("127.0.0.1", 0), backlog=128), direct) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
