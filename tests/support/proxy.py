"""An HTTP proxy in front of a real S3 server, which counts requests and makes them fail."""

import socket
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.s3 import s3_bucket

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
    """

    def __init__(self, listener, direct):
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.direct = direct
        self.reset()

    def reset(self):
        self.requests = []
        self.latency = 0.0
        self.status = None
        self.before = lambda request: None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # for keep-alive and `Expect: 100-continue`
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a client may be killed at any time
            super().handle()

    def log_message(self, *arguments):
        pass

    def relay(self):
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
        status, headers, answer = self._forward(body) if fault in (None, CUT) else _error(fault)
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

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self._exactly(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self._line().partition(b";")[0], 16):
            chunks.append(self._exactly(size + 2)[:-2])
        while self._line().strip():  # trailers
            pass
        return b"".join(chunks)

    def _line(self):
        if not (line := self.rfile.readline()):
            raise ConnectionResetError
        return line

    def _exactly(self, size):
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionResetError
        return data

    def _forward(self, body):
        # `Host` stays as it is, since the signature covers it.
        headers = dict(_end_to_end(self.headers))
        store = urlsplit(self.server.direct["AWS_ENDPOINT_URL"])
        with closing(HTTPConnection(store.hostname, store.port)) as connection:
            connection.request(self.command, self.path, body or None, headers)
            response = connection.getresponse()
            answer = response.read()
        size = response.headers["Content-Length"] or str(len(answer))
        return response.status, [*_end_to_end(response.headers), ("Content-Length", size)], answer


def _end_to_end(headers):
    return [(name, value) for name, value in headers.items() if name.lower() not in _OF_ONE_HOP]


def _error(fault):
    status, code = fault if isinstance(fault, tuple) else (fault, _CODES[fault])
    body = (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        f"<Error><Code>{code}</Code><Message>The proxy refused it.</Message></Error>"
    ).encode()
    return status, [("Content-Type", "application/xml"), ("Content-Length", str(len(body)))], body


@contextmanager
def proxied_bucket(host="127.0.0.1", listener=None):
    """Yield the URI of an empty bucket, the variables that lead to it by a proxy, and the proxy.

    The proxy listens on `host`, or takes over the listening socket `listener`, which may belong
    to another network namespace.
    """
    with (
        s3_bucket() as (uri, direct),
        Proxy(listener or socket.create_server((host, 0), backlog=128), direct) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        url = "http://{}:{}".format(*proxy.socket.getsockname())
        try:
            yield uri, direct | {"AWS_ENDPOINT_URL": url}, proxy
        finally:
            proxy.shutdown()
