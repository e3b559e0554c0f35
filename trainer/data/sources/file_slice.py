"""The interface of files with random access, from which a `Dataset` is made."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa

from trainer.data.transforms.encoder import Encoder, Piece


@dataclass(frozen=True)
class FileSlice(ABC):
    """Rows [first, first + rows) of a file that can be read from any row: Parquet, or a cache."""

    path: str
    rows: int
    _: KW_ONLY
    first: int = 0  # the file's row that it starts at
    skipped: int = 0  # the bad rows that were left out when the file was converted

    def part(self, start: int, stop: int) -> Self:
        """Return rows [start, stop) of this slice. `stop` may lie past its end."""
        return replace(self, first=self.first + start, rows=min(stop, self.rows) - start)

    def blocks(self) -> list[Self]:
        """Cut the slice at its `block_starts`."""
        bounds = [0, *(self.block_starts()[1:] - self.first).tolist(), self.rows]
        return [self.part(start, stop) for start, stop in pairwise(bounds)]

    @abstractmethod
    def block_starts(self) -> np.ndarray:
        """Return the file's rows at which the slice's blocks begin, the first perhaps before it.

        Reading can begin there without decoding any earlier row.
        """

    def read(self, encoder: Encoder, threaded: bool = False) -> Iterator[pa.RecordBatch]:
        return (encode() for encode in self.pieces(encoder, threaded))

    def read_ranges(self, encoder: Encoder, wanted: Sequence[range]) -> Iterator[pa.RecordBatch]:
        """Yield the samples of some rising ranges of its rows, which are near each other."""
        for rows in wanted:
            yield from self.part(rows.start, rows.stop).read(encoder)

    @abstractmethod
    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]:
        """Yield the slice's rows in pieces, which any thread may turn into samples."""
