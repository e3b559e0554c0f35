"""The files of a split, as one sequence of samples with random access."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from trainer.data.loader.prefetch import prefetch
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder

PROBE_THREADS = 8  # they mostly wait, if the data is in an object store


class Dataset:
    """Consecutive samples from several files, which can be read from any row."""

    def __init__(self, sources: Iterable[FileSlice]) -> None:
        self.sources = list(sources)
        self._starts = [0, *accumulate(source.rows for source in self.sources)]
        self.rows = self._starts[-1]

    def blocks(self) -> np.ndarray:
        """Return the first row of each block, and then the number of rows."""
        starts = [
            base + np.maximum(source.block_starts() - source.first, 0)
            for base, source in zip(self._starts, self.sources, strict=False)
            if source.rows
        ]
        return np.concatenate([*starts, [self.rows]])

    def read(
        self, encoder: Encoder, start: int, stop: int, threaded: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """Yield samples [start, stop)."""
        for source in self.between(start, stop):
            yield from source.read(encoder, threaded)

    def read_short(self, encoder: Encoder, ranges: Iterable[range]) -> list[pa.RecordBatch]:
        """Return the samples of each of some short ranges, which are read side by side."""

        def read(rows: range) -> pa.RecordBatch:
            return pa.concat_batches(list(self.read(encoder, rows.start, rows.stop)))

        return list(prefetch((partial(read, rows) for rows in ranges), "probe", PROBE_THREADS))

    def between(self, start: int, stop: int) -> Iterator[FileSlice]:
        """Yield the slices of files that make up samples [start, stop)."""
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            base = self._starts[index]
            part = self.sources[index].part(start - base, stop - base)
            yield part
            start += part.rows


def unseekable(files: dict[str, list[UserFile]]) -> list[UserFile]:
    """List, once each, the files that need converting before they can be read from any row."""
    distinct = {file.path: file for split in files.values() for file in split}
    return [
        file
        for file in distinct.values()
        if not (isinstance(file, ParquetSource) and file.seekable)
    ]


def assemble(
    files: dict[str, list[UserFile]], converted: Mapping[str, Sequence[FileSlice]]
) -> dict[str, Dataset]:
    """Make each split's data set, given the converted form of each unseekable file's path."""
    as_is = {f.path: [f] for split in files.values() for f in split if isinstance(f, ParquetSource)}
    sources = {**as_is, **converted}
    return {
        split: Dataset(source for file in listed for source in sources[file.path])
        for split, listed in files.items()
    }
