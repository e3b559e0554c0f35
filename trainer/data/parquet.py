"""Parquet files as sources of samples that can be read from any row."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.encoder import Encoder
from trainer.data.files import locate, reading

PIECE_ROWS = 8192


@dataclass(frozen=True)
class Source:
    path: str
    rows: int
    encoded: bool = False  # a cached copy that holds samples, not a user's columns

    def read(self, encoder: Encoder, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Yield the samples of rows [start, stop), a small piece at a time."""
        with _open(self.path) as file:
            if self.encoded:
                for _, piece in _pieces(file, encoder.schema.names, start, stop):
                    yield pa.record_batch(piece.columns, schema=encoder.schema)
                return
            names = encoder.locate(file.schema_arrow.names, self.path)
            for row, piece in _pieces(file, list(dict.fromkeys(names.values())), start, stop):
                yield encoder.encode(piece, names, self.path, row)


def inspect(path: str, encoder: Encoder) -> Source:
    """Count a file's rows, and refuse at once the faults that its footer gives away."""
    with _open(path) as file:
        source = Source(path, file.metadata.num_rows)
        if source.rows == 0:
            return source
        names = encoder.locate(file.schema_arrow.names, path)
        highest = {names[name]: t.rows - 1 for name, _, t in encoder.features if t.ids == "direct"}
        label = names[encoder.label]
        suspects = [
            (start, start + group.num_rows)
            for _, start, group in _row_groups(file)
            if _suspect(group, label, highest | {label: 1})
        ]
    # Reading the rows raises the error that names the row. The first row checks the types.
    for start, stop in [(0, 1), *suspects[:1]]:
        for _ in source.read(encoder, start, stop):
            pass
    return source


def _suspect(group: pq.RowGroupMetaData, label: str, highest: dict[str, int]) -> bool:
    for column in map(group.column, range(group.num_columns)):
        name = column.path_in_schema.partition(".list.")[0]
        if name not in highest or (statistics := column.statistics) is None:
            continue
        if name == label and statistics.null_count:
            return True
        low, high = statistics.min, statistics.max
        if isinstance(low, int | float) and (low < 0 or high > highest[name]):
            return True
    return False


@contextmanager
def _open(path: str) -> Iterator[pq.ParquetFile]:
    with reading(path):
        system, inner = locate(path)
        # Buffered reads keep memory at a page for each column, however large a row group is.
        with system.open_input_file(inner) as handle:
            yield pq.ParquetFile(handle, buffer_size=2**18, pre_buffer=False)


def _row_groups(file: pq.ParquetFile) -> Iterator[tuple[int, int, pq.RowGroupMetaData]]:
    start, metadata = 0, file.metadata
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        yield index, start, group
        start += group.num_rows


def _pieces(
    file: pq.ParquetFile, columns: list[str], start: int, stop: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield rows [start, stop) in pieces, each with the number of its first row."""
    for index, row, group in _row_groups(file):
        if row + group.num_rows <= start:
            continue
        for piece in file.iter_batches(PIECE_ROWS, [index], columns, use_threads=False):
            first, last = max(start, row), min(stop, row + len(piece))
            if first < last:
                yield first, piece.slice(first - row, last - first)
            row += len(piece)
            if row >= stop:
                return
