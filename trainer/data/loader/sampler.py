"""The order of samples: which row is at which position of which global batch.

An epoch visits the data in shuffled blocks of a million rows. That sequence is split into one
contiguous range for each logical stream, and a stream shuffles its range a window at a time. Every
global batch is a fixed share from each stream, concatenated, and each worker takes an even slice of
it. So the order is the same at any worker count, a worker decodes only the streams that overlap its
slice, and the position of any step can be computed without reading.

A resumed run relies on this order, so it must never change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.core.hashing import GOLDEN, mix
from trainer.data.config import DataSpec

BLOCK_ROWS = 2**20


def cut(total: int, parts: int, index: int) -> range:
    """Split range(total) into `parts` nearly equal ranges, and return the one at `index`."""
    return range(total * index // parts, total * (index + 1) // parts)


def permutation(size: int, *key: int) -> np.ndarray:
    """Return a shuffle that depends on `key` alone, and not on numpy's release."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = mix(state + np.uint64(part) + np.uint64(GOLDEN))
    return np.argsort(mix(state + np.arange(size, dtype=np.uint64) * np.uint64(GOLDEN)))


@dataclass(frozen=True)
class Sampler:
    """The sampler of one split: maps an epoch and a stream to ranges of the split's rows."""

    rows: int
    batch_size: int  # of the global batch
    streams: int
    window: int  # the rows that a stream shuffles at a time
    seed: int | None  # None: no shuffling

    @classmethod
    def for_training(cls, spec: DataSpec, rows: int) -> Self:
        data = spec.data
        batch_size = spec.batch_size
        if not data.shuffle:
            return cls(rows, batch_size, data.streams or 1, data.shuffle_window, None)
        # Streams grow with the batch, as workers do, so each worker keeps decoding a few.
        streams = data.streams or min(batch_size, max(8, batch_size // 2048))
        return cls(rows, batch_size, streams, data.shuffle_window, spec.seed)

    @classmethod
    def for_evaluation(cls, spec: DataSpec, rows: int, workers: int) -> Self:
        """Metrics do not depend on the order, so each worker reads one contiguous range."""
        return cls(rows, spec.batch_size, workers, spec.data.shuffle_window, None)

    @property
    def batches(self) -> int:
        """The number of batches in an epoch. Only the last can be short."""
        return -(-self.rows // self.batch_size)

    def share(self, stream: int) -> range:
        """Return the positions in every global batch that a stream fills."""
        return cut(self.batch_size, self.streams, stream)

    def ranges(self, epoch: int, stream: int, skip: int) -> Iterator[tuple[int, int]]:
        """Yield the row ranges that a stream reads in an epoch, less its first `skip` rows."""
        full_batches, last_batch = divmod(self.rows, self.batch_size)
        share = self.share(stream)
        # `start`, `stop` and `position` count rows in the epoch's sequence of shuffled blocks.
        start = full_batches * share.start + min(last_batch, share.start) + skip
        stop = full_batches * share.stop + min(last_batch, share.stop)
        position = 0
        for block in self._blocks(epoch):
            base = block * BLOCK_ROWS
            size = min(BLOCK_ROWS, self.rows - base)
            if max(start, position) < min(stop, position + size):
                yield base + max(start - position, 0), base + min(stop - position, size)
            position += size

    def _blocks(self, epoch: int) -> list[int]:
        count = -(-self.rows // BLOCK_ROWS)
        if self.seed is None:
            return list(range(count))
        return permutation(count, self.seed, epoch).tolist()
