"""Puts users' files into the cache, from where their samples are read fast, and from any row.

A sequential file, such as CSV, is converted before training, since shuffling and resuming need
random access. Parquet has that already, and is cached as it is read, if the user keeps a cache.
Under `data.where` it is converted too, as its footer no longer tells where a sample lies.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from trainer.data.jobs import Runner
from trainer.data.loader.prefetch import samples_of
from trainer.data.sources.arrow_cache import Converted, name_for, written
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.csv import TextFile
from trainer.data.sources.text.csv_checks import BadRowHandler
from trainer.data.sources.text.parts import SplitError
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.io.folder import Folder

# A cached block is read from its start, so its groups can be large, which makes them cheaper.
BLOCK_GROUP_BYTES = 2**24
PART_ROWS = 2**20  # of Parquet that is filtered, for one job


def convert_all(
    files: Sequence[UserFile], encoder: Encoder, cache: str, run: Runner
) -> dict[str, list[Converted]]:
    """Return each file's cached samples by its path, making them first if need be.

    Large text is converted in parts, side by side. If that fails for a file, it is converted from
    its start, which can follow a quote over any number of lines and count the rows for a message.
    """
    parts = [part for file in files for part in _parts(file, encoder, cache)]
    results = run([partial(_convert_part, part, encoder, cache) for part in parts])
    converted: dict[str, list[Converted]] = {file.path: [] for file in files}
    failed = set()
    for part, result in zip(parts, results, strict=True):
        if result:
            converted[part.path].append(result)
        else:
            failed.add(part.path)
    whole = [file for file in files if file.path in failed]
    results = run([partial(convert, file, encoder, cache) for file in whole])
    return converted | {file.path: [result] for file, result in zip(whole, results, strict=True)}


def convert(file: UserFile, encoder: Encoder, cache: str, threaded: bool) -> Converted:
    """Return the cached samples of a file or a part of one, making them first if need be."""
    folder = Folder(cache)
    encoder = encoder.packing()
    name = name_for(encoder, file)
    if not folder.has(name):
        bad_rows = BadRowHandler(isinstance(file, TextFile) and file.skips_bad_rows)
        if isinstance(file, TextFile):
            pieces = file.pieces(encoder, threaded, bad_rows)
        else:
            pieces = file.pieces(encoder, threaded)
        samples = samples_of(pieces, threaded)
        deque(written(folder, name, samples, threaded, skipped=lambda: bad_rows.skipped), maxlen=0)
    return Converted.open(folder.path(name), encoder)


def _parts(file: UserFile, encoder: Encoder, cache: str) -> Sequence[UserFile]:
    if isinstance(file, ParquetSource):
        blocks = np.append(file.block_starts(), file.rows)
        cuts = np.union1d(blocks[blocks.searchsorted(range(0, file.rows, PART_ROWS))], [file.rows])
        # Without a filter it is converted for its large row groups, and keeps its samples' order.
        return [file.part(*x) for x in pairwise(cuts.tolist())] if encoder.filters else [file]
    parts = file.parts()
    has_failed_before = len(parts) > 1 and Folder(cache).has(name_for(encoder, file))
    return [file] if has_failed_before else parts


def _convert_part(part: UserFile, encoder: Encoder, cache: str, threaded: bool) -> Converted | None:
    try:
        return convert(part, encoder, cache, threaded)
    except SplitError:
        return None


@dataclass(frozen=True)
class CachedBlock(FileSlice):
    """Rows of one block of Parquet, which goes into the cache when it is first read in full."""

    block: FileSlice
    cache: str

    def block_starts(self) -> np.ndarray:
        return np.zeros(1, np.int64)

    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]:
        folder = Folder(self.cache)
        name = name_for(encoder, self.block)
        stop = self.first + self.rows
        if folder.has(name):
            cached = Converted.open(folder.path(name), encoder)
            yield from cached.part(self.first, stop).pieces(encoder)
        elif self.rows < self.block.rows:
            yield from self.block.part(self.first, stop).pieces(encoder, threaded)
        else:
            samples = samples_of(self.block.pieces(encoder, threaded), threaded)
            groups = written(folder, name, samples, threaded, BLOCK_GROUP_BYTES)
            yield from (group.slice for group in groups)
