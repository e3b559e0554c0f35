"""Sizes the loader's work in bytes: its windows and streams, and the memory that they take.

A window is the samples of some consecutive steps, which are decoded and shuffled together. Streams
fill it side by side. Both follow from the data and the batch size alone, and never from the
machines, since they decide the order of the samples.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from trainer.data.loader.prefetch import FILES_AHEAD, MAX_ENCODING_THREADS
from trainer.data.sources.parquet import PIECE_BYTES
from trainer.data.sources.parquet_ranges import HELD_BYTES
from trainer.data.transforms.encoder import Encoder

# These hold for each `SCALE_BATCH` samples of the global batch, which is how workers are added.
SCALE_BATCH = 16_384
WINDOW_BYTES = 2**27
WINDOW_ROWS = 2**20
STREAMS = 16
STREAMS_BYTES = 5 * 2**29  # wide files get fewer streams, which decode their columns in parallel
MAX_STREAMS = 1024  # at any batch size

MAX_FETCHES = 32  # parts that a worker has being decoded, or on their way, at once
WINDOWS_AHEAD = 4  # that are decoded while one is being used; a piece may last for as many
COLLATED_BYTES = 2**25  # of the records that one thread collates at once, unless a batch has more
MAX_COLLATED_BATCHES = 12
MAX_COLLATING_THREADS = 8
BATCHES_HELD = 12  # in the pipeline
POINTER_BYTES = 56  # for each record of a window: its offset, and its pointers in three orders
COLUMN_BYTES = 2**21  # what Parquet's reader holds of a column: a page and a dictionary
EPOCHS_HELD = 2 * (WINDOWS_AHEAD + 1)  # at most, raw or as records, where a window is a whole epoch
ALLOCATOR_FACTOR = 1.5  # the allocators keep freed memory for each thread


def record_bytes(encoder: Encoder, bag_lengths: Mapping[str, float]) -> float:
    """Return a record's mean size without texts and `Carried` lists, given the mean bags."""
    layout = encoder.layout
    size = float(layout.header_bytes)
    for (name, feature, _), slot in zip(encoder.features, layout.of_kind("bags"), strict=False):
        size += bag_lengths[name] * (slot.values.byte_width + 4 * feature.is_weighted)
    return size


@dataclass(frozen=True)
class WindowShape:
    """The windows and streams for samples of some size."""

    batch_size: int  # of the global batch
    record_bytes: float
    columns: int

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        batch_size: int,
        bag_lengths: Mapping[str, float],
        text_bytes: float = 0,
    ) -> Self:
        return cls(batch_size, record_bytes(encoder, bag_lengths) + text_bytes, len(encoder.names))

    @property
    def streams(self) -> int:
        """The most streams. Data of fewer blocks has one for each."""
        at_scale_one = min(STREAMS, max(STREAMS_BYTES // self._stream_bytes, 1))
        return min(self._scale * at_scale_one, MAX_STREAMS)

    def steps(self, streams: int) -> int:
        """Return the steps in a window of so many streams. It has one, however large that is."""
        rows = min(self._scale, streams) * self._window_rows
        return max(rows // self.batch_size, 1)

    def holds(self, rows: int) -> bool:
        """Return whether so many rows fit in the window of a single stream."""
        return rows <= self.steps(1) * self.batch_size

    def memory(self, workers: int, rows: int | None, *, is_remote: bool, in_order: bool) -> int:
        """Return the most RAM that one worker's loader takes, for so many `rows` if known."""
        # A worker holds its share of each window or, if there is one stream, all of it. Shuffled
        # data has one only if it is small.
        lone_rows = self.steps(1) * self.batch_size if in_order else self._window_rows
        window_rows = max(self.steps(self.streams) * self.batch_size / workers, lone_rows)
        batch_bytes = self.batch_size / workers * self.record_bytes
        collated = min(max(COLLATED_BYTES, batch_bytes), MAX_COLLATED_BATCHES * batch_bytes)
        collating = MAX_COLLATING_THREADS * collated  # as records, and again as batches
        batches = BATCHES_HELD * batch_bytes + collating
        windows = (WINDOWS_AHEAD + 1) * window_rows * (self.record_bytes + POINTER_BYTES)
        stream = self._stream_bytes + HELD_BYTES * is_remote
        streams = 1 if in_order else -(-self.streams // workers)
        raw_pieces = max(min(streams, MAX_FETCHES), MAX_ENCODING_THREADS) * PIECE_BYTES
        decoding = windows + collating + max(streams, FILES_AHEAD + 1) * stream + raw_pieces
        if rows is not None:
            decoding = min(decoding, EPOCHS_HELD * rows * (self.record_bytes + POINTER_BYTES))
        return int(ALLOCATOR_FACTOR * (decoding + batches))

    @property
    def _window_rows(self) -> int:
        return min(WINDOW_ROWS, int(WINDOW_BYTES / self.record_bytes))

    @property
    def _scale(self) -> int:
        return max(self.batch_size // SCALE_BATCH, 1)

    @property
    def _stream_bytes(self) -> int:
        """A stream holds its columns' pages, and what is left of a piece's records."""
        return self.columns * COLUMN_BYTES + PIECE_BYTES
