"""Random reads for the disk tier's log, through Linux's native asynchronous I/O with O_DIRECT.

One system call hands the disk a thousand reads, where a Python thread would have one in flight.
"""

import ctypes
import errno
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainer.core.errors import RunError, UserError
from trainer.runtime.host_memory import aligned_zeros, round_up

PAGE = 4096  # direct I/O moves whole, aligned pages
# While one queue's thread copies its records out, the others keep the disk busy.
QUEUES = 4
DEPTH = 1024
BUFFER_BYTES = 2 * PAGE * DEPTH

# The x86-64 numbers of io_setup, io_getevents and io_submit, and `iocb` and `io_event` from
# <linux/aio_abi.h>. Their user data field, `least` here, has the bytes that a read must return.
_SETUP = 206
_GET_EVENTS = 208
_SUBMIT = 209
_REQUEST = np.dtype(
    {
        "names": ["least", "file", "buffer", "size", "offset"],  # the opcode is 0: read
        "formats": ["u8", "u4", "u8", "u8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([("least", "i8"), ("request", "u8"), ("result", "i8"), ("unused", "i8")])
_libc = ctypes.CDLL(None, use_errno=True)


def read_records(
    file: int, offsets: np.ndarray, size: int, take: Callable[[np.ndarray, np.ndarray], None]
) -> int:
    """Read `size` bytes at each offset, and return the bytes read from disk, in whole pages.

    `take(indices, data)` is called on several threads, with indices [n] into `offsets` and the
    uint8 data [n, size] found there.
    """
    threads, queues = _queues()
    step = min(DEPTH, BUFFER_BYTES // (round_up(size, PAGE) + PAGE))
    order = offsets.argsort()  # records that share a page come together, and share a read

    def read(start: int) -> int:
        chosen = order[start : start + step]
        queue = queues.get()
        try:
            records, read = queue.read(file, offsets[chosen], size)
        finally:
            queues.put(queue)
        take(chosen, records)
        return read

    return sum(threads.map(read, range(0, len(offsets), step)))


@cache
def _queues() -> tuple[ThreadPoolExecutor, SimpleQueue["_Queue"]]:
    if platform.machine() != "x86_64":
        raise UserError("`storage: disk` needs an x86-64 processor. Use `storage: host`.")
    queues = SimpleQueue[_Queue]()
    for _ in range(QUEUES):
        queues.put(_Queue())
    return ThreadPoolExecutor(QUEUES, "read"), queues


class _Queue:
    """One kernel AIO context and its buffer, for one thread at a time."""

    def __init__(self) -> None:
        context = np.zeros(1, np.int64)
        try:
            _call(_SETUP, DEPTH, context.ctypes.data)
        except BlockingIOError:
            raise RunError(
                f"A worker with disk tables queues {QUEUES * DEPTH} reads, and the node's limit "
                "is used up. Raise the sysctl fs.aio-max-nr."
            ) from None
        self._context = int(context[0])
        self._buffer = aligned_zeros(BUFFER_BYTES, PAGE)
        self._requests = np.zeros(DEPTH, _REQUEST)
        self._events = np.zeros(DEPTH, _EVENT)
        self._pointers = self._requests.ctypes.data + _REQUEST.itemsize * np.arange(DEPTH)

    def read(self, file: int, offsets: np.ndarray, size: int) -> tuple[np.ndarray, int]:
        """Return the data [offsets, size], and the bytes read from disk.

        `offsets` must be sorted. Those that start in the same page share a request.
        """
        pages, within = np.divmod(offsets, PAGE)
        is_last = np.append(pages[1:] != pages[:-1], True)
        sizes = -(-(within[is_last] + size) // PAGE) * PAGE
        starts = sizes.cumsum() - sizes

        requests = self._requests[: len(sizes)]
        requests["file"], requests["offset"] = file, pages[is_last] * PAGE
        requests["buffer"] = self._buffer.ctypes.data + starts
        requests["size"] = requests["least"] = sizes
        self._run(len(requests))
        at = starts[is_last.cumsum() - is_last] + within
        return sliding_window_view(self._buffer, size)[at], int(sizes.sum())

    def _run(self, count: int) -> None:
        """Submit the first `count` requests, and wait for all that were sent, even on an error."""
        sent = done = 0
        try:
            while sent < count:
                sent += _call(
                    _SUBMIT, self._context, count - sent, self._pointers[sent:].ctypes.data
                )
        finally:
            while done < sent:
                left = sent - done
                events = self._events[done:].ctypes.data
                done += _call(_GET_EVENTS, self._context, left, left, events, 0)
        results = self._events["result"][:count]
        if (results < self._events["least"][:count]).any():
            code = int(-results.min()) if results.min() < 0 else errno.EIO  # EIO: a short read
            raise OSError(code, os.strerror(code))


def _call(number: int, *arguments: int) -> int:
    """Make a system call. One that a signal interrupts returns 0, so that its loop retries."""
    result: int = _libc.syscall(*map(ctypes.c_long, (number, *arguments)))
    if result < 0 and (code := ctypes.get_errno()) != errno.EINTR:
        raise OSError(code, os.strerror(code))
    return max(result, 0)
