"""The readers of ORC and Arrow files, and the base class that they share with JSON Lines."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources.parquet import PIECE_ROWS
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.io.object_file import opened, opened_for


@dataclass(frozen=True)
class StreamedFile(UserFile):
    """A file of typed columns that is read sequentially, as record batches."""

    # Kept from `read_schema`, which for JSON Lines parses megabytes.
    stored: pa.Schema = field(default_factory=lambda: pa.schema([]), repr=False, kw_only=True)

    def stored_schema(self) -> pa.Schema:
        return self.stored

    @abstractmethod
    def read_schema(self) -> pa.Schema:
        """Find the file's columns."""

    @abstractmethod
    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield all rows of these stored columns."""

    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]:
        return self.unchanged(self._pieces(encoder))

    def _pieces(self, encoder: Encoder) -> Iterator[Piece]:
        stored = self.stored.names
        names = encoder.locate(self.schema().names, self.path)
        row = 0
        # With no column at all, the rows could not be counted.
        columns = [name for name in stored if name in names.values()] or stored[:1]
        for batch in self.batches(columns):
            for raw in rebatch([batch], PIECE_ROWS):
                yield partial(self.encode, raw, encoder, names, row)
                row += len(raw)


class OrcFile(StreamedFile):
    """An ORC file, which is read one stripe at a time."""

    def read_schema(self) -> pa.Schema:
        from pyarrow import orc

        with opened(self.path, self.version) as handle:
            return orc.ORCFile(handle).schema

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import orc

        with opened_for("jumps", self.path, self.version) as (handle, remote):
            file = orc.ORCFile(handle)
            for stripe in range(file.nstripes):
                rows = file.read_stripe(stripe, columns)
                if remote:
                    remote.release()
                yield rows


class ArrowFile(StreamedFile):
    """Arrow's file format, which Feather is too, or its stream format."""

    def read_schema(self) -> pa.Schema:
        with opened(self.path, self.version) as handle:
            return self._reader(handle).schema

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with opened(self.path, self.version) as handle:
            reader = self._reader(handle)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                reader = map(reader.get_batch, range(reader.num_record_batches))
            yield from rebatch((_validated(batch.select(columns)) for batch in reader), PIECE_ROWS)

    def _reader(self, handle: pa.NativeFile) -> pa.RecordBatchReader:
        is_file = handle.read(6) == b"ARROW1"
        handle.seek(0)
        return pa.ipc.open_file(handle) if is_file else pa.ipc.open_stream(handle)


def _validated(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow's reader trusts a file's offsets, and damaged ones would crash the process."""
    rows.validate(full=True)
    return rows
