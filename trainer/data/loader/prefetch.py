"""Threads that work ahead of a reader, and keep the input's order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import torch

# For each kind of work. More would hold more rows in memory, and only queue for the interpreter.
MAX_THREADS = {"read": 4, "encode": 8, "pack": 4}

T = TypeVar("T")
Call = Callable[[], T]


def in_order(calls: Iterable[Call[T]], name: str) -> Iterator[T]:
    """Yield each call's result, while threads work on the next few. Errors keep their turn too."""
    ahead = deque[Future[T]]()
    count = min(torch.get_num_threads(), MAX_THREADS[name])
    threads = ThreadPoolExecutor(count, name)
    try:
        for call in _deferring(calls):
            ahead.append(threads.submit(call))
            if len(ahead) > count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:  # the collector may end this on any thread, even on one of these
        threads.shutdown(wait=False, cancel_futures=True)


def end_to_end(streams: Iterable[Iterator[Call[T]]], depth: int, name: str) -> Iterator[Call[T]]:
    """Yield all of each stream, while threads take the first `depth` calls of the next few."""

    def begun(stream: Iterator[Call[T]]) -> Iterator[Call[T]]:
        calls = _deferring(stream)
        return chain(list(islice(calls, depth)), calls)

    for stream in in_order((partial(begun, stream) for stream in streams), name):
        yield from stream


def _deferring(calls: Iterable[Call[T]]) -> Iterator[Call[T]]:
    """If the calls break off with an error, end with a call that raises it."""
    try:
        yield from calls
    except Exception as error:
        failed = Future[T]()
        failed.set_exception(error)
        yield failed.result
