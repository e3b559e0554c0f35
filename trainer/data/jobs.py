"""Work on the data that comes before training, as jobs that any worker can run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trainer.core import stalls
from trainer.data.loader.prefetch import cores, prefetch

# It can be pickled. Its argument says whether it has the process's cores to itself.
Job = Callable[[bool], Any]
# Runs jobs side by side, and returns their results in order.
Runner = Callable[[Sequence[Job]], list[Any]]


def run_here(jobs: Sequence[Job]) -> list[Any]:
    """The `Runner` on this process's cores."""
    threads = cores(len(jobs))
    is_threaded = 2 * threads <= cores(2 * len(jobs))
    if threads == 1:
        return [job(is_threaded) for job in jobs]
    results = []
    for result in prefetch((partial(job, is_threaded) for job in jobs), "job", threads):
        results.append(result)
        stalls.progressed()
    return results
