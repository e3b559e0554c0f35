"""Reads several files or row groups side by side, and puts their results back in order.

Decoding them ahead and in order would hold whole row groups of records. Their pieces are scored as
they come instead, and only the results wait, which are far smaller.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate

import pyarrow as pa

from trainer.data.loader.prefetch import FILES_AHEAD, cores, samples_of
from trainer.data.loader.windows import STREAMS
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder

SCORE_BYTES = 32  # allowed for each row's scores, or for each item in its list
# A file is read before its turn while it and those before it hold less than this in results. That
# is room for `STREAMS` row groups of pyarrow's size.
EARLY_BYTES = STREAMS * 2**20 * SCORE_BYTES


@dataclass(eq=False)
class _File:
    """One of the files, from when it is opened until its results are out."""

    samples: Iterator[pa.RecordBatch]
    upcoming: Future[pa.RecordBatch | None]
    is_read: bool = False
    unscored: int = 0  # rows that were handed out, and whose results have not come
    early_bytes: int = 0  # of the results of the rows that were read before its turn
    results: list[pa.RecordBatch] = field(default_factory=list)


class Interleaving:
    """One pass over some files. What is made of `samples` goes through `in_order`."""

    def __init__(
        self, files: Sequence[UserFile], encoder: Encoder, is_ordered: bool = True, top: int = 1
    ) -> None:
        """Unless it `is_ordered`, no results come back, as where only metrics are wanted.

        `top` is the number of items in each row's result.
        """
        self._result_bytes = top * SCORE_BYTES
        self._is_ordered = is_ordered
        self._files = files
        self._encoder = encoder.packing()
        self._unfinished = deque[_File]()  # in the files' order
        self._handed_out = deque[tuple[_File, int]]()  # each piece's file and rows

    def samples(self) -> Iterator[pa.RecordBatch]:
        """Yield a piece of each open file in turn. An error waits until earlier files are read."""
        width = min(max(cores(STREAMS), FILES_AHEAD), len(self._files))
        threaded = 2 * width <= cores(2 * STREAMS)
        unopened = deque(self._files)
        reading = list[_File]()
        pool = ThreadPoolExecutor(max(width, 1), "read")
        try:
            while reading or unopened:
                while unopened and len(reading) < width:
                    pieces = samples_of(
                        unopened.popleft().pieces(self._encoder, threaded), threaded
                    )
                    reading.append(_File(pieces, pool.submit(next, pieces, None)))
                    if self._is_ordered:
                        self._unfinished.append(reading[-1])
                first = reading[0]
                first.early_bytes = 0
                for file in self._with_room(reading):
                    if file is first or not file.upcoming.exception():
                        yield from self._next_piece(file, pool)
                reading = [file for file in reading if not file.is_read]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def in_order(self, results: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Given a row of results for each row of `samples`, yield them in the files' order."""
        for batch in results:
            while len(batch):
                file, rows = self._handed_out.popleft()
                if rows > len(batch):
                    self._handed_out.appendleft((file, rows - len(batch)))
                file.results.append(batch[:rows])
                file.unscored -= len(file.results[-1])
                batch = batch[rows:]
            yield from self._due()
        yield from self._due()

    def _with_room(self, reading: list[_File]) -> list[_File]:
        """Return the open files that may be read on.

        The earliest get the room. If all shared it, each would have most of its rows left when its
        turn came, and those would be decoded by a single thread.
        """
        totals = accumulate(file.early_bytes for file in self._unfinished)
        full = {file for file, n in zip(self._unfinished, totals, strict=True) if n >= EARLY_BYTES}
        return [file for file in reading if file is reading[0] or file not in full]

    def _next_piece(self, file: _File, pool: ThreadPoolExecutor) -> Iterator[pa.RecordBatch]:
        samples = file.upcoming.result()
        if samples is None:
            file.is_read = True
            return
        file.upcoming = pool.submit(next, file.samples, None)
        if self._is_ordered and len(samples):
            file.unscored += len(samples)
            kept_bytes = sum(column.nbytes for column in samples.columns[1:])
            file.early_bytes += kept_bytes + self._result_bytes * len(samples)
            self._handed_out.append((file, len(samples)))
        yield samples

    def _due(self) -> Iterator[pa.RecordBatch]:
        while self._unfinished:
            file = self._unfinished[0]
            yield from file.results
            file.results = []
            if file.unscored or not file.is_read:
                return
            self._unfinished.popleft()
