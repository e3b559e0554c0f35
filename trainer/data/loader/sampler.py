"""The order of samples: which row is at which position of which global batch.

    block    consecutive rows that can be read without those before them, such as a row group
    stream   a sequence of blocks, which one thread decodes
    window   the samples of some consecutive steps

Each epoch deals the blocks to the streams in a new order. Every stream gives each window a part
that is in proportion to its length, so that all end together. A part is shuffled, and a window's
parts are laid end to end. Its samples are then dealt to its batches like cards: the first few take
position 0 of each batch, the next few position 1, and so on.

So every batch has an even share of every stream, and a worker's slice of the positions is one
range of the window, which comes from few streams. None of this depends on the number of workers,
and any window can be found without reading. Where samples have sequences, `balance` then orders
each shuffled part by their lengths.

A resumed run relies on this order. If it ever changes, `VERSION` must too.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import xxhash

from trainer.core.hashing import GOLDEN, mix
from trainer.data.dataset import Dataset
from trainer.data.loader.windows import WindowShape

VERSION = 2  # of this order


def cut(total: int, parts: int, index: int) -> range:
    """Split range(total) into `parts` nearly equal ranges, and return the one at `index`."""
    return range(total * index // parts, total * (index + 1) // parts)


def random_words(values: np.ndarray, *key: int) -> np.ndarray:
    """Hash integers under a key, to uint64. Unlike numpy's generators, this never changes."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = mix(state + np.uint64(part) + np.uint64(GOLDEN))
    return mix(state + values.astype(np.uint64) * np.uint64(GOLDEN))


def spread_permutation(size: int, *key: int) -> np.ndarray:
    """Return a random order of range(size), of which any stretch is spread evenly over the range.

    It is van der Corput's sequence under Owen's scrambling. A plain shuffle would let the share of
    each part of the data vary from one window to the next.
    """
    indices = np.arange(size, dtype=np.uint64)
    ranks = np.zeros(size, np.uint64)
    for bit in range((size - 1).bit_length()):
        flips = random_words(np.arange(((size - 1) >> (bit + 1)) + 1), *key, bit)
        ranks = (ranks << 1) | (((indices >> bit) ^ flips[indices >> (bit + 1)]) & 1)
    return np.argsort(ranks)


class Part(NamedTuple):
    """Some samples of a window: rows [start, stop) of one stream's shuffled part of it."""

    window: int  # counted over all epochs
    stream: int
    start: int
    stop: int


