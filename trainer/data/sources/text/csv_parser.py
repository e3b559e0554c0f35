"""Splits delimited text into record batches of unparsed cells, with pyarrow's CSV reader."""

import atexit
import mmap
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

import pyarrow as pa
import pyarrow.csv as arrow_csv
import torch

from trainer.data.loader.prefetch import cores, prefetch
from trainer.data.sources.text.csv_checks import BadRowHandler
from trainer.data.sources.text.csv_dialect import Dialect
from trainer.data.sources.text.decoding import MAX_LINE_BYTES

BLOCK_BYTES = MAX_LINE_BYTES
CHUNK_BYTES = 2**24  # of whole lines, for one thread
# A chunk takes the GIL equally often whatever its size, so with more threads chunks are scaled up.
THREADS_PER_SCALE = 4
MAX_SCALE = 4
MAX_THREADS = 4

_Handler = Callable[[arrow_csv.InvalidRow], str]
# Each reader has a handler of its own. These are of readers that have ended, until they are freed.
_ended_handlers: WeakSet[_Handler] = WeakSet()


@dataclass(frozen=True)
class CsvParser:
    """pyarrow's CSV reader, set up for one file."""

    dialect: Dialect
    used: list[str]  # the columns that must be UTF-8
    is_ascii: bool = False  # all the text is, which spares checking each cell

    def rows(
        self, stream: pa.NativeFile, bad_rows: BadRowHandler | None
    ) -> Iterator[pa.RecordBatch]:
        """Parse on this thread. With no handler, a bad row raises `pa.ArrowInvalid`."""

        def handler(row: arrow_csv.InvalidRow) -> str:
            return bad_rows(row) if bad_rows else "error"

        try:
            yield from self._reader(stream, handler)
        finally:
            _ended_handlers.add(handler)

    def _reader(self, stream: pa.NativeFile, handler: _Handler) -> arrow_csv.CSVStreamingReader:
        dialect = self.dialect
        read_options = arrow_csv.ReadOptions(
            column_names=dialect.columns,
            skip_rows=dialect.skip_lines,
            block_size=BLOCK_BYTES,
            use_threads=False,  # or a bad row's number is not known
        )
        parse_options = arrow_csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.quoted else False,
            newlines_in_values=dialect.quoted,
            invalid_row_handler=handler,
        )
        # Everything is read as text: inferring types would make 007 and 7 one id.
        types = dict.fromkeys(dialect.columns, pa.binary()) | dict.fromkeys(self.used, pa.string())
        convert_options = arrow_csv.ConvertOptions(column_types=types, check_utf8=not self.is_ascii)
        return arrow_csv.open_csv(stream, read_options, parse_options, convert_options)

    def threaded_rows(
        self, stream: pa.NativeFile, bad_rows: BadRowHandler
    ) -> Iterator[pa.RecordBatch]:
        """Like `rows`, but on several threads if the file can safely be split at any newline."""
        if self.dialect.quoted or self.dialect.skip_lines:
            yield from self.rows(stream, bad_rows)
            return
        scale = min(-(-torch.get_num_threads() // THREADS_PER_SCALE), MAX_SCALE)
        chunks = whole_lines(stream, CHUNK_BYTES * scale)
        rows = 0
        calls = (partial(self._try_parse, chunk) for chunk in chunks)
        for chunk, parsed in prefetch(calls, "parse", cores(MAX_THREADS)):
            # A chunk with a bad row is parsed again here, in order, as the handler's decision
            # depends on the rows before it.
            bad_rows.rows_before = rows + bad_rows.skipped
            for raw in parsed or self.rows(pa.BufferReader(chunk), bad_rows):
                rows += len(raw)
                yield raw

    def _try_parse(self, chunk: pa.Buffer) -> tuple[pa.Buffer, list[pa.RecordBatch]]:
        """Return the chunk, and a list of its one record batch. On any error the list is empty."""
        with suppress(pa.ArrowInvalid):
            if blocks := list(self.rows(pa.BufferReader(chunk), None)):
                return chunk, [pa.concat_batches(blocks)]
        return chunk, []


@atexit.register
def _wait_for_ended_readers() -> None:
    """Wait briefly until pyarrow has freed the readers that have ended.

    About one in ten is freed on a thread of pyarrow's, which needs the GIL for the handler. If it
    is still waiting for that when the interpreter ends, the process aborts.
    """
    deadline = time.monotonic() + 1
    while _ended_handlers and time.monotonic() < deadline:
        time.sleep(0.02)


def whole_lines(stream: pa.NativeFile, max_bytes: int) -> Iterator[pa.Buffer]:
    """Yield chunks of up to `max_bytes` that end with a line. A longer line is split."""
    rest = b""
    while True:
        chunk = mmap.mmap(-1, max_bytes, mmap.MAP_PRIVATE)  # unlike a bytearray, made at no cost
        size = chunk.write(rest)
        while size < max_bytes and (more := stream.readinto(memoryview(chunk)[size:])):
            size += more
        if not size:
            return
        end = size
        if size == max_bytes:  # more may follow, so the last line may be incomplete
            after_newline = chunk.rfind(b"\n", 0) + 1 or chunk.rfind(b"\r", 0) + 1
            end = after_newline or size
        yield pa.py_buffer(chunk)[:end]
        rest = chunk[end:size]
