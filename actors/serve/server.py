"""Runs the application on uvicorn, in this process, until a signal ends it."""

import errno
import ipaddress
import logging
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from actors.serve.connection import BoundedConnection
from actors.serve.settings import TOKEN_VARIABLE, Settings
from trainer.core.errors import UserError

IDLE_SECONDS = 75  # over the 60 s of most load balancers, which should be the ones to hang up
DRAIN_SECONDS = 20  # for the requests in flight at the end; Kubernetes kills after 30

log = logging.getLogger("shardline.serve")


def serve(settings: Settings, host: str, port: int, max_connections: int) -> None:
    """Serve until a signal comes, answer the requests in flight, and exit with its code."""
    token = settings.read_token()
    with _listen(host, port, has_token=token is not None) as listener:
        from actors.serve.app import Service  # late, so that a mistake need not wait for torch

        _log_to_stderr()
        service = Service(settings, token)
        server = http_server(service.app, max_connections)
        received = _end_on_signals(server)
        service.updater.on_failure = lambda: setattr(server, "should_exit", True)
        log.info("Listening on %s%s.", _url(listener), " with a token" if token else "")
        service.start()
        try:
            server.run([listener])
        finally:
            service.close()
    if service.updater.failure:
        raise service.updater.failure
    log.info("Stopped.")
    sys.exit(128 + received[0])


def http_server(app: ASGIApp, max_connections: int) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=BoundedConnection.limited_to(max_connections),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",  # its warnings are about clients' mistakes, one line for each
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    return uvicorn.Server(config)


def _listen(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host: {host!r} is not an address or a known name: {error}") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
        raise UserError(
            f"Other machines can reach {host}, so the server needs a token. Set {TOKEN_VARIABLE}, "
            "or give --token-file. `openssl rand -hex 32` makes one."
        )
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} of {host} is in use. End the program that has it, or choose another "
                "with --port."
            ) from None
        raise UserError(f"Cannot listen on port {port} of {host}: {error.strerror}.") from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for logger in (log, logging.getLogger("uvicorn")):
        logger.addHandler(handler)
        logger.propagate = False
    log.setLevel(logging.INFO)


def _end_on_signals(server: uvicorn.Server) -> list[int]:
    """Return a list that gets the signals' numbers.

    While it runs, uvicorn has handlers of its own for the first two, and then calls these.
    """
    received: list[int] = []

    def end(number: int, _: object) -> None:
        received.append(number)
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, end)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, end)
    return received
