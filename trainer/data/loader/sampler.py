"""Which sample sits where in which global batch: the same at any worker count.

An epoch visits the data in blocks of a million rows, shuffled. That sequence is cut into one
stretch for each logical stream, and a stream shuffles its stretch a window at a time. Every batch
takes a fixed share from each stream, side by side, and a worker takes an even cut of the batch.
So a worker decodes only the streams that reach into its cut, and any position is arithmetic.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.core.hashing import GOLDEN, mix
from trainer.data.config import DataSpec

BLOCK_ROWS = 2**20


def cut(total: int, parts: int, index: int) -> range:
    """Return one of `parts` nearly equal ranges that tile range(total)."""
    return range(total * index // parts, total * (index + 1) // parts)


def permutation(size: int, *key: int) -> np.ndarray:
    """Return a shuffle that depends on `key` alone, and not on numpy's release."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = mix(state + np.uint64(part) + np.uint64(GOLDEN))
    return np.argsort(mix(state + np.arange(size, dtype=np.uint64) * np.uint64(GOLDEN)))


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    streams: int
    window: int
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
        """Metrics do not depend on the order, so each worker reads one stretch of its own."""
        return cls(rows, spec.batch_size, workers, spec.data.shuffle_window, None)

    @property
    def batches(self) -> int:
        """The number of batches in an epoch. Only the last can be short."""
        return -(-self.rows // self.batch_size)

    def share(self, stream: int) -> range:
        """Return the places in every batch that a stream fills."""
        return cut(self.batch_size, self.streams, stream)

    def ranges(self, epoch: int, stream: int, skip: int) -> Iterator[tuple[int, int]]:
        """Yield the row ranges that a stream reads in an epoch, less its first `skip` rows."""
        full, rest = divmod(self.rows, self.batch_size)
        share = self.share(stream)
        start = full * share.start + min(rest, share.start) + skip
        stop = full * share.stop + min(rest, share.stop)
        at = 0
        for block in self._blocks(epoch):
            base = block * BLOCK_ROWS
            size = min(BLOCK_ROWS, self.rows - base)
            if max(start, at) < min(stop, at + size):
                yield base + max(start - at, 0), base + min(stop - at, size)
            at += size

    def _blocks(self, epoch: int) -> list[int]:
        count = -(-self.rows // BLOCK_ROWS)
        if self.seed is None:
            return list(range(count))
        return permutation(count, self.seed, epoch).tolist()
