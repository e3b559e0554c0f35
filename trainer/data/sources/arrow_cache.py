"""The file format of the conversion cache: encoded samples in a compressed Arrow IPC file.

Arrow's own threads compress it in parallel. `conversion.convert` decides when one is written.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Self

import pyarrow as pa

from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources.csv_checks import BadRowHandler
from trainer.data.sources.file_slice import FileSlice
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.io.object_file import opened

GROUP_ROWS = 2**15


class Converted(FileSlice):
    """A cached file of samples that are already encoded, which can be read from any row.

    It has record batches of `GROUP_ROWS` samples, and then an empty one whose metadata has the
    numbers of rows and of skipped rows.
    """

    @classmethod
    def open(cls, path: str) -> Self:
        with opened(path) as handle:
            file = pa.ipc.open_file(handle)
            _, counts = file.get_batch_with_custom_metadata(file.num_record_batches - 1)
        return cls(path, int(counts["rows"]), skipped=int(counts["skipped"]))

    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]:
        start = self.first
        stop = self.first + self.rows
        with opened(self.path) as handle:
            file = pa.ipc.open_file(handle)
            for group in range(start // GROUP_ROWS, -(-stop // GROUP_ROWS)):
                base = group * GROUP_ROWS
                samples = file.get_batch(group)[max(start - base, 0) : stop - base]
                yield partial(samples.select, encoder.schema.names)


def write(
    path: Path, schema: pa.Schema, samples: Iterable[pa.RecordBatch], bad_rows: BadRowHandler
) -> None:
    """Write a file that `Converted` reads. `bad_rows` has its count once `samples` has ended."""
    rows = 0
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, schema, options=options) as file:
        for group in rebatch(samples, GROUP_ROWS):
            file.write_batch(group)
            rows += len(group)
        counts = {"rows": str(rows), "skipped": str(bad_rows.skipped)}
        file.write_batch(pa.RecordBatch.from_pylist([], schema), counts)
