"""The files of the cache: samples that are already encoded, and can be read from any row.

A file is in Arrow's IPC format. Each of its record batches is one group: its records' offsets and
then the records, compressed with LZ4. Last comes an empty batch, whose metadata has the numbers of
rows.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash

from trainer.core.errors import UserError
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.loader.prefetch import MAX_ENCODING_THREADS, cores, prefetch
from trainer.data.records.layout import byte_offsets
from trainer.data.sources.file_slice import FileSlice
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.io.folder import Folder, failure
from trainer.io.object_file import opened_for

VERSION = 7  # part of every file's name: raise it whenever the encoding of samples changes
GROUP_BYTES = 2**22
MAX_GROUP_ROWS = 2**15
MEASURED_ROWS = 1024

_GROUP = pa.schema([("compressed", pa.uint8())])
_CODEC = pa.Codec("lz4_raw")


class RowCounts(NamedTuple):
    """What a cached file says of itself."""

    rows: int
    group_rows: int  # of every group but the last
    skipped: int  # the bad rows that were left out

    @classmethod
    def read(cls, path: str) -> Self:
        with opened_for("exact", path) as (handle, _):
            file = pa.ipc.open_file(handle)
            _, metadata = file.get_batch_with_custom_metadata(file.num_record_batches - 1)
        return cls(*(int(metadata[name]) for name in cls._fields))


@dataclass(frozen=True)
class Converted(FileSlice):
    """Consecutive rows of a cached file."""

    group_rows: int
    encoder: Encoder = field(repr=False, compare=False)  # that made its records

    @classmethod
    def open(cls, path: str, encoder: Encoder) -> Self:
        counts = RowCounts.read(path)
        return cls(path, counts.rows, counts.group_rows, encoder, skipped=counts.skipped)

    def block_starts(self) -> np.ndarray:
        first_group = self.first // self.group_rows * self.group_rows
        return np.arange(first_group, self.first + self.rows, self.group_rows)

    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]:
        """`encoder` is the file's own or, unless it packs, has some of that one's columns."""
        with opened_for("exact", self.path) as (handle, _):
            file = pa.ipc.open_file(handle)
            for start in self.block_starts().tolist():
                group, metadata = file.get_batch_with_custom_metadata(start // self.group_rows)
                rows = slice(max(self.first - start, 0), self.first + self.rows - start)
                yield partial(self._samples, group, metadata, rows, encoder)

    def _samples(
        self, group: pa.RecordBatch, metadata: pa.KeyValueMetadata, rows: slice, encoder: Encoder
    ) -> pa.RecordBatch:
        _, blob = group.column(0).buffers()
        count, plain_bytes, checksum = map(int, metadata["group"].split())
        # Compiled code trusts the lengths in a record, so damage must not reach it.
        if _checksum(blob, count, plain_bytes) != checksum:
            raise UserError(f"{self.path} is damaged. Remove it, and it will be made again.")
        plain = _CODEC.decompress(blob, plain_bytes)
        records = pa.Array.from_buffers(pa.large_binary(), count, [None, plain, plain])[rows]
        if encoder.packs:
            return pa.record_batch([records], schema=encoder.schema)
        return self.encoder.unpack(records, encoder)


def name_for(encoder: Encoder, *origin: object) -> str:
    """Return the name of the file of these samples. The reprs of `origin` say where they are from.

    Settings that leave the samples as they are, such as a table's dim, do not change the name.
    """
    features = [
        (
            name,
            feature.model_dump(exclude={"table", "pooling"}),
            feature.is_weighted and feature.pooling,  # a mean's weights are stored normalised
            table.rows,
            table.ids,
        )
        for name, feature, table in encoder.features
    ]
    key = (VERSION, origin, encoder.packing().without_features(), features, encoder.carried)
    return f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.arrow"


def written(
    folder: Folder,
    name: str,
    samples: Iterable[pa.RecordBatch],
    threaded: bool,
    group_bytes: int = GROUP_BYTES,
    skipped: Callable[[], int] = int,
) -> Iterator[pa.RecordBatch]:
    """Write records to a file of the cache, and yield them again. It appears once they have ended.

    By then, `skipped` returns the number of bad rows.
    """
    pieces, mean_bytes = _measured(iter(samples))
    group_rows = min(max(int(group_bytes / mean_bytes), 1), MAX_GROUP_ROWS)
    groups = rebatch(pieces, group_rows)
    calls = (partial(_compressed, group) for group in groups)
    threads = cores(MAX_ENCODING_THREADS)
    compressed = prefetch(calls, "compress", threads) if threaded else (call() for call in calls)
    rows = 0
    try:
        with (
            folder.making(name) as partial_file,
            pa.OSFile(str(partial_file), "wb") as sink,
            pa.ipc.new_file(sink, _GROUP) as file,
        ):
            for group, stored, metadata in compressed:
                file.write_batch(stored, metadata)
                rows += len(group)
                yield group
            counts = RowCounts(rows, group_rows, skipped())._asdict()
            metadata = {key: str(value) for key, value in counts.items()}
            file.write_batch(pa.RecordBatch.from_pylist([], _GROUP), metadata)
    except OSError as error:
        raise failure(f"data.cache_dir: cannot write to {folder}", error) from None


def _measured(pieces: Iterator[pa.RecordBatch]) -> tuple[Iterator[pa.RecordBatch], float]:
    """Return the pieces, and the mean bytes of their first records.

    Groups are the sampler's blocks, so their size must not depend on how the rows come in pieces.
    """
    first = []
    rows = 0
    size = 0
    while rows < MEASURED_ROWS and (piece := next(pieces, None)) is not None:
        first.append(piece)
        if measured := piece.column(0)[: MEASURED_ROWS - rows]:
            rows += len(measured)
            size += int(np.ptp(byte_offsets(measured)))
    return chain(iter(first), pieces), size / rows if rows else 1


def _compressed(group: pa.RecordBatch) -> tuple[pa.RecordBatch, pa.RecordBatch, dict[str, str]]:
    """Return a group, the record batch that stores it, and that one's metadata."""
    records = group.column(0)
    offsets = byte_offsets(records)
    _, _, data = records.buffers()
    values = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]]
    plain = np.concatenate([(offsets - offsets[0] + offsets.nbytes).view(np.uint8), values])
    blob = _CODEC.compress(plain)
    stored = pa.Array.from_buffers(pa.uint8(), blob.size, [None, blob])
    counts = len(group), len(plain)
    metadata = {"group": " ".join(map(str, [*counts, _checksum(blob, *counts)]))}
    return group, pa.record_batch([stored], schema=_GROUP), metadata


def _checksum(blob: pa.Buffer, rows: int, plain_bytes: int) -> int:
    return xxhash.xxh3_64_intdigest(blob, seed=(rows << 40) + plain_bytes)
