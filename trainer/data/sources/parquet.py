"""Parquet files as sources of samples that can be read from any row.

A reader starts at the row group that holds its first row, and decodes only the encoder's columns.
It hands the rows on in pieces, which other threads may encode.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.discovery.listing import Listed
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.parquet_ranges import chunks_of, fetched_batches
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.data.transforms.structs import column_names
from trainer.io.object_file import ObjectFile, opened_for
from trainer.io.version import Version

PIECE_ROWS = 8192
LONG_PIECE_ROWS = 2**17
PIECE_BYTES = 2**25
DICTIONARY_BYTES = 2**18  # as stored
MIN_BLOCK_ROWS = 2**15  # smaller row groups are read together
REMEMBERED_FOOTERS = 32  # of files that are read a block at a time
# A row is reached by decoding its row group from the start, which is too slow in a larger one.
MAX_SEEKABLE_GROUP_ROWS = 2**22

_Chunks = list[list[pq.ColumnChunkMetaData]]  # those that are read, of each row group


@dataclass(frozen=True)
class ParquetSource(FileSlice, UserFile):
    """Consecutive rows of a Parquet file."""

    # False if a row group is too large, or `data.where` leaves rows out. Training then converts it.
    seekable: bool = True
    # Its statistics showed no bad value when it was inspected, so `check_footer` has no work.
    looks_sound: bool = field(default=False, repr=False, compare=False)
    # All its rows fit in a short piece, so that its column chunks need not be looked at again.
    is_one_piece: bool = field(default=False, repr=False, compare=False)
    starts: tuple[int, ...] = field(default=(0,), repr=False)  # of the whole file's blocks
    # The row groups in which the first label has one value, by their statistics.
    one_class_rows: tuple[range, ...] = field(default=(), repr=False)

    def beginning(self, rows: int) -> Self:
        return self.part(0, rows)

    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]:
        """If `threaded`, each piece's columns are decoded in parallel."""
        return self.unchanged(self._pieces(encoder, threaded, [range(self.rows)]))

    def read_ranges(self, encoder: Encoder, wanted: Sequence[range]) -> Iterator[pa.RecordBatch]:
        return (encode() for encode in self.unchanged(self._pieces(encoder, False, wanted)))

    def block_starts(self) -> np.ndarray:
        first = bisect_right(self.starts, self.first) - 1
        return np.array(self.starts[first : bisect_left(self.starts, self.first + self.rows)])

    def stored_schema(self) -> pa.Schema:
        with open_parquet(self.path) as file:
            return file.schema_arrow

    def check_footer(self, encoder: Encoder) -> None:
        """Refuse the bad labels and direct ids that the statistics of its row groups show."""
        if self.looks_sound:
            return
        with open_parquet(self.path) as file:
            suspects = self._suspect_rows(file, encoder)
        for rows in suspects:  # reading them raises the error that names the row
            deque(self.part(rows.start, rows.stop).read(encoder), maxlen=0)

    def _suspect_rows(self, file: pq.ParquetFile, encoder: Encoder) -> list[range]:
        """Return the rows of each row group whose statistics suggest a bad label or direct id."""
        names = encoder.as_written(self._locate(file.schema_arrow.names, encoder))
        starts = _group_starts(file)
        formats = {x: encoder.format_of(x) for x in encoder.labels if x in names}
        labels = {names[x]: format.bounds(x in self.signed_labels) for x, format in formats.items()}
        required = {names[x] for x, format in formats.items() if not format.is_optional}
        direct_ids = {
            names[column]: (0, table.rows - 1)
            for name, feature, table in encoder.features
            if table.rows and table.ids == "direct" and feature.padding_id is None
            if not feature.bucket_count and (column := feature.column_or(name)) in names
        }
        return [
            range(starts[index], starts[index + 1])
            for index, group in enumerate(_row_groups(file))
            if _is_suspect(group, required, direct_ids | labels)
        ]

    def _locate(self, stored: list[str], encoder: Encoder) -> dict[str, str]:
        header = [*stored, *(name for name, _ in self.constants)]
        return encoder.locate(header, self.path)

    def _pieces(self, encoder: Encoder, threaded: bool, wanted: Sequence[range]) -> Iterator[Piece]:
        """Yield the pieces of these rising ranges of the slice's rows, in one pass."""
        has_blocks = self.version and len(self.starts) > 1
        footer = _footer(self.path, self.version) if has_blocks else None
        with opened_for("exact", self.path) as (handle, remote):
            file = _parquet_file(handle, remote, footer)
            if remote:
                remote.watch(self.version)  # the check after the first rows covers the footer too
            footer = file.metadata
            stored = file.schema_arrow.names
            names = self._locate(stored, encoder)
            starts = _group_starts(file)
            used = set(names.values())
            columns = [name for name in stored if name in used]
            stop = self.first + wanted[-1].stop
            first_group = bisect_right(starts, self.first + wanted[0].start) - 1
            groups = range(first_group, bisect_left(starts, stop))
            size = PIECE_ROWS
            coded = []
            if not self.is_one_piece:
                chunks = [list(chunks_of(footer.row_group(group), columns)) for group in groups]
                size = _piece_rows(np.diff(starts[groups.start : groups.stop + 1]), chunks, encoder)
                own = (feature.column_or(name) for name, feature, _ in encoder.features)
                ids = {names[name] for name in own if encoder.packs and name in names}
                coded = _with_small_dictionaries(chunks, ids)
            row = starts[groups.start]  # in the file, of the next piece's first row
            if remote:
                batches = fetched_batches(
                    remote, footer, groups, columns, coded, stop - row, size, threaded
                )
            else:
                file = _parquet_file(handle, remote, footer, coded) if coded else file
                batches = file.iter_batches(size, list(groups), columns, use_threads=threaded)
            for piece in batches:
                for rows in wanted:
                    first = max(self.first + rows.start, row)
                    last = min(self.first + rows.stop, row + len(piece))
                    if first < last:
                        is_whole = last - first == len(piece)  # slicing goes through every column
                        raw = piece if is_whole else piece.slice(first - row, last - first)
                        yield partial(self.encode, raw, encoder, names, first)
                row += len(piece)
                if row >= stop:
                    return


