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
STREAMS_BYTES = 5 * 2**28  # wide files get fewer streams, which decode their columns in parallel
MAX_STREAMS = 1024  # at any batch size

MAX_FETCHES = 32  # parts that a worker has being decoded, or on their way, at once
WINDOWS_AHEAD = 2  # that are decoded while one is being used
BATCHES_HELD = 12  # collated ahead, or in the pipeline
POINTER_BYTES = 56  # for each record of a window: its offset, and its pointers in three orders
COLUMN_BYTES = 2**20  # what Parquet's reader holds of a column: a page and a dictionary


def record_bytes(encoder: Encoder, bag_lengths: Mapping[str, float]) -> float:
    """Return the mean size of a record, given the mean number of ids of each feature."""
    layout = encoder.layout
    size = float(layout.header_bytes)
    for (name, feature, _), slot in zip(encoder.features, layout.of_kind("bags"), strict=True):
        size += bag_lengths[name] * (slot.values.byte_width + 4 * feature.is_weighted)
    return size


@dataclass(frozen=True)
class WindowShape:
    """The windows and streams for samples of some size."""

    batch_size: int  # of the global batch
    record_bytes: float
    columns: int

    @classmethod
    def of(cls, encoder: Encoder, batch_size: int, bag_lengths: Mapping[str, float]) -> Self:
        return cls(batch_size, record_bytes(encoder, bag_lengths), len(encoder.names))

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

    def memory(self, workers: int, *, is_remote: bool, in_order: bool) -> int:
        """Return the most RAM that one worker's loader of training data takes."""
        sample_bytes = self.record_bytes + POINTER_BYTES
        # A worker holds its share of each window or, if there is one stream, all of it. Shuffled
        # data has one only if it is small.
        lone_rows = self.steps(1) * self.batch_size if in_order else self._window_rows
        rows = max(self.steps(self.streams) * self.batch_size / workers, lone_rows)
        windows = (WINDOWS_AHEAD + 1) * rows * sample_bytes
        batches = BATCHES_HELD * self.batch_size / workers * self.record_bytes
        stream = self._stream_bytes + HELD_BYTES * is_remote
        streams = 1 if in_order else -(-self.streams // workers)
        raw_pieces = max(min(streams, MAX_FETCHES), MAX_ENCODING_THREADS) * PIECE_BYTES
        return int(windows + batches + max(streams, FILES_AHEAD + 1) * stream + raw_pieces)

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
