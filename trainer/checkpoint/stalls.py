"""How long this process has waited on one checkpoint file, as it would forever on a dead mount."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_began: dict[object, float] = {}


@contextmanager
def timed() -> Iterator[None]:
    _began[key := object()] = time.monotonic()
    try:
        yield
    finally:
        del _began[key]


def longest_wait() -> float:
    now = time.monotonic()
    return now - min(_began.copy().values(), default=now)
