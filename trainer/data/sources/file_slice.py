"""Consecutive samples of a file that can be read from any row."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import pyarrow as pa

from trainer.data.transforms.encoder import Encoder, Piece


@dataclass(frozen=True)
class FileSlice(ABC):
    path: str
    rows: int
    _: KW_ONLY
    first: int = 0  # the file's row that it starts at
    skipped: int = 0  # misshapen rows of the file that it is a copy of

    def part(self, start: int, stop: int) -> Self:
        """Return its rows [start, stop), as far as it has them."""
        return replace(self, first=self.first + start, rows=min(stop, self.rows) - start)

    def read(self, encoder: Encoder, threaded: bool = False) -> Iterator[pa.RecordBatch]:
        return (encode() for encode in self.pieces(encoder, threaded))

    @abstractmethod
    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]: ...