def inspect(listed: Listed, encoder: Encoder) -> ParquetSource | None:
    """Check that a file has the encoder's columns, and return it. None if it has no rows."""
    with open_parquet(listed.path) as file:
        if file.metadata.num_rows == 0:
            return None
        starts = _group_starts(file)
        seekable = max(group.num_rows for group in _row_groups(file)) <= MAX_SEEKABLE_GROUP_ROWS
        constants = listed.constants(column_names(file.schema_arrow))
        source = ParquetSource(
            listed.path, starts[-1], seekable and not encoder.filters, constants=constants
        )
        encoder.check_columns(source.with_constants(file.schema_arrow), listed.path)
        block_starts = [0]
        for start in starts:
            if block_starts[-1] + MIN_BLOCK_ROWS <= start < starts[-1]:
                block_starts.append(start)
        names = encoder.as_written(source._locate(file.schema_arrow.names, encoder))
        label = names.get(encoder.labels[0]) if encoder.labels else None
        return replace(
            source,
            looks_sound=not source._suspect_rows(file, encoder),
            is_one_piece=_is_one_piece(file),
            starts=tuple(block_starts),
            one_class_rows=tuple(_constant_groups(file, label)),
        )


def _constant_groups(file: pq.ParquetFile, column: str | None) -> Iterator[range]:
    """Yield the rows of each row group whose statistics show one value in a column."""
    paths = [leaf.path for leaf in file.schema]
    if column in paths:
        for group, (start, stop) in zip(
            _row_groups(file), pairwise(_group_starts(file)), strict=True
        ):
            statistics = group.column(paths.index(column)).statistics
            if statistics and statistics.has_min_max and statistics.min == statistics.max:
                yield range(start, stop)


