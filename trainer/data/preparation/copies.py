"""Copies a data set into the cache: to shuffle it, or to part held-out rows from the others.

The loader mixes only the few blocks that its streams are in, which is not enough for ordered data.
A shuffled copy is made in bounded memory. Chunks of the data are shuffled each by itself, and
stored in small blocks. A block is then a random sample of its chunk, and the sampler fills every
window with blocks from all over the copy.

With many chunks, a window has too few blocks to take its share of each. A second pass then makes
new chunks of blocks from all over the first copy, so that a window draws on thousands of places.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from trainer.data.dataset import Dataset
from trainer.data.jobs import Runner
from trainer.data.loader.prefetch import prefetch_chain, samples_of
from trainer.data.loader.sampler import spread_permutation
from trainer.data.preparation.held_out import HeldOut
from trainer.data.records.records import RecordReader
from trainer.data.sources.arrow_cache import GROUP_BYTES, Converted, name_for, written
from trainer.data.sources.file_slice import FileSlice
from trainer.data.transforms.encoder import Encoder
from trainer.io.folder import Folder

CHUNK_BYTES = 2**26
CHUNK_ROWS = 2**20
BLOCKS_IN_CHUNK = 64  # so a window has at least as many
ONE_PASS_CHUNKS = 4  # the most; a window then has 16 blocks of each


@dataclass(frozen=True)
class Selection:
    """The rows to copy, and how."""

    shuffles: bool
    held_out: HeldOut | None = None  # None: all rows
    is_valid: bool = False  # the held-out rows, or else the others


def copied(
    dataset: Dataset,
    selection: Selection,
    encoder: Encoder,
    record_bytes: float,
    cache: str,
    run: Runner,
) -> Dataset:
    """Return the copy, making whatever of it the cache lacks."""
    chunk_rows = max(min(int(CHUNK_BYTES / record_bytes), CHUNK_ROWS), BLOCKS_IN_CHUNK)
    group_bytes = GROUP_BYTES
    if selection.shuffles:
        group_bytes = int(chunk_rows * record_bytes / BLOCKS_IN_CHUNK)

    def one_pass(source: Dataset, selection: Selection) -> Dataset:
        # A job is some whole blocks, with about a chunk's rows unless one block has more.
        blocks = source.blocks()
        cuts = blocks[np.searchsorted(blocks, np.arange(0, source.rows, chunk_rows))]
        options = selection, chunk_rows, group_bytes, encoder.packing(), cache
        jobs = [
            _Copy(tuple(source.between(start, stop)), start, *options)
            for start, stop in pairwise(np.union1d(cuts, [source.rows]).tolist())
        ]
        return Dataset(file for file in run(jobs) if file.rows)

    copy = one_pass(dataset, selection)
    if selection.shuffles and copy.rows > ONE_PASS_CHUNKS * chunk_rows:
        return one_pass(_with_blocks_spread(copy), Selection(shuffles=True))
    return copy


def _with_blocks_spread(dataset: Dataset) -> Dataset:
    """Reorder the blocks, so that any stretch of them comes evenly from the whole data set."""
    blocks = dataset.blocks().tolist()
    order = spread_permutation(len(blocks) - 1).tolist()
    return Dataset(part for n in order for part in dataset.between(blocks[n], blocks[n + 1]))


@dataclass(frozen=True)
class _Copy:
    """The job of writing one file of a copy."""

    sources: tuple[FileSlice, ...]
    start: int  # the data set's row that they begin at
    selection: Selection
    chunk_rows: int
    group_bytes: int
    encoder: Encoder
    cache: str

    def __call__(self, threaded: bool) -> Converted:
        folder = Folder(self.cache)
        origin = self.sources, self.start, self.selection, self.chunk_rows, self.group_bytes
        name = name_for(self.encoder, *origin)
        if not folder.has(name):
            samples = self._selected(threaded)
            if self.selection.shuffles:
                samples = self._shuffled(samples)
            deque(written(folder, name, samples, threaded, self.group_bytes), maxlen=0)
        return Converted.open(folder.path(name), self.encoder)

    def _selected(self, threaded: bool) -> Iterator[pa.RecordBatch]:
        held_out = self.selection.held_out
        pieces = prefetch_chain(source.pieces(self.encoder, threaded) for source in self.sources)
        row = self.start
        for samples in samples_of(pieces, threaded):
            row += len(samples)
            if held_out:
                is_held = held_out.mask(row - len(samples), row)
                samples = samples.filter(is_held == self.selection.is_valid)
            yield samples

    def _shuffled(self, pieces: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Shuffle in chunks of equal size. The copy is the same for every `run.seed`."""
        rows = sum(source.rows for source in self.sources)
        size = -(-rows // max(round(rows / self.chunk_rows), 1))
        step = self.chunk_rows // BLOCKS_IN_CHUNK
        reader = RecordReader(pieces)
        row = self.start
        while chunk := reader.read(size):
            chunk.shuffle([row])
            row += len(chunk)
            for first in range(0, len(chunk), step):
                yield pa.record_batch(
                    [chunk[first : first + step].copied()], self.encoder.schema.names
                )
