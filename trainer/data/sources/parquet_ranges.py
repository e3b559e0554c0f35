"""Reads row groups of a Parquet object in a few large requests, and with bounded memory.

pyarrow's own pre-buffering would hold all the groups that are asked for, however large.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.io.object_file import ObjectFile

REQUEST_BYTES = 2**25  # small row groups are fetched together, in requests of up to this size
HELD_BYTES = 2**27  # a larger row group is not held whole, but streamed
HOLE_BYTES = 2**18  # downloading a gap of up to this size costs less than another request
BUFFER_BYTES = 2**16  # without a buffer, pyarrow would ask for each column whole
# A row group of more than PEEK_BYTES is streamed too, if at most this share of its rows is wanted.
PEEK_SHARE = 1 / 8
PEEK_BYTES = 2**23


@dataclass
class _Fetch:
    """Consecutive row groups that are downloaded together."""

    groups: list[int] = field(default_factory=list)
    chunks: list[range] = field(default_factory=list)  # the wanted column chunks' byte ranges
    cost: int = 0  # the chunks' bytes, plus each gap between them up to HOLE_BYTES


def fetched_batches(
    file: ObjectFile,
    footer: pq.FileMetaData,
    groups: range,
    columns: list[str],
    coded: list[str],
    rows: int,
    batch_rows: int,
    threaded: bool,
) -> Iterator[pa.RecordBatch]:
    """Yield these row groups' `columns` in batches, and the `coded` ones as dictionaries.

    The caller will take only the first `rows`.
    """
    for fetch in _fetches(footer, groups, columns):
        size = sum(map(len, fetch.chunks))
        stored_rows = sum(footer.row_group(group).num_rows for group in fetch.groups)
        share = min(rows / max(stored_rows, 1), 1)
        is_peek = len(fetch.groups) == 1 and share <= PEEK_SHARE and size > PEEK_BYTES
        if size > HELD_BYTES or is_peek:
            buffer = BUFFER_BYTES
            # A block is held until all of it has been read, so a window may take twice its size.
            file.hold(fetch.chunks, min(share, HELD_BYTES / 2 / size))
        else:
            buffer = 0  # unbuffered reads are views of the bytes that are held
            file.hold(_coalesced(fetch.chunks))
        handle = pa.PythonFile(file, "r")
        reader = pq.ParquetFile(
            handle, metadata=footer, read_dictionary=coded, buffer_size=buffer, pre_buffer=False
        )
        yield from reader.iter_batches(batch_rows, fetch.groups, columns, use_threads=threaded)
        rows -= stored_rows


def chunks_of(group: pq.RowGroupMetaData, columns: list[str]) -> Iterator[pq.ColumnChunkMetaData]:
    """Yield the chunks of these columns. A nested one has a chunk for each leaf."""
    names = set(columns)
    prefixes = tuple(f"{name}." for name in columns)
    for chunk in map(group.column, range(group.num_columns)):
        path = chunk.path_in_schema
        if path in names or path.startswith(prefixes):
            yield chunk


def _fetches(footer: pq.FileMetaData, groups: range, columns: list[str]) -> Iterator[_Fetch]:
    """Gather row groups into fetches of up to REQUEST_BYTES. A larger group gets its own."""
    fetch = _Fetch()
    end = 0
    for group in groups:
        chunks = list(map(_byte_range, chunks_of(footer.row_group(group), columns)))
        cost = 0
        for chunk in chunks:
            cost += len(chunk) + min(abs(chunk.start - end), HOLE_BYTES)
            end = chunk.stop
        if fetch.groups and fetch.cost + cost > REQUEST_BYTES:
            yield fetch
            fetch = _Fetch()
        fetch.groups.append(group)
        fetch.chunks += chunks
        fetch.cost += cost
    yield fetch


def _byte_range(chunk: pq.ColumnChunkMetaData) -> range:
    # Some writers give 0 for a page that is not there.
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return range(start, start + chunk.total_compressed_size)


def _coalesced(chunks: Iterable[range]) -> list[range]:
    """Join byte ranges that lie close together into requests."""
    requests: list[range] = []
    for chunk in sorted(filter(None, chunks), key=lambda chunk: chunk.start):
        if (
            requests
            and chunk.start - requests[-1].stop <= HOLE_BYTES
            and chunk.stop - requests[-1].start <= REQUEST_BYTES
        ):
            requests[-1] = range(requests[-1].start, max(requests[-1].stop, chunk.stop))
        else:
            requests.append(chunk)
    return requests
