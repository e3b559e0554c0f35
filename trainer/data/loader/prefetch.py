"""Prefetching on thread pools. Results and errors keep the order of the input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import pyarrow as pa
import torch

from trainer.data.transforms.encoder import Piece

MAX_ENCODING_THREADS = 8  # more would hold more rows in memory, and only wait for the reader
FILES_AHEAD = 4  # these threads mostly wait, so their number does not go by the cores

T = TypeVar("T")
Call = Callable[[], T]


def cores(at_most: int) -> int:
    """Return how many threads to compute on: this process's share of the cores, within a limit."""
    return max(min(torch.get_num_threads(), at_most), 1)


def prefetch(calls: Iterable[Call[T]], name: str, threads: int) -> Iterator[T]:
    """Yield each call's result in order, while so many threads work on the next ones.

    An error is raised after all results before it.
    """
    pending = deque[Future[T]]()
    pool = ThreadPoolExecutor(threads, name)
    try:
        for call in _with_deferred_error(calls):
            pending.append(pool.submit(call))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # No waiting: the garbage collector may close this generator on one of the pool's threads.
        pool.shutdown(wait=False, cancel_futures=True)


def samples_of(pieces: Iterable[Piece], threaded: bool) -> Iterator[pa.RecordBatch]:
    """Encode the pieces in order: ahead on other threads, or else on this one."""
    if threaded:
        return prefetch(pieces, "encode", cores(MAX_ENCODING_THREADS))
    return (encode() for encode in pieces)


def prefetch_chain(files: Iterable[Iterator[Piece]]) -> Iterator[Piece]:
    """Chain the files' pieces, while threads open the next few files and read their first piece."""

    def opened(pieces: Iterator[Piece]) -> Iterator[Piece]:
        calls = _with_deferred_error(pieces)
        return chain(list(islice(calls, 1)), calls)

    for pieces in prefetch((partial(opened, pieces) for pieces in files), "read", FILES_AHEAD):
        yield from pieces


def _with_deferred_error(calls: Iterable[Call[T]]) -> Iterator[Call[T]]:
    """If iterating over `calls` raises, end with a call that raises the same error."""
    try:
        yield from calls
    except Exception as error:
        failed = Future[T]()
        failed.set_exception(error)
        yield failed.result
