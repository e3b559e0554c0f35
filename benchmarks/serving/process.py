"""Runs `shardline serve` in a process of its own, as a user would, and talks to it."""

import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import command
from benchmarks.harness.nodes import free_ports

STUCK_SECONDS = 300
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    """A client of a server on loopback."""

    port: int
    process: subprocess.Popen[bytes]

    def step(self) -> int | None:
        """Return the step of the version that is served, or None if there is none yet."""
        try:
            step: int | None = self._call("/health")["step"]
        except OSError:
            return None
        return step

    def scores(self, columns: Mapping[str, Any]) -> list[float]:
        return list(self.predict(columns)["score"])

    def predict(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._call("/predict", json.dumps(columns).encode()))

    def _call(self, path: str, body: bytes | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", body, headers)
        with OPENER.open(request, timeout=STUCK_SECONDS) as response:
            return json.load(response)


@contextmanager
def serving(location: Path | str, **popen_options: Any) -> Iterator[Server]:
    """Start a server with the default settings. It may not listen yet when the block begins."""
    (port,) = free_ports(1)
    arguments = [*command.SHARDLINE, "serve", str(location), f"--port={port}"]
    process = subprocess.Popen(arguments, stdout=sys.stderr, **popen_options)
    try:
        yield Server(port, process)
    finally:
        process.terminate()
        process.wait()


def wait_for(
    what: str,
    process: subprocess.Popen[bytes],
    has_come: Callable[[], object],
    poll_seconds: float = command.POLL_SECONDS,
) -> None:
    """Wait for something that a live process brings about, and exit if that ends or hangs."""
    deadline = time.monotonic() + STUCK_SECONDS
    while not has_come():
        if process.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        time.sleep(poll_seconds)
