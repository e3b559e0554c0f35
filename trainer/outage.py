"""The one policy by which calls to an object store ride out an outage."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

OUTAGE_SECONDS = 120

_OUTAGE = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|SLOW_DOWN|INTERNAL_FAILURE|REQUEST_TIMEOUT"
    r"|UNKNOWN \(HTTP status 5)"
)

T = TypeVar("T")


def patiently(call: Callable[[], T], seconds: float = OUTAGE_SECONDS) -> T:
    """Repeat a call while the store is out. pyarrow's own retries give up within seconds."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except OSError as error:
            if not _OUTAGE.search(str(error)) or time.monotonic() >= deadline:
                raise
        time.sleep(1)
