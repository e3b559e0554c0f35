"""Detects files in a data folder that must not be read: notes, schemas, and copies of the data.

Leaving out a damaged part would lose rows silently, so any file that might hold rows is refused.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from trainer.core.errors import MissingColumnError, NotDataError, UserError
from trainer.data.discovery.listing import Note, some_of
from trainer.data.discovery.survey import HEAD_ROWS
from trainer.data.loader.arrow_ops import rebatch
from trainer.data.sources.options import compression_of, format_by_name
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.decoding import UTF8, text_stream
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold

_MAGIC = (b"PAR1", b"ORC", b"ARROW1", b"Obj\x01")  # the last is Avro's
_START_BYTES = 2**16


class DataFiles:
    """The files that could be read, whose names tell a side file from a damaged part."""

    def __init__(self, files: Sequence[UserFile], wanted: Sequence[str]) -> None:
        self._files = files
        self._wanted = set(map(fold, wanted))
        self._stems = {_stem(file.path) for file in files}
        self._patterns = {_pattern(file.path) for file in files}
        self._endings = {_ending(file.path) for file in files}

    def is_side_file(self, path: str, error: NotDataError) -> bool:
        """Return whether a file that could not be read shows no sign of holding rows."""
        if _ending(path) in self._endings:
            return False
        # With a data file's stem, it accompanies that file, as part-0.csv.md5 does.
        if _stem(path) not in self._stems:
            inner_endings = PurePosixPath(path).suffixes[:-1]
            # Such as clicks.csv.xz: data in a compression that cannot be read.
            is_packed = not format_by_name(path) and any(
                format_by_name(f"x{ending}") for ending in inner_endings
            )
            if is_packed or _pattern(path) in self._patterns:
                return False
        return isinstance(error, MissingColumnError) or not self._starts_like_data(path)

    def _starts_like_data(self, path: str) -> bool:
        """Go by a format's first bytes, or a first line that could be a header or a row."""
        with text_stream(path, UTF8) as stream:
            start = stream.read(_START_BYTES)
        line = start.replace(b"\0", b"").decode(errors="ignore").strip().partition("\n")[0]
        words = set(map(fold, re.split('[,;\t|"]', line)))
        if start.startswith(_MAGIC) or 2 * len(words & self._wanted) > len(self._wanted):
            return True
        if b"\0" in start or not re.search(r"(^|[,;\t|])-?\d+($|[,;\t|\r])", line):
            return False
        min_fields = min(max(len(self._wanted), 3), len(self._files[0].stored_schema()))
        return max(map(line.count, ",;\t|")) + 1 >= min_fields


def _stem(path: str) -> str:
    name = PurePosixPath(path)
    return f"{name.parent}/{name.name.partition('.')[0]}"


def _pattern(path: str) -> str:
    """Return the stem with every number as 0, which all parts of a data set have in common."""
    return re.sub(r"\d+", "0", PurePosixPath(_stem(path)).name)


def _ending(path: str) -> str:
    """Return the suffix before any compression's: .csv for clicks.csv.gz."""
    name = PurePosixPath(path.lower())
    return PurePosixPath(name.stem).suffix if compression_of(path) else name.suffix


def without_copies(
    files: Sequence[UserFile],
    encoder: Encoder,
    key: str,
    note: Note,
    held_out: Sequence[UserFile] = (),
) -> list[UserFile]:
    """Leave out clicks.csv beside clicks.parquet, or beside a `held_out` one, if it is a copy."""
    # Of files with one name, the first stays: one that is held out, or else the quickest to read.
    ranked = [*held_out, *sorted(files, key=lambda file: not isinstance(file, ParquetSource))]
    namesakes: dict[str, dict[str, UserFile]] = defaultdict(dict)
    for file in ranked:
        namesakes[_without_format(file.path)].setdefault(file.path, file)
    own = {file.path for file in files}
    copies = []
    for group in namesakes.values():
        first, *others = group.values()
        for other in others:
            if other.path in own and _is_copy(other, first, encoder):
                copies.append(other.path)
    kept = [file for file in files if file.path not in copies]
    if copies and not kept:
        raise UserError(
            f"{key}: {some_of(copies)} is a copy of a file for validation or the test, so the "
            "model would be judged on rows that it has trained on. Give each split its own files."
        )
    if copies:
        note(f"{key} leaves out {some_of(copies)}: a file of the same name has the same rows.")
    return kept


def _without_format(path: str) -> str:
    plain = path.rpartition(".")[0] if compression_of(path) else path
    return plain.rpartition(".")[0] if _ending(path) and format_by_name(path) else plain


def _is_copy(file: UserFile, original: UserFile, encoder: Encoder) -> bool:
    """Compare the first samples. If they are alike but the numbers of rows differ, raise."""
    first = next(rebatch(file.read(encoder), HEAD_ROWS), None)
    second = next(rebatch(original.read(encoder), HEAD_ROWS), None)
    if first is None or second is None:
        return False
    shared = min(len(first), len(second))
    if not all(map(_are_alike, first[:shared].columns, second[:shared].columns)):
        return False
    rows = [_rows(x, encoder) for x in (file, original)]
    if rows[0] != rows[1]:
        raise UserError(
            f"{file.path} and {original.path} begin with the same rows, and have {rows[0]:,} and "
            f"{rows[1]:,} in all. Name only one of them, or move the other away."
        )
    return True


def _are_alike(first: pa.Array, second: pa.Array) -> bool:
    """Compare floats with a tolerance, as a text file may have rounded them."""
    if pa.types.is_nested(first.type) and pa.types.is_floating(first.type.value_type):
        first = first.flatten()
        second = second.flatten()
    if not pa.types.is_floating(first.type) or len(first) != len(second):
        return bool(first.equals(second))
    return np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)


def _rows(file: UserFile, encoder: Encoder) -> int:
    if isinstance(file, ParquetSource) and not encoder.filters:
        return file.rows
    return sum(map(len, file.read(encoder.only_targets() if encoder.labels else encoder)))
