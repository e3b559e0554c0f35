"""How long this process's work has stood still, as it would forever on a dead mount.

A call shows progress without knowing it: its thread computes, the process reads or writes a lot, or
a checkpoint file gets done. A batch or a file has to finish, as a thread that waits for a hung GPU
seems to compute too.
"""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Less is no sign of progress: a thread on a dead mount wakes now and then to resend its request,
# and an idle actor still answers its heartbeat.
LEAST_CPU_SECONDS = 0.02
LEAST_BYTES = 2**26


class _Work:
    """What one thread is busy with, and when that last moved."""

    def __init__(self, name: str, effort_counts: bool) -> None:
        self.name = name
        self.effort_counts = effort_counts
        self.thread = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self.thread)
        self.moved_at = time.monotonic()
        self._cpu_seconds = time.thread_time()
        self._bytes = _bytes_moved() if effort_counts else 0

    def look_for_effort(self) -> None:
        with suppress(OSError):  # the thread has just ended
            cpu_seconds = time.clock_gettime(self._clock)
            moved = _bytes_moved()
            has_computed = cpu_seconds - self._cpu_seconds >= LEAST_CPU_SECONDS
            if has_computed or moved - self._bytes >= LEAST_BYTES:
                self.moved_at = time.monotonic()
                self._cpu_seconds = cpu_seconds
                self._bytes = moved


_running: set[_Work] = set()


@contextmanager
def watched(name: str) -> Iterator[None]:
    """Watch a call of any length for signs of progress."""
    _running.add(work := _Work(name, effort_counts=True))
    try:
        yield
    finally:
        _running.remove(work)


@contextmanager
def timed(name: str = "a checkpoint file") -> Iterator[None]:
    """Time a piece of work that has to finish, however busy its thread seems."""
    _running.add(work := _Work(name, effort_counts=False))
    try:
        yield
    finally:
        _running.remove(work)
        for other in _running.copy():
            if other.effort_counts:
                other.moved_at = time.monotonic()


def next_batch() -> None:
    """From now on, this thread's call shows progress only by coming here again."""
    thread = threading.get_ident()
    for work in _running.copy():
        if work.thread == thread:
            work.effort_counts = False
            work.moved_at = time.monotonic()


def longest_wait() -> float:
    """Return the most seconds for which any work has shown no progress."""
    running = _running.copy()
    for work in running:
        if work.effort_counts:
            work.look_for_effort()
    now = time.monotonic()
    return now - min((work.moved_at for work in running), default=now)


def slowest() -> tuple[str, str]:
    """Return the name of the work that has waited longest, and its stack. Both are '' if idle."""
    work = min(_running.copy(), key=lambda work: work.moved_at, default=None)
    if not work or not (innermost := sys._current_frames().get(work.thread)):
        return "", ""
    # `traceback.format_stack` would read the sources, which may lie on the dead mount.
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_stack(innermost)
    ]
    return work.name, "\n".join(reversed(lines))


def _bytes_moved() -> int:
    """Count all threads, as Arrow uploads a file on its own while the caller sleeps."""
    counters = Path("/proc/self/io")
    if not counters.exists():  # a kernel may be built without them
        return 0
    read, written, *_ = counters.read_text().split()[1::2]
    return int(read) + int(written)
