"""The driver's handling of Ctrl-C, SIGTERM and SIGHUP.

Each ends the command. During training the exit is deferred, so that the run can save first.
"""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A launcher may send a signal both to its child and to their group. That is not a second Ctrl-C.
DUPLICATE_SECONDS = 0.5


class Signals:
    """Records the first signal, and exits with its code, at once or when the run has saved."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = False
        self._received_at = 0.0

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Install the handlers, replacing that of `ray.init`, which may abort with a stack dump."""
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
        """Only record a signal during the block. A second Ctrl-C still exits at once."""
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
        elif number != signal.SIGINT or now - self._received_at < DUPLICATE_SECONDS:
            return
        self.exit_if_received()
