"""Inspects the first rows of some files, before the run starts.

It fills in what the config leaves open, such as the widths of vectors, and refuses lists that the
config would misread. The heuristics are in `transforms.notation`.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.core.schema import NONE, FeatureConfig
from trainer.data.sources.source import UserFile
from trainer.data.transforms import notation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.ids import feature_values
from trainer.data.transforms.values import BadValueError, locating_errors, plain
from trainer.data.transforms.vectors import vector_width
from trainer.io.outage import storage_threads

HEAD_ROWS = 4096
HEAD_FILES = 8  # spread over a split


@dataclass(frozen=True)
class Head:
    """The first rows of a file or a table: some of its columns, as it holds them."""

    path: str
    columns: dict[str, pa.Array]  # by their names in the config


class _Notation(NamedTuple):
    """A way of writing lists that a column seems to use, and the setting that would declare it."""

    evidence: str
    key: str
    value: str


def heads(files: Sequence[UserFile], names: Iterable[str]) -> list[Head]:
    """Return these columns' first rows in up to `HEAD_FILES` files, evenly spread."""
    names = list(dict.fromkeys(names))
    count = min(len(files), HEAD_FILES)
    chosen = (files[n * (len(files) - 1) // max(count - 1, 1)] for n in range(count))
    with storage_threads(HEAD_FILES, "survey") as pool:
        return list(filter(None, pool.map(lambda file: _head(file, names), chosen)))


def check_each(
    files: Sequence[UserFile], names: Iterable[str], check: Callable[[Head], None]
) -> None:
    """Check the head of every file, without holding them all."""
    names = list(names)

    def look_at(file: UserFile) -> None:
        if head := _head(file, names):
            check(head)

    with storage_threads(HEAD_FILES, "survey") as pool:
        deque(pool.map(look_at, files if names else ()), maxlen=0)


def _head(file: UserFile, names: list[str]) -> Head | None:
    if not names:
        return None
    batches = as_stored(file.beginning(HEAD_ROWS), names)
    rows = next(filter(len, batches), None)
    if rows is None:
        return None
    columns = (plain(column[:HEAD_ROWS]) for column in rows.columns)
    return Head(file.path, dict(zip(names, columns, strict=True)))


def as_stored(file: UserFile, names: Sequence[str]) -> Iterable[pa.RecordBatch]:
    """Yield a file's rows of these columns, as it holds them."""
    schema = file.schema()
    encoder = Encoder.of_kept(names)
    own = encoder.locate(schema.names, file.path)
    return file.read(encoder.keeping({name: schema.field(own[name]).type for name in names}))


def vector_widths(first_rows: Sequence[Head], dense: Iterable[str]) -> dict[str, int]:
    """Return the width of each of these columns that holds vectors."""
    widths = {}
    for name in dense:
        for head in first_rows:
            with locating_errors(head.path, 0, name):
                if width := vector_width(head.columns[name]):
                    widths[name] = width
                    break
    return widths


def check_lists(first_rows: Sequence[Head], features: Mapping[str, FeatureConfig]) -> None:
    """Refuse lists that are evidently joined, paired or padded in a way that no key names."""
    for head in first_rows:
        for name, feature in features.items():
            with locating_errors(head.path, 0, name):
                if feature.separator != NONE:
                    _check_brackets(head, name)
                    _check_are_ids(head, name, feature)
                found = _undeclared_notation(head.columns[name], feature)
            if found:
                value = json.dumps(found.value)
                remedy = f"Set features.{name}.{found.key} to {value} if so, or to none."
                raise UserError(f"{head.path}, column {name!r}: {found.evidence}. {remedy}")


def _check_brackets(head: Head, name: str) -> None:
    if notation.are_unquoted_lists(head.columns[name]):
        raise UserError(
            f"{head.path}, column {name!r}: it seems to hold lists in brackets, whose ids have no "
            "quotes. Save them without brackets, joined by a separator, or as lists in Parquet. If "
            f"each text is one id, train with features.{name}.separator=none."
        )


def _check_are_ids(head: Head, name: str, feature: FeatureConfig) -> None:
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
    first_rows: Sequence[Head], features: Mapping[str, FeatureConfig]
) -> dict[str, str]:
    """For each feature with a separator, return the other possible separators inside its ids.

    A head that is evidently joined by another separator adds none.
    """
    signs = {}
    for name, feature in features.items():
        if feature.list_separator:
            found = ""
            for head in first_rows:
                with locating_errors(head.path, 0, name):
                    if not notation.other_separator(head.columns[name], feature, None):
                        _, ids, _ = feature_values(head.columns[name], feature)
                        found += notation.signs_in(ids, notation.SIGNS)
            signs[name] = "".join(sorted(set(found)))
    return signs


def check_separator(
    head: Head, name: str, feature: FeatureConfig, in_ids: str | None, remedy: str
) -> None:
    """Refuse a column whose lists are joined by another separator than the feature's.

    `in_ids` is the feature's entry of `signs_in_ids`, if known. `remedy` has {} for the separator.
    """
    values = head.columns[name]
    location = f"{head.path}, column {name!r}"
    with locating_errors(head.path, 0, name):
        _check_brackets(head, name)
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
