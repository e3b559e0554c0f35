"""Messages between two processes, as lines of JSON over a socket."""

import json
import socket
import threading
from contextlib import suppress
from typing import Any


class Channel:
    """One end of a socket pair. Any thread may send, and one may receive."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._socket.settimeout(None)  # whatever `socket.setdefaulttimeout` was given
        self._received = b""
        self._sending = threading.Lock()

    def send(self, kind: str, content: Any) -> None:
        """Send a message. If the other end has closed, that shows only in `receive`."""
        with self._sending, suppress(ConnectionError):
            self._socket.sendall(json.dumps([kind, content]).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[str, Any] | None:
        """Wait for a message's kind and content. Return None once the other end has closed."""
        while b"\n" not in self._received:
            try:
                more = self._socket.recv(2**16)
            except ConnectionError:
                return None
            if not more:
                return None
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        kind, content = json.loads(line)
        return kind, content

    def close(self) -> None:
        self._socket.close()
