"""The files of a split, as one sequence of samples."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pyarrow as pa

from trainer.data import parquet, text
from trainer.data.config import SPLITS, DataConfig
from trainer.data.encoder import Encoder
from trainer.data.files import expand, is_parquet
from trainer.data.parquet import Source
from trainer.data.text import TextFile
from trainer.errors import UserError

File = Source | TextFile


class Dataset:
    def __init__(self, sources: Iterable[Source]) -> None:
        self.sources = list(sources)
        self._starts = [0, *accumulate(source.rows for source in self.sources)]
        self.rows = self._starts[-1]

    def read(self, encoder: Encoder, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Yield samples [start, stop)."""
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            base, end = self._starts[index], min(stop, self._starts[index + 1])
            yield from self.sources[index].read(encoder, start - base, end - base)
            start = end


def find_files(data: DataConfig, encoder: Encoder) -> dict[str, list[File]]:
    """List each split's files that hold rows, having checked their columns and first rows."""

    def inspect(path: str) -> File | None:
        if not is_parquet(path, data.format):
            return text.inspect(path, data.format, encoder)
        source = parquet.inspect(path, encoder)
        return source if source.rows else None

    found = {}
    with ThreadPoolExecutor(8) as pool:
        for split in SPLITS:
            if entries := getattr(data, split):
                files = pool.map(inspect, expand(entries, f"data.{split}"))
                found[split] = [file for file in files if file]
                if not found[split]:
                    raise UserError(f"data.{split} is empty: {', '.join(entries)} has no rows.")
    return found
