"""`UserFile`, the interface that the reader of each format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self, TypeVar

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.data.discovery.listing import Constants
from trainer.data.sources.text.parts import byte_ranges
from trainer.data.transforms.encoder import Encoder, Piece
from trainer.io.paths import local_path
from trainer.io.version import Version

T = TypeVar("T")


@dataclass(frozen=True)
class UserFile(ABC):
    """One of a user's data files, with all that was found out about it at start-up.

    Its repr is part of the key of the conversion cache.
    """

    path: str
    _: KW_ONLY
    version: Version | None = None  # None: the file is not watched for changes
    constants: Constants = ()  # columns with one value for the whole file, such as partition keys
    outright: bool = field(default=False, repr=False)  # named itself, not through a folder or glob
    signed_labels: tuple[str, ...] = ()  # the labels that it writes as -1 and 1
    span: range | None = None  # one of its `parts` has the lines that begin within these bytes

    @abstractmethod
    def stored_schema(self) -> pa.Schema:
        """Return the columns that are in the file itself."""

    @abstractmethod
    def pieces(self, encoder: Encoder, threaded: bool = False) -> Iterator[Piece]:
        """Yield the file's rows in pieces, which any thread may turn into samples."""

    @property
    def bytes(self) -> int:
        """Its size as stored."""
        return (self.version or Version.of(self.path)).bytes

    def has_plain_lines(self) -> bool:
        """Return whether it is text in which a line can be found from any byte."""
        return False

    def parts(self) -> list[Self]:
        """Cut a large file of plain lines into parts. Reading one may raise `SplitError`."""
        spans = byte_ranges(self.bytes) if self.has_plain_lines() else []
        return [replace(self, span=span) for span in spans] if len(spans) > 1 else [self]

    def schema(self) -> pa.Schema:
        """Return the stored columns, and then the constant ones."""
        return self.with_constants(self.stored_schema())

    def with_constants(self, stored: pa.Schema) -> pa.Schema:
        added = [(name, _scalar(value).type) for name, value in self.constants]
        return pa.schema([*stored, *added])

    def lacks(self, name: str) -> bool:
        """Return whether an optional column is not in the file."""
        return (name, None) in self.constants

    def beginning(self, rows: int) -> Self:
        """Return this file for a reader that stops after `rows`, so that no more is downloaded."""
        return self

    def read_beginning(self, encoder: Encoder, rows: int) -> Iterator[pa.RecordBatch]:
        """Like `read`, for a reader that stops after `rows`. Filtered ones may lie anywhere."""
        return (self if encoder.filters else self.beginning(rows)).read(encoder)

    def read(self, encoder: Encoder, threaded: bool = False) -> Iterator[pa.RecordBatch]:
        return (encode() for encode in self.pieces(encoder, threaded))

    def encode(
        self,
        raw: pa.RecordBatch,
        encoder: Encoder,
        names: dict[str, str],
        first_row: int,
        wanted: pa.BooleanArray | None = None,
    ) -> pa.RecordBatch:
        """Turn stored rows into samples, as `Encoder.encode` does."""
        for name, value in self.constants:
            if name in names.values():
                raw = raw.append_column(name, pa.repeat(_scalar(value), len(raw)))
        if self.signed_labels:
            encoder = encoder.signed(self.signed_labels)
        return encoder.encode(raw, names, self.path, first_row, wanted)

    def unchanged(self, pieces: Iterable[T]) -> Iterator[T]:
        """Yield `pieces`, and raise as soon as the file has changed since start-up.

        A remote object is checked as it is downloaded instead, so its reader must be given
        `version`.
        """
        if not self.version:
            yield from pieces
            return
        on_disk = bool(local_path(self.path))
        if on_disk:
            self.version.check(self.path)
        try:
            for piece in pieces:
                if on_disk:
                    self.version.check(self.path)
                yield piece
        except UserError:
            self.version.check(self.path)  # a change explains it better
            raise
        if on_disk:
            self.version.check(self.path)


def _scalar(value: str | None) -> pa.Scalar:
    return pa.scalar(value, pa.null() if value is None else pa.string())
