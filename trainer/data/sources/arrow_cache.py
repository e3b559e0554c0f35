"""Encoded samples in a file of Arrow's own format, which its threads can compress side by side."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Self

import pyarrow as pa

from trainer.data.loader.arrow_ops import recut
from trainer.data.sources.csv_checks import Misshapen
from trainer.data.sources.file_slice import FileSlice
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.io.object_file import opened

GROUP_ROWS = 2**15


class Converted(FileSlice):
    """Groups of `GROUP_ROWS` samples, and last an empty one that carries the counts."""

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
    path: Path, schema: pa.Schema, samples: Iterable[pa.RecordBatch], misshapen: Misshapen
) -> None:
    """`misshapen` has its count once all `samples` have been read."""
    rows = 0
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, schema, options=options) as file:
        for group in recut(samples, GROUP_ROWS):
            file.write_batch(group)
            rows += len(group)
        counts = {"rows": str(rows), "skipped": str(misshapen.skipped)}
        file.write_batch(pa.RecordBatch.from_pylist([], schema), counts)
