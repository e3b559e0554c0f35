"""Detects work in this process that has stalled, as it would for ever on a dead mount.

An actor reports `longest_wait` with each heartbeat. Work is registered in one of two ways:

- `watched` is for a call of any length. It makes progress whenever its thread uses the CPU, the
  process reads or writes a lot, or some `timed` work finishes.
- `timed` is for work that makes progress only by finishing, such as a checkpoint file. A thread
  that waits for a hung GPU uses the CPU too, so activity proves nothing there. `next_batch` holds
  each batch of a watched call to the same rule.
"""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Less than this is not progress: a thread on a dead mount wakes now and then to resend its request,
# and an idle actor still answers its heartbeat.
LEAST_CPU_SECONDS = 0.02
LEAST_BYTES = 2**26


class _Work:
    """What one thread is busy with, and when that last made progress."""

    def __init__(self, name: str, activity_counts: bool) -> None:
        self.name = name
        self.activity_counts = activity_counts  # whether CPU time and I/O count as progress
        self.thread = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self.thread)
        self.progressed_at = time.monotonic()
        self._cpu_seconds = time.thread_time()
        self._bytes = _io_bytes() if activity_counts else 0

    def check_activity(self) -> None:
        with suppress(OSError):  # the thread has just ended
            cpu_seconds = time.clock_gettime(self._clock)
            io_bytes = _io_bytes()
            has_computed = cpu_seconds - self._cpu_seconds >= LEAST_CPU_SECONDS
            if has_computed or io_bytes - self._bytes >= LEAST_BYTES:
                self.progressed_at = time.monotonic()
                self._cpu_seconds = cpu_seconds
                self._bytes = io_bytes


_running: set[_Work] = set()


@contextmanager
def watched(name: str) -> Iterator[None]:
    """Watch a call of any length for signs of progress."""
    work = _Work(name, activity_counts=True)
    _running.add(work)
    try:
        yield
    finally:
        _running.remove(work)


@contextmanager
def timed(name: str = "a checkpoint file") -> Iterator[None]:
    """Time a piece of work that has to finish, however busy its thread seems."""
    work = _Work(name, activity_counts=False)
    _running.add(work)
    try:
        yield
    finally:
        _running.remove(work)
        progressed()


def progressed() -> None:
    """Record that some work has finished, for which a watched call may have been waiting."""
    for work in _running.copy():
        if work.activity_counts:
            work.progressed_at = time.monotonic()


def next_batch() -> None:
    """Record that this thread begins a batch. From now on, only that counts as its progress."""
    thread = threading.get_ident()
    for work in _running.copy():
        if work.thread == thread:
            work.activity_counts = False
            work.progressed_at = time.monotonic()


def longest_wait() -> float:
    """Return the most seconds for which any work has shown no progress."""
    running = _running.copy()
    for work in running:
        if work.activity_counts:
            work.check_activity()
    now = time.monotonic()
    return now - min((work.progressed_at for work in running), default=now)


def slowest() -> tuple[str, str]:
    """Return the name of the work that has waited longest, and its stack. Both are '' if idle."""
    work = min(_running.copy(), key=lambda work: work.progressed_at, default=None)
    if not work:
        return "", ""
    innermost = sys._current_frames().get(work.thread)
    if not innermost:
        return "", ""
    # `traceback.format_stack` would read the sources, which may lie on the dead mount.
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_stack(innermost)
    ]
    return work.name, "\n".join(reversed(lines))


def _io_bytes() -> int:
    """Return the bytes that the whole process has read and written.

    All threads count, as Arrow uploads a file on threads of its own while the caller sleeps.
    """
    counters = Path("/proc/self/io")
    if not counters.exists():  # a kernel may be built without them
        return 0
    read, written, *_ = counters.read_text().split()[1::2]
    return int(read) + int(written)
