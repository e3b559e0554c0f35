"""The files of a split, as one sequence of samples."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

import pyarrow as pa

from trainer.data import parquet, text
from trainer.data.config import SPLITS, DataConfig
from trainer.data.encoder import Encoder
from trainer.data.files import expand, is_parquet
from trainer.data.parquet import Source
from trainer.data.span import Span
from trainer.data.text import TextFile
from trainer.errors import UserError

File = Source | TextFile


class Dataset:
    def __init__(self, sources: Iterable[Span]) -> None:
        self.sources = list(sources)
        self._starts = [0, *accumulate(source.rows for source in self.sources)]
        self.rows = self._starts[-1]

    def read(
        self, encoder: Encoder, start: int, stop: int, threaded: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """Yield samples [start, stop)."""
        for source in self.between(start, stop):
            yield from source.read(encoder, threaded)

    def between(self, start: int, stop: int) -> Iterator[Span]:
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            base = self._starts[index]
            yield (part := self.sources[index].part(start - base, stop - base))
            start += part.rows


def inspect(path: str, declared: str | None, encoder: Encoder) -> File | None:
    """Check a file's columns. None: it has no rows."""
    if is_parquet(path, declared):
        return parquet.inspect(path, encoder)
    return text.inspect(path, declared, encoder)


def checked_files(
    entries: list[str], declared: str | None, encoder: Encoder, key: str, may_be_empty: bool = False
) -> list[File]:
    """List the files that `key` names, having checked the columns of all and the first rows."""
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(partial(inspect, declared=declared, encoder=encoder), expand(entries, key))
        files = [file for file in found if file]
    if not (any(len(x) for file in files for x in file.read(encoder)) or may_be_empty):
        raise UserError(f"{key} is empty: {', '.join(entries)} has no rows.")
    return files


def find_files(data: DataConfig, encoder: Encoder) -> dict[str, list[File]]:
    """List each split's checked files."""

    def check_targets(file: File) -> None:
        if isinstance(file, Source):  # a text file is read whole before training anyway
            deque(file.read(encoder.only_targets()), maxlen=0)

    found = {}
    with ThreadPoolExecutor(8) as pool:
        for split in SPLITS:
            if entries := getattr(data, split):
                files = checked_files(entries, data.format, encoder, f"data.{split}")
                if split != "train":  # or a bad one would be met only after hours of training
                    list(pool.map(check_targets, files))
                found[split] = files
    return found


def unseekable(files: dict[str, list[File]]) -> list[File]:
    """List, once each, the files that need converting before they can be read from any row."""
    distinct = {file.path: file for split in files.values() for file in split}
    return [file for file in distinct.values() if isinstance(file, TextFile) or not file.seekable]


def assemble(files: dict[str, list[File]], converted: dict[str, Span]) -> dict[str, Dataset]:
    """Make each split's data set, given the converted form of each unseekable file's path."""
    as_is = {f.path: f for split in files.values() for f in split if isinstance(f, Source)}
    sources = as_is | converted
    return {split: Dataset(sources[f.path] for f in listed) for split, listed in files.items()}