def _is_suspect(
    group: pq.RowGroupMetaData, labels: Container[str], bounds: Mapping[str, tuple[float, float]]
) -> bool:
    """Return whether a label has nulls, or a column has values outside its inclusive bounds."""
    for column in map(group.column, range(group.num_columns)):
        name = column.path_in_schema.partition(".list.")[0]
        if name not in bounds or (statistics := column.statistics) is None:
            continue
        if name in labels and statistics.null_count:
            return True
        least, greatest = bounds[name]
        low = statistics.min
        high = statistics.max
        if isinstance(low, int | float) and (low < least or high > greatest):
            return True
    return False


@contextmanager
def open_parquet(path: str, version: Version | None = None) -> Iterator[pq.ParquetFile]:
    """Open a file on a disk or in an object store. An object must be of this `version`."""
    with opened_for("exact", path, version) as (handle, remote):
        yield _parquet_file(handle, remote)


@lru_cache(REMEMBERED_FOOTERS)
def _footer(path: str, version: Version) -> pq.FileMetaData:
    """Read a footer once, as it can take longer than one of its many blocks."""
    with open_parquet(path, version) as file:
        return file.metadata


def _parquet_file(
    handle: pa.NativeFile,
    remote: ObjectFile | None,
    footer: pq.FileMetaData | None = None,
    coded: list[str] | None = None,
) -> pq.ParquetFile:
    # Buffered reads keep memory at a page for each column, however large a row group is.
    buffer = 2**22 if remote else 2**18
    return pq.ParquetFile(
        handle, metadata=footer, read_dictionary=coded, buffer_size=buffer, pre_buffer=False
    )


def _row_groups(file: pq.ParquetFile) -> Iterator[pq.RowGroupMetaData]:
    return map(file.metadata.row_group, range(file.num_row_groups))


def _group_starts(file: pq.ParquetFile) -> list[int]:
    """Return each row group's first row, followed by the file's length."""
    return [0, *accumulate(group.num_rows for group in _row_groups(file))]


def _piece_rows(group_rows: Iterable[int], chunks: _Chunks, encoder: Encoder) -> int:
    """Return the rows of a piece, few enough for its bytes in the widest row group."""
    # A piece of records takes the GIL equally often whatever its size, so they are longer. But the
    # footer does not tell how long a text of many ids is once its dictionary is decoded.
    has_joined_ids = any(feature.list_separator for _, feature, _ in encoder.features)
    rows = LONG_PIECE_ROWS if encoder.packs and not has_joined_ids else PIECE_ROWS
    for count, group in zip(group_rows, chunks, strict=True):
        size = _decoded_bytes(group)
        if size > PIECE_BYTES:
            rows = min(rows, max(PIECE_BYTES * int(count) // size, 1))
    return rows


def _is_one_piece(file: pq.ParquetFile) -> bool:
    chunks = (group.column(n) for group in _row_groups(file) for n in range(group.num_columns))
    return file.metadata.num_rows <= PIECE_ROWS and _decoded_bytes(chunks) <= PIECE_BYTES


def _decoded_bytes(chunks: Iterable[pq.ColumnChunkMetaData]) -> int:
    return sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)


def _with_small_dictionaries(chunks: _Chunks, columns: set[str]) -> list[str]:
    """Return those columns of text that are best read as a dictionary and indices into it.

    Each text is then hashed once for each piece, and not each time that it occurs. A writer gives
    up on a large dictionary, and pyarrow would have to build one from the plain values after that.
    """

    def is_coded(chunk: pq.ColumnChunkMetaData) -> bool:
        if chunk.physical_type != "BYTE_ARRAY" or not chunk.dictionary_page_offset:
            return False
        is_small = chunk.data_page_offset - chunk.dictionary_page_offset <= DICTIONARY_BYTES
        return bool(is_small and chunk.total_uncompressed_size <= 2**20 + 3 * chunk.num_values)

    for group in chunks:
        columns &= {chunk.path_in_schema for chunk in group if is_coded(chunk)}
    return sorted(columns)
