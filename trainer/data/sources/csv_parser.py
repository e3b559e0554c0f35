"""A text file's bytes to rows of cells, each a string or bytes."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.csv as arrow_csv
import torch

from trainer.data.loader.prefetch import in_order
from trainer.data.sources.csv_checks import Misshapen
from trainer.data.sources.csv_dialect import Dialect
from trainer.data.sources.decoding import MAX_LINE_BYTES

BLOCK_BYTES = MAX_LINE_BYTES
CHUNK_BYTES = 2**24  # of whole lines, for one thread
# A chunk of any length takes the interpreter as often, so more threads need longer ones.
THREADS_PER_LENGTH = 4
MAX_LENGTHS = 4


@dataclass(frozen=True)
class Parser:
    """pyarrow's CSV reader, set up for one file."""

    dialect: Dialect
    used: list[str]  # the columns that must be UTF-8

    def rows(self, stream: pa.NativeFile, misshapen: Misshapen | None) -> Iterator[pa.RecordBatch]:
        dialect = self.dialect
        reader = arrow_csv.ReadOptions(
            column_names=dialect.columns,
            skip_rows=dialect.skip_lines,
            block_size=BLOCK_BYTES,
            use_threads=False,  # or a bad row's number is not known
        )
        parser = arrow_csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.quoted else False,
            newlines_in_values=dialect.quoted,
            invalid_row_handler=misshapen,
        )
        # Everything is read as text: inferring types would make 007 and 7 one id.
        types = dict.fromkeys(dialect.columns, pa.binary()) | dict.fromkeys(self.used, pa.string())
        converter = arrow_csv.ConvertOptions(column_types=types)
        yield from arrow_csv.open_csv(stream, reader, parser, converter)

    def threaded_rows(
        self, stream: pa.NativeFile, misshapen: Misshapen
    ) -> Iterator[pa.RecordBatch]:
        """The same rows. Threads share the work where no quote can hide a line's end."""
        if self.dialect.quoted or self.dialect.skip_lines:
            yield from self.rows(stream, misshapen)
            return
        lengths = min(-(-torch.get_num_threads() // THREADS_PER_LENGTH), MAX_LENGTHS)
        chunks = whole_lines(stream, CHUNK_BYTES * lengths)
        rows = 0
        for chunk, whole in in_order((partial(self._flawless, x) for x in chunks), "read"):
            # What becomes of a misshapen row depends on those before it.
            misshapen.rows_before = rows + misshapen.skipped
            for raw in whole or self.rows(pa.BufferReader(chunk), misshapen):
                rows += len(raw)
                yield raw

    def _flawless(self, chunk: pa.Buffer) -> tuple[pa.Buffer, list[pa.RecordBatch]]:
        """Return the chunk and, unless something is wrong with it, its rows in one piece."""
        with suppress(pa.ArrowInvalid):
            if blocks := list(self.rows(pa.BufferReader(chunk), None)):
                return chunk, [pa.concat_batches(blocks)]
        return chunk, []


def whole_lines(stream: pa.NativeFile, most: int) -> Iterator[pa.Buffer]:
    """Yield chunks of up to `most` bytes that end with a line. A longer line is cut in two."""
    rest = b""
    while True:
        chunk = mmap.mmap(-1, most, mmap.MAP_PRIVATE)  # unlike a bytearray, made at no cost
        size = chunk.write(rest)
        while size < most and (more := stream.readinto(memoryview(chunk)[size:])):
            size += more
        if not size:
            return
        end = chunk.rfind(b"\n", 0) + 1 or chunk.rfind(b"\r", 0) + 1 if size == most else 0
        yield pa.py_buffer(chunk)[: end or size]
        rest = chunk[end or size : size]
