"""The retry policy for all calls to an object store.

A call is retried while the store is overloaded, failing or silent, which is called an outage. Any
other error is raised at once, and one about credentials is explained first.
"""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from trainer.core.errors import RunError
from trainer.io.access import Denied, denial

# Half the default `cluster.timeout_seconds`, after which a worker that waits is given up.
OUTAGE_SECONDS = 300
FIRST_CONTACT_SECONDS = 2  # the limit for an address that has never answered, and may be a typo
FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 8.0
WARN_AFTER_SECONDS = 10

_OUTAGE = re.compile(
    # pyarrow's errors. An upload is gone if the answer to its completion was lost.
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE"
    r"|REQUEST_TIMEOUT|NO_SUCH_UPLOAD|UNKNOWN \(HTTP status (408|429|5(?!01)\d\d))"
    r"|ExceptionName: (IncompleteBody|InternalError)"
    # Those of deltalake's client.
    r"|non-2xx status code: (408|429|5(?!01)\d\d)|HTTP error: (error sending|request or response)"
)
# curl could not resolve the host, connect to its port, or speak the protocol with it.
_NO_CONNECTION = re.compile(r"curlCode: (1|3|5|6|7|28|35|60|77),")

T = TypeVar("T")


class Outage(RunError, OSError):
    """The store stayed out for longer than the caller would wait. No file is at fault."""


@dataclass
class _Process:
    """What the threads of this process share."""

    answering: set[str] = field(default_factory=set)  # addresses that are known to be right
    warn: Callable[[str], None] | None = None
    warning: str | None = None  # the latest
    quiet_until: float = 0.0  # until then, a failure is part of the outage that was warned of
    lock: threading.Lock = field(default_factory=threading.Lock)


_process = _Process()
# A thread stops retrying when its event is set: that of its `storage_threads` pool, if it has one,
# or else `_ending`.
_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")
_ending = threading.Event()
# `atexit` would be too late, as it runs only when all other threads have ended.
threading._register_atexit(_ending.set)  # type: ignore[attr-defined]


def patiently(call: Callable[[], T], seconds: float = OUTAGE_SECONDS) -> T:
    """Retry a call with exponential back-off for up to `seconds`, and then raise `Outage`.

    Raise `Denied` if the store refuses the credentials, or if its address has never answered.
    """
    began = time.monotonic()
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            return call()
        except Denied:
            raise
        except Outage as outage:  # from a nested call, which may not have retried at all
            cause = outage.__cause__
        except OSError as error:
            if explanation := denial(error):
                raise Denied(explanation) from None
            if not is_outage(error):
                raise
            cause = error
        fault = str(cause).strip().rstrip(".")
        waited = time.monotonic() - began
        if not _NO_CONNECTION.search(fault):
            trust_address()
        if _address() not in _process.answering and waited >= min(seconds, FIRST_CONTACT_SECONDS):
            raise Denied(
                f"nothing answers at {_shown_address()} ({fault}). Check AWS_ENDPOINT_URL and the "
                "network"
            )
        if WARN_AFTER_SECONDS <= waited < seconds:
            warn_once(f"The object store is out ({fault}). Trying for up to {seconds:g} s.")
        # Workers that were throttled together must not all come back together.
        sleep = min(random.uniform(pause / 2, pause), seconds - waited)
        if waited >= seconds or _abandoned.get(_ending).wait(sleep):
            raise Outage(f"the object store is still out after {waited:.0f} s ({fault})") from cause
        pause = min(2 * pause, MAX_PAUSE_SECONDS)


def is_outage(error: OSError) -> bool:
    """Return whether a store's error is transient."""
    return bool(_OUTAGE.search(str(error)))


def trust_address() -> None:
    """From now on, take silence at the store's address for an outage, and not for a typo."""
    _process.answering.add(_address())


@contextmanager
def warning_of_outages(warn: Callable[[str], None]) -> Iterator[None]:
    """During the block, call `warn` once for each long outage, on the thread that waits."""
    outer = _process.warn
    _process.warn = warn
    _process.quiet_until = 0.0
    try:
        yield
    finally:
        _process.warn = outer


@contextmanager
def storage_threads(count: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool whose calls stop retrying once the block is left, as it is on Ctrl-C.

    Leaving waits for the calls, so none touches the caller's state afterwards. For calls that may
    never return and must not be waited for, use `DaemonThreads`.
    """
    abandoned = threading.Event()
    with ThreadPoolExecutor(count, name, initializer=_abandoned.set, initargs=(abandoned,)) as pool:
        try:
            yield pool
        finally:
            abandoned.set()


def current() -> str | None:
    """Return the warning of an outage that a thread of this process is waiting out, if any."""
    return _process.warning if time.monotonic() < _process.quiet_until else None


def warn_once(text: str) -> None:
    """Tell the user of an outage, unless it is the one that they have been told of."""
    with _process.lock:
        _process.warning = text
        is_new = time.monotonic() >= _process.quiet_until
        # It is the same outage for as long as some thread keeps failing.
        _process.quiet_until = time.monotonic() + 4 * MAX_PAUSE_SECONDS
    if is_new and _process.warn:
        _process.warn(text)


def _address() -> str:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")


def _shown_address() -> str:
    return re.sub(r"[^/]*@", "", _address()) or "Amazon S3"  # without any password
