"""Which of the training files' rows are held out for validation, under `data.valid_share`.

A resumed run must keep its rows, so what each way of choosing them gives can never change.
"""

from dataclasses import dataclass

import numpy as np

from trainer.core.errors import UserError
from trainer.data.config import ValidFrom
from trainer.data.dataset import Dataset
from trainer.data.loader.sampler import cut, random_words
from trainer.data.sources.file_slice import FileSlice

SPREAD = 10  # under `valid_from: spread`, validation rows come from so many ranges


@dataclass(frozen=True)
class HeldOut:
    """`count` of a data set's `rows`."""

    rows: int
    count: int
    way: ValidFrom

    def ranges(self) -> list[range]:
        """Return the rows under `end` or `spread`: the last ones of some equal parts."""
        parts = SPREAD if self.way == "spread" else 1
        found = []
        start = 0
        for n in range(parts):
            train_stop = start + len(cut(self.rows - self.count, parts, n))
            start = train_stop + len(cut(self.count, parts, n))
            found.append(range(train_stop, start))
        return found

    def mask(self, start: int, stop: int) -> np.ndarray:
        """Return whether each of rows [start, stop) is held out.

        Under `random`, one is from each of `count` equal cells, so that every stretch of the data
        has its share. They do not depend on `run.seed`, and all runs of a sweep have the same.
        """
        is_held = np.zeros(stop - start, bool)
        if self.way != "random":
            for rows in self.ranges():
                is_held[max(rows.start - start, 0) : max(rows.stop - start, 0)] = True
        elif self.count:
            size = self.rows / self.count
            cells = np.arange(max(int(start / size) - 1, 0), min(int(stop / size) + 2, self.count))
            firsts, ends = ((size * x).astype(np.int64) for x in (cells, cells + 1))
            chosen = firsts + (random_words(cells) >> 1).astype(np.int64) % (ends - firsts)
            is_held[chosen[(chosen >= start) & (chosen < stop)] - start] = True
        return is_held

    def split(self, whole: Dataset) -> tuple[Dataset, Dataset]:
        """Return the training rows and the held-out ones, under `end` or `spread`."""
        train = list[FileSlice]()
        valid = list[FileSlice]()
        start = 0
        for rows in self.ranges():
            train += whole.between(start, rows.start)
            valid += whole.between(rows.start, rows.stop)
            start = rows.stop
        return Dataset(train), Dataset(valid)


def held_out_count(rows: int, share: float) -> int:
    count = round(share * rows)
    if not 0 < count < rows:
        raise UserError(
            f"data.valid_share: {share:g} of {rows:,} rows leaves none to "
            f"{'train' if count else 'validate'} on. Change it."
        )
    return count
