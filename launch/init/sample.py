"""Some rows of the training data, with all their columns as they are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError
from trainer.data.dataset import Dataset
from trainer.data.loader.sampler import cut
from trainer.data.sources.csv import TextFile
from trainer.data.sources.json_lines import JsonLinesFile
from trainer.data.sources.options import compression_of
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.sources.streamed import StreamedFile
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.ids import flatten
from trainer.data.transforms.notation import separator_of
from trainer.data.transforms.values import fold, plain
from trainer.inference.columns import keeping
from trainer.io.object_file import opened

PLACES = 16
ROWS, BYTES = 2**18, 2**28  # at most
COUNTED_BYTES = 2**24  # of a text, to estimate its rows


@dataclass(frozen=True)
class Sample:
    """The rows that `init` judges the columns by."""

    columns: dict[str, pa.Array]
    labels: np.ndarray  # [labels, rows]
    total: int  # rows of the whole data; for large files other than Parquet, an estimate
    unusable: list[str]  # notes on the columns that cannot be named
    text: TextFile | None  # the first, if there are text files

    @property
    def rows(self) -> int:
        return self.labels.shape[1]


def take_sample(files: Sequence[UserFile], labels: Encoder) -> Sample:
    """Parquet is read at places spread over all its rows, and other files from their starts."""
    streamed = [file for file in files if not isinstance(file, ParquetSource)]
    tables = Dataset(file for file in files if isinstance(file, ParquetSource))
    stretches = (cut(tables.rows, PLACES, n) for n in range(PLACES if tables.rows else 0))
    places: list[list[UserFile]] = [
        [part for part in tables.between(s.start, s.stop) if isinstance(part, ParquetSource)]
        for s in stretches
    ]
    places += [[file] for file in streamed[:: -(-len(streamed) // PLACES) or 1]]

    names, unusable = _shared_columns((place[0] for place in places if place), labels)
    parts = [part for place in places for part in _head(place, labels, names, len(places))]
    columns = {name: _joined(name, [x[f"kept{n}"] for x in parts]) for n, name in enumerate(names)}
    targets = np.stack(
        [np.concatenate([x[f"label{n}"] for x in parts]) for n in range(len(labels.labels))]
    )
    by_kind = defaultdict(list)
    for file in streamed:
        by_kind[type(file), compression_of(file.path)].append(file)
    total = max(tables.rows + sum(map(_estimated_rows, by_kind.values())), targets.shape[1])
    text = next((file for file in files if isinstance(file, TextFile)), None)
    return Sample(columns, targets, total, unusable, text)


def _shared_columns(files: Iterable[UserFile], labels: Encoder) -> tuple[list[str], list[str]]:
    headers = [file.schema().names for file in files]
    counts = [Counter(map(fold, header)) for header in headers]
    names = []
    notes = []
    for name in dict.fromkeys(headers[0]):
        if not name.strip():
            notes.append("The column with no name is left out: it is an index.")
        elif re.fullmatch(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__", name):
            notes.append(f"{name!r} is left out: it is an index that pandas has saved.")
        elif any(count[fold(name)] != 1 for count in counts):
            notes.append(f"{name!r} is left out: not every file has exactly one such column.")
        elif fold(name) not in map(fold, labels.labels):
            names.append(name.strip())
    return names, notes


def _head(
    files: list[UserFile], labels: Encoder, names: list[str], shares: int
) -> Iterator[pa.RecordBatch]:
    rows = ROWS // shares
    size = BYTES // shares
    beginnings = [file.beginning(rows) for file in files]
    for piece in (x for file in beginnings for x in file.read(keeping(labels, names, [file]))):
        yield piece.slice(0, rows)
        rows = rows - len(piece)
        size = size - piece.nbytes
        if min(rows, size) <= 0:
            return


def _joined(name: str, parts: list[pa.Array]) -> pa.Array:
    """Join a column's parts. Where CSV lies beside Parquet, all become text as the CSV has it."""
    tables = [pa.table({name: part}) for part in parts]
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.concat_tables(tables, promote_options="permissive")[name].combine_chunks()
    texts = [part for part in map(plain, parts) if part.type == pa.string()]
    separator = (separator_of(pa.concat_arrays(texts)) if texts else None) or "|"
    try:
        return pa.concat_arrays([_as_text(plain(part), separator) for part in parts])
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        kinds = " and ".join(dict.fromkeys(str(part.type) for part in parts))
        raise UserError(f"DATA: the column {name!r} is {kinds}. Save all files alike.") from None


def _as_text(values: pa.Array, separator: str) -> pa.Array:
    if not hasattr(values.type, "value_field"):
        return values.cast(pa.string())
    offsets, flat = flatten(values, None)
    lists = pa.ListArray.from_arrays(offsets, flat.cast(pa.string()).fill_null(""))
    return pc.binary_join(lists, separator)


def _estimated_rows(files: Sequence[UserFile]) -> int:
    """Go by the rows to each stored byte in the largest of some files of one kind."""
    largest = max(files, key=lambda file: file.bytes)
    size = sum(file.bytes for file in files)
    if isinstance(largest, StreamedFile) and not isinstance(largest, JsonLinesFile):
        rows = sum(map(len, largest.batches(largest.stored_schema().names[:1])))
        return rows * size // largest.bytes
    with opened(largest.path) as stored:
        text = pa.input_stream(stored, compression_of(largest.path))
        lines = text.read(COUNTED_BYTES).count(b"\n") * size // stored.tell()
    return lines - sum(file.dialect.skip_lines for file in files if isinstance(file, TextFile))
