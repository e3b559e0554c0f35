"""Inspects the first rows of some files, before the run starts.

It fills in what the config leaves open, such as the widths of vectors, and refuses lists that the
config would misread. The heuristics are in `transforms.parsing.notation`.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.core.schema import NONE, FeatureConfig
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import ColumnReader, Encoder
from trainer.data.transforms.parsing import notation
from trainer.data.transforms.parsing.ids import feature_values
from trainer.data.transforms.parsing.values import BadValueError, locating_errors, plain
from trainer.data.transforms.parsing.vectors import vector_width
from trainer.io.outage import storage_threads

HEAD_ROWS = 4096
HEAD_FILES = 8  # spread over a split

T = TypeVar("T")


@dataclass(frozen=True)
class FileHead:
    """The first rows of a file or a table: some of its columns, stored or derived."""

    path: str
    columns: dict[str, pa.Array]  # by their names in the config

    @classmethod
    def of(cls, path: str, rows: pa.RecordBatch) -> Self:
        """`rows` come from a `ColumnReader`."""
        return cls(path, {name: plain(rows[name][:HEAD_ROWS]) for name in rows.schema.names})


class _Notation(NamedTuple):
    """A way of writing lists that a column seems to use, and the setting that would declare it."""

    evidence: str
    key: str
    value: str


def spread(items: Sequence[T], most: int) -> list[T]:
    """Return up to `most` items, evenly spread from the first to the last."""
    count = min(len(items), most)
    return [items[n * (len(items) - 1) // max(count - 1, 1)] for n in range(count)]


def heads(files: Sequence[UserFile], reader: ColumnReader) -> list[FileHead]:
    """Return the first rows of the reader's columns in up to `HEAD_FILES` files, evenly spread."""
    chosen = spread(files, HEAD_FILES)
    with storage_threads(HEAD_FILES, "survey") as pool:
        return list(filter(None, pool.map(lambda file: _head(file, reader), chosen)))


def check_each(
    files: Sequence[UserFile], reader: ColumnReader, check: Callable[[FileHead], None]
) -> None:
    """Check the head of every file, without holding them all."""

    def look_at(file: UserFile) -> None:
        if head := _head(file, reader):
            check(head)

    with storage_threads(HEAD_FILES, "survey") as pool:
        deque(pool.map(look_at, files if reader.shown else ()), maxlen=0)


def _head(file: UserFile, reader: ColumnReader) -> FileHead | None:
    if not reader.shown:
        return None
    rows = next(filter(len, file.read_beginning(reader, HEAD_ROWS)), None)
    return None if rows is None else FileHead.of(file.path, rows)


def as_stored(file: UserFile, names: Sequence[str]) -> Iterable[pa.RecordBatch]:
    """Yield a file's rows of these columns, as it holds them."""
    schema = file.schema()
    encoder = Encoder.of_kept(names)
    own = encoder.locate(schema.names, file.path)
    return file.read(encoder.keeping({name: schema.field(own[name]).type for name in names}))


def vector_widths(first_rows: Sequence[FileHead], dense: Iterable[str]) -> dict[str, int]:
    """Return the width of each of these columns that holds vectors."""
    widths = {}
    for name in dense:
        for head in first_rows:
            with locating_errors(head.path, 0, name):
                if width := vector_width(head.columns[name]):
                    widths[name] = width
                    break
    return widths


def check_lists(first_rows: Sequence[FileHead], features: Mapping[str, FeatureConfig]) -> None:
    """Refuse lists that are evidently joined, paired or padded in a way that no key names."""
    for head in first_rows:
        for name, feature in features.items():
            column = feature.column_or(name)
            with locating_errors(head.path, 0, column):
                if feature.separator != NONE:
                    _check_brackets(head, name, feature)
                    _check_are_ids(head, column, feature)
                found = _undeclared_notation(head.columns[column], feature)
            if found:
                value = json.dumps(found.value)
                remedy = f"Set features.{name}.{found.key} to {value} if so, or to none."
                raise UserError(f"{head.path}, column {column!r}: {found.evidence}. {remedy}")


