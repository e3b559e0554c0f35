"""Prefetching on thread pools. Results and errors keep the order of the input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import torch

# By kind of work. More threads would hold more rows in memory, and only contend for the GIL.
MAX_THREADS = {"read": 4, "encode": 8, "collate": 4}

T = TypeVar("T")
Call = Callable[[], T]


def prefetch(calls: Iterable[Call[T]], name: str) -> Iterator[T]:
    """Yield each call's result in order, while threads work on the next few.

    An error is raised after all results before it. `name` is a key of `MAX_THREADS`.
    """
    pending = deque[Future[T]]()
    count = min(torch.get_num_threads(), MAX_THREADS[name])
    pool = ThreadPoolExecutor(count, name)
    try:
        for call in _with_deferred_error(calls):
            pending.append(pool.submit(call))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # No waiting: the garbage collector may close this generator on one of the pool's threads.
        pool.shutdown(wait=False, cancel_futures=True)


def prefetch_chain(
    streams: Iterable[Iterator[Call[T]]], depth: int, name: str
) -> Iterator[Call[T]]:
    """Chain the streams, while threads prefetch the first `depth` calls of the next few."""

    def prefetched(stream: Iterator[Call[T]]) -> Iterator[Call[T]]:
        calls = _with_deferred_error(stream)
        return chain(list(islice(calls, depth)), calls)

    for stream in prefetch((partial(prefetched, stream) for stream in streams), name):
        yield from stream


def _with_deferred_error(calls: Iterable[Call[T]]) -> Iterator[Call[T]]:
    """If iterating over `calls` raises, end with a call that raises the same error."""
    try:
        yield from calls
    except Exception as error:
        failed = Future[T]()
        failed.set_exception(error)
        yield failed.result
