"""Ctrl-C, SIGTERM and SIGHUP end a run, but while it trains they first let it save."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A launcher may send a signal both to its child and to their group. That is not a second Ctrl-C.
ECHO_SECONDS = 0.5


class Signals:
    """Notes the first signal, and exits with its code at once or when the run has saved."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = False
        self._received_at = 0.0

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Replace the handler that `ray.init` sets, which may abort with a stack dump."""
        for number in ENDINGS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                signal.signal(number, self._handle)
        try:
            yield
        except BaseException as error:
            # An exit from within one of Ray's waits comes out with code 1.
            if self.received and not isinstance(error, Exception):
                self.exit_if_received()
            raise

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Meanwhile a signal is only noted, unless it is a second Ctrl-C."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def exit_if_received(self) -> None:
        if self.received:
            sys.exit(128 + self.received)

    def _handle(self, number: int, _: object) -> None:
        now = time.monotonic()
        if not self.received:
            self.received = number
            self._received_at = now
            if self._deferring:
                return
        elif number != signal.SIGINT or now - self._received_at < ECHO_SECONDS:
            return
        self.exit_if_received()