def _check_brackets(head: FileHead, name: str, feature: FeatureConfig) -> None:
    column = feature.column_or(name)
    if notation.are_unquoted_lists(head.columns[column]):
        raise UserError(
            f"{head.path}, column {column!r}: it seems to hold lists in brackets, whose ids have "
            "no quotes. Save them without brackets, joined by a separator, or as lists in Parquet. "
            f"If each text is one id, train with features.{name}.separator=none."
        )


def _check_are_ids(head: FileHead, name: str, feature: FeatureConfig) -> None:
    offsets, ids, _ = feature_values(head.columns[name], feature)
    rows = len(offsets) - 1
    if len(ids) >= 2 * rows and notation.are_small_fractions(ids):
        raise UserError(
            f"{head.path}, column {name!r}: its lists hold fractions, which are no ids. Move it "
            "from features to data.dense, which takes vectors."
        )


def _undeclared_notation(values: pa.Array, feature: FeatureConfig) -> _Notation | None:
    if feature.separator is None and (sign := notation.evident_separator(values)):
        return _Notation(f"it seems to hold lists joined by {sign!r}", "separator", sign)
    may_be_pairs = feature.weight_separator is None and not feature.weights
    if may_be_pairs and (sign := notation.pair_separator_of(values, feature.separator)):
        evidence = f"its lists seem to hold pairs of id{sign}weight"
        return _Notation(evidence, "weight_separator", sign)
    if feature.padding is None:
        offsets, ids, _ = feature_values(values, feature)
        try:
            padding = notation.padding_of(offsets, ids)
        except BadValueError:  # the encoder will say where
            return None
        if padding is not None:
            return _Notation(f"its lists seem to be padded with {padding}", "padding", padding)
    return None


def signs_in_ids(
    first_rows: Sequence[FileHead], features: Mapping[str, FeatureConfig]
) -> dict[str, str]:
    """For each feature with a separator, return the other possible separators inside its ids.

    A head that is evidently joined by another separator adds none.
    """
    signs = {}
    for name, feature in features.items():
        if feature.list_separator:
            found = ""
            column = feature.column_or(name)
            for head in first_rows:
                with locating_errors(head.path, 0, column):
                    if not notation.other_separator(head.columns[column], feature, None):
                        _, ids, _ = feature_values(head.columns[column], feature)
                        found += notation.signs_in(ids, notation.SIGNS)
            signs[name] = "".join(sorted(set(found)))
    return signs


def check_seen(head: FileHead, seen: FeatureConfig, remedy: str) -> None:
    """Refuse seen items that would not be split rightly. `remedy` has {} for their separator."""
    column = str(seen.column)
    if seen.list_separator:
        check_separator(head, column, seen, None, remedy)
    elif seen.separator is None and (sign := notation.separator_of(head.columns[column])):
        raise UserError(
            f"{head.path}, column {column!r}: it seems to hold lists joined by {sign!r}. "
            + remedy.replace("{}", repr(sign))
        )


def check_separator(
    head: FileHead, name: str, feature: FeatureConfig, in_ids: str | None, remedy: str
) -> None:
    """Refuse a column whose lists are joined by another separator than the feature's.

    `in_ids` is the feature's entry of `signs_in_ids`, if known. `remedy` has {} for the separator.
    """
    column = feature.column_or(name)
    values = head.columns[column]
    location = f"{head.path}, column {column!r}"
    with locating_errors(head.path, 0, column):
        _check_brackets(head, name, feature)
        pairs = notation.pair_separator_of(values, feature.separator)
        sign = notation.other_separator(values, feature, in_ids)
    if pairs and in_ids is not None and pairs not in in_ids and not feature.weight_separator:
        raise UserError(
            f"{location}: its lists seem to hold pairs of id{pairs}weight, and those of the "
            "training data do not. Save the ids alone."
        )
    if sign:
        raise UserError(
            f"{location}: its lists seem to be joined by {sign!r}, and not by "
            f"{feature.separator!r}. {remedy.replace('{}', repr(sign))}"
        )