class Sampler:
    """The order of one data set. Its windows are counted from 0, through all epochs."""

    def __init__(
        self,
        blocks: np.ndarray,
        batch_size: int,
        streams: int,
        steps: int,
        seed: int | None,
        balanced: Sequence[int] = (),
    ) -> None:
        """`blocks` has each block's first row, and then the number of rows.

        A window has `steps` batches. Without a `seed`, nothing is shuffled, and a single stream
        keeps the rows' order. With one, the ids of the `balanced` features are spread evenly.
        """
        self._blocks = blocks
        self.rows = int(blocks[-1])
        self.batch_size = batch_size
        self.streams = min(streams, len(blocks) - 1)
        self.steps = steps
        self.seed = seed
        self.balanced = tuple(balanced)
        self.batches = -(-self.rows // batch_size)  # in an epoch; only the last can be short
        self.windows = -(-self.batches // steps)  # in an epoch
        self._streams_of = lru_cache(4)(self._deal_blocks)
        self._rows_before = lru_cache(16)(self._apportion)

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        shape: WindowShape,
        seed: int | None,
        in_order: bool,
        balanced: Sequence[int] = (),
    ) -> Self:
        """`in_order` keeps the rows' order, which takes a single stream."""
        blocks = dataset.blocks()
        # Data that fits in a window is one block, so that it is shuffled as a whole.
        if in_order or shape.holds(dataset.rows):
            blocks = blocks[[0, -1]]
        streams = min(shape.streams, len(blocks) - 1)
        return cls(blocks, shape.batch_size, streams, shape.steps(streams), seed, balanced)

    @property
    def digest(self) -> str:
        """Two shuffling samplers with one seed, one batch size and one digest have one order."""
        shape = np.array([VERSION, self.streams, min(self.steps, self.batches)])
        balanced = -1 - np.array(self.balanced, np.int64)  # unlike any block's row
        return xxhash.xxh3_64_hexdigest(np.concatenate([shape, self._blocks, balanced]).tobytes())

    def window_rows(self, window: int) -> int:
        """Return how many samples a window has. An epoch's last may have fewer."""
        index = window % self.windows
        return self._position(index + 1) - self._position(index)

    def part_rows(self, window: int) -> np.ndarray:
        """Return how many samples each stream gives a window: [streams]."""
        epoch, index = divmod(window, self.windows)
        return self._rows_before(epoch, index + 1) - self._rows_before(epoch, index)

    def parts(self, window: int, positions: range) -> list[Part]:
        """Return the samples that fill these positions of a window's batches."""
        start, stop = self._first_at(window, np.array([positions.start, positions.stop])).tolist()
        ends = np.cumsum(self.part_rows(window))
        found = []
        for stream in range(np.searchsorted(ends, start, "right"), self.streams):
            base = int(ends[stream - 1]) if stream else 0
            if base >= stop:
                break
            part = Part(window, stream, max(start - base, 0), min(stop, int(ends[stream])) - base)
            if part.start < part.stop:
                found.append(part)
        return found

    def runs(self, window: int, stream: int) -> np.ndarray:
        """Return how many of a stream's part of a window go to each position that gets any."""
        start, stop = np.cumsum([0, *self.part_rows(window)])[stream : stream + 2]
        counts = np.diff(self._first_at(window, np.arange(self.batch_size + 1)).clip(start, stop))
        return counts[counts > 0]

    def dealt(self, window: int, positions: range) -> tuple[np.ndarray, list[int]]:
        """Return the samples' indices in all of `parts`, batch by batch, and the batches' sizes."""
        full_batches, rest = divmod(self.window_rows(window), self.batch_size)
        firsts = self._first_at(window, np.arange(positions.start, positions.stop + 1))
        firsts = firsts[:-1] - firsts[0]
        counts = [len(positions)] * full_batches
        if rest:
            counts.append(len(positions[: max(rest - positions.start, 0)]))
        return (np.arange(len(counts))[:, None] + firsts).ravel()[: sum(counts)], counts

    def owner(self, part: Part, decoders: int) -> int:
        """Return which of so many processes decodes a part's stream in its epoch.

        If they are the workers, that is the one whose slice of the batches has the stream's middle.
        """
        lengths = self._streams_of(part.window // self.windows)[1]
        twice_middle = 2 * sum(lengths[: part.stream]) + lengths[part.stream]
        return twice_middle * decoders // (2 * self.rows)

    def ranges(self, window: int, stream: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges of rows that a stream reads, from this window to its epoch's end."""
        epoch, index = divmod(window, self.windows)
        blocks = self._streams_of(epoch)[0][stream]
        starts = self._blocks[blocks]
        stops = self._blocks[blocks + 1]
        left = np.cumsum(stops - starts) - self._rows_before(epoch, index)[stream]
        for n in range(np.searchsorted(left, 0, "right"), len(blocks)):
            yield int(max(starts[n], stops[n] - left[n])), int(stops[n])

    def _position(self, index: int) -> int:
        """Return how many of an epoch's samples come before one of its windows."""
        return min(index * self.steps * self.batch_size, self.rows)

    def _first_at(self, window: int, positions: np.ndarray) -> np.ndarray:
        """Return the index in a window of the first sample that is dealt to each position."""
        full_batches, rest = divmod(self.window_rows(window), self.batch_size)
        return positions * full_batches + np.minimum(positions, rest)

    def _deal_blocks(self, epoch: int) -> tuple[list[np.ndarray], list[int]]:
        """Return each stream's blocks in an epoch, and its number of rows."""
        count = len(self._blocks) - 1
        order = np.arange(count)
        turns, streams = np.divmod(order, self.streams)
        if self.seed is not None:
            order = spread_permutation(count, self.seed, epoch)
            # Each turn begins at another stream, or a stream would keep to one part of the data.
            shifts = (random_words(turns, self.seed, epoch) % self.streams).astype(np.int64)
            streams = (streams + shifts) % self.streams
        by_stream = order[np.argsort(streams, kind="stable")]
        ends = np.cumsum(np.bincount(streams, minlength=self.streams))
        blocks = np.split(by_stream, ends[:-1])
        sizes = np.diff(self._blocks)
        return blocks, [int(sizes[of_stream].sum()) for of_stream in blocks]

    def _apportion(self, epoch: int, index: int) -> np.ndarray:
        """Return how many rows each stream has given before one of an epoch's windows.

        Each takes its share of what the streams before it have left. Unlike rounding each share
        by itself, this adds up, and never falls from one window to the next.
        """
        wanted = self._position(index)
        rows = self.rows
        given = []
        for length in self._streams_of(epoch)[1]:
            given.append(wanted * length // rows)
            wanted -= given[-1]
            rows -= length
        return np.array(given)
