"""Reads a sample of the training rows, with every column as the files have it.

The rows come from several stretches of the data, so that data which is sorted, or which changes
over time, does not mislead.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError
from trainer.data.dataset import Dataset
from trainer.data.discovery.label_fitting import class_names
from trainer.data.loader.sampler import cut
from trainer.data.sources.options import compression_of
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.sources.streamed import StreamedFile
from trainer.data.sources.text.csv import TextFile
from trainer.data.sources.text.json_lines import JsonLinesFile
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.ids import flatten
from trainer.data.transforms.parsing.labels import as_two_classes
from trainer.data.transforms.parsing.notation import separator_of
from trainer.data.transforms.parsing.values import as_numpy, fold, plain
from trainer.data.transforms.structs import column_names, holders
from trainer.inference.inputs.columns import keeping
from trainer.io.object_file import opened

STRETCHES = 16  # at most, in the Parquet files and again in all others
MAX_ROWS = 2**18
MAX_BYTES = 2**28
COUNTED_BYTES = 2**24  # how much of a text file is read to estimate its rows


@dataclass(frozen=True)
class Sample:
    """The rows that `init` judges the columns by."""

    columns: dict[str, pa.Array]
    values: np.ndarray  # [labels, rows]; a class is an index, and a missing label NaN
    total: int  # rows of the whole data; for large files other than Parquet, an estimate
    unusable: list[str]  # notes on the columns that a config cannot name
    text: TextFile | None  # the first, if there are text files

    @property
    def rows(self) -> int:
        return self.values.shape[1]

    @cached_property
    def labels(self) -> np.ndarray:
        """The `values` as 0 and 1, which the evidence about other columns goes by."""
        return np.array(list(map(as_two_classes, self.values))).reshape(self.values.shape)


def label_texts(files: Sequence[UserFile], labels: Encoder) -> list[pa.Array]:
    """Return each label's values in the sample's rows. The encoder must read them as `text`."""
    stretches = _stretches(files)
    batches = [rows for x in stretches for rows in _head(x, labels, [], len(stretches))]
    return list(pa.concat_batches(batches).columns)


def take_sample(files: Sequence[UserFile], labels: Encoder) -> Sample:
    """Sample the files. `labels` is an encoder of only the label columns, if there are any."""
    stretches = _stretches(files)
    names, unusable = shared_columns((stretch[0] for stretch in stretches if stretch), labels)
    batches: list[pa.RecordBatch] = []
    for stretch in stretches:
        batches += _head(stretch, labels, names, len(stretches))
    columns = {}
    for index, name in enumerate(names):
        columns[name] = _joined(name, [batch[f"kept{index}"] for batch in batches])
    label_columns = [
        _as_values(pa.concat_arrays([batch[f"label{index}"] for batch in batches]))
        for index in range(len(labels.labels))
    ]
    rows = sum(map(len, batches))

    by_kind = defaultdict(list)
    parquet_rows = 0
    for file in files:
        if isinstance(file, ParquetSource):
            parquet_rows += file.rows
        else:
            by_kind[type(file), compression_of(file.path)].append(file)
    estimated_rows = parquet_rows + sum(map(_estimated_rows, by_kind.values()))
    return Sample(
        columns=columns,
        values=np.array(label_columns).reshape(len(label_columns), rows),
        total=max(estimated_rows, rows),
        unusable=unusable,
        text=next((file for file in files if isinstance(file, TextFile)), None),
    )


def _as_values(labels: pa.Array) -> np.ndarray:
    """Number the classes, which come by their names."""
    if labels.type == pa.string():
        classes = pa.array(class_names(labels.unique().to_pylist()), pa.string())
        labels = pc.index_in(labels, classes).cast(pa.float32())
    return as_numpy(labels, np.nan)


def _stretches(files: Sequence[UserFile]) -> list[list[UserFile]]:
    """Return the stretches to read from, each as parts of files.

    Those of Parquet are spread over all its rows. Other files can only be read from their starts,
    so the stretches there are spread over the files.
    """
    streamed = [file for file in files if not isinstance(file, ParquetSource)]
    parquet = Dataset(file for file in files if isinstance(file, ParquetSource))
    stride = max(math.ceil(len(streamed) / STRETCHES), 1)
    return _parquet_stretches(parquet) + [[file] for file in streamed[::stride]]


def _parquet_stretches(parquet: Dataset) -> list[list[UserFile]]:
    """Cut the rows into even stretches, and return the parts of files that make up each."""
    if not parquet.rows:
        return []
    stretches: list[list[UserFile]] = []
    for index in range(STRETCHES):
        rows = cut(parquet.rows, STRETCHES, index)
        parts = parquet.between(rows.start, rows.stop)
        stretches.append([part for part in parts if isinstance(part, ParquetSource)])
    return stretches


def shared_columns(files: Iterable[UserFile], labels: Encoder) -> tuple[list[str], list[str]]:
    """Return the columns and fields that every file has, but no label, and notes on the others."""
    headers = [list(column_names(file.schema(), with_structs=False)) for file in files]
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
        elif any(holders(name, [x]) for x in labels.query.inputs):
            notes.append(
                f"{name!r} is left out: a label is made from it. If it is known beforehand, add it."
            )
        elif fold(name) not in map(fold, labels.labels):
            names.append(name.strip())
    return names, notes


def _head(
    files: list[UserFile], labels: Encoder, names: list[str], stretches: int
) -> Iterator[pa.RecordBatch]:
    """Yield the first rows of one stretch, up to its even share of the sample's limits."""
    rows_left = MAX_ROWS // stretches
    bytes_left = MAX_BYTES // stretches
    beginnings = [file.beginning(rows_left) for file in files]
    for file in beginnings:
        for batch in file.read(keeping(labels, names, [file])):
            yield batch.slice(0, rows_left)
            rows_left -= len(batch)
            bytes_left -= batch.nbytes
            if rows_left <= 0 or bytes_left <= 0:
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
    """Cast values to text, and join each list with the separator."""
    if not hasattr(values.type, "value_field"):
        return values.cast(pa.string())
    offsets, flat = flatten(values, None)
    lists = pa.ListArray.from_arrays(offsets, flat.cast(pa.string()).fill_null(""))
    return pc.binary_join(lists, separator)


def _estimated_rows(files: Sequence[UserFile]) -> int:
    """Estimate the rows in files of one kind, from the rows per stored byte of the largest."""
    largest = max(files, key=lambda file: file.bytes)
    size = sum(file.bytes for file in files)
    if isinstance(largest, StreamedFile) and not isinstance(largest, JsonLinesFile):
        rows = sum(map(len, largest.batches(largest.stored_schema().names[:1])))
        return rows * size // largest.bytes
    with opened(largest.path) as stored:
        text = pa.input_stream(stored, compression_of(largest.path))
        lines = text.read(COUNTED_BYTES).count(b"\n") * size // stored.tell()
    return lines - sum(file.dialect.skip_lines for file in files if isinstance(file, TextFile))
