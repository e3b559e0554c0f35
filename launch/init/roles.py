"""What a column is to a model: a number, ids, both, or nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from launch.init.evidence import (
    comes_in_runs,
    distinct_estimate,
    explained,
    is_serial,
    is_smooth,
    shared_values,
    signal_beyond_trend,
)
from launch.init.lists import as_vectors, list_notation
from launch.init.notation import as_numbers, is_time
from launch.init.outcomes import outcome_reason
from launch.init.sample import PLACES, Sample
from launch.init.split_names import words_of
from trainer.core.schema import FeatureConfig
from trainer.data.transforms.decimals import with_whole_ids
from trainer.data.transforms.ids import feature_keys, feature_values, keep
from trainer.data.transforms.notation import separator_of
from trainer.data.transforms.printed_lists import is_printed_list
from trainer.data.transforms.values import BadValueError, plain

LONG_LIST = 200
TELLING_ROWS = 50  # fewer may all differ, or follow the label, by chance
# Standard deviations. The bar is low, as a needless table costs less than a missing one.
BEYOND_TREND = 2
EXACT_FLOATS = 2**53  # float64 rounds larger integers

_ID_WORDS = (
    r"\b(\w*(user|item|movie|ad|product|session|device|shop|site|app)id|ids?|u?uid|guid|code|key"
    r"|sku|zip|postcode|hash|category|type|class|idx|index)\b"
)
_THING_WORDS = (
    r"\b(user|customer|item|product|movie|film|video|song|track|article|ad|campaign|shop|store"
    r"|seller|brand|author|artist|site|app|device|city|region|country|genre|tag)$"
)
_NUMBER_WORDS = (
    r"^(n|num|number)\b|\b(counts?|cnt|total|sum|age|price|amount|duration|days|seconds|minutes"
    r"|length|size|quantity|qty|views|clicks|visits)\b"
)
_TIME_WORDS = r"\b(time|timestamp|datetime|date|ts|epoch|at|when|day|hour)\b"
_TIME = "it is a time, and later ones would all be new"


class Unusable(Exception):
    """Its argument says why."""


@dataclass(frozen=True)
class IdColumn:
    """What a column of ids needs of its feature and its table."""

    keys: np.ndarray  # the distinct ones in the sample
    distinct: int  # an estimate, for the whole data
    is_list: bool
    notation: FeatureConfig  # its separators, padding and pooling
    max_length: int | None
    is_sorted: bool  # the rows, by this column


@dataclass(frozen=True)
class Trend:
    """Integers whose size predicts the label. They may be ids still, if given out in order."""

    as_ids: IdColumn
    seems_ids: bool  # by its name, or as single values depart from the trend


@dataclass(frozen=True)
class Roles:
    """The columns for `data.dense` and for `features`. One that is in doubt is in both."""

    dense: list[str]
    ids: dict[str, IdColumn]
    notes: list[str]


@dataclass(frozen=True)
class _Column:
    """One column of the sample, with all that it is judged by."""

    name: str
    values: pa.Array
    numbers: np.ndarray | None  # the values as float64, if they are numbers
    sample: Sample
    labels: Sequence[str]  # the names of the sample's labels
    decimal: str | None

    @property
    def words(self) -> str:
        return " ".join(words_of(self.name))


def find_roles(sample: Sample, labels: Sequence[str], decimal: str | None) -> Roles:
    """Judge each column by itself, and then each `Trend` against the columns of ids."""
    found: dict[str, IdColumn | Trend | None] = {}
    roles = Roles([], {}, [])
    for name in sample.columns:
        try:
            found[name] = _role_of(name, sample, labels, decimal)
        except Unusable as reason:
            roles.notes.append(f"{name!r} is left out: {reason}.")
    plain_ids = {name: role for name, role in found.items() if isinstance(role, IdColumn)}
    for name, role in found.items():
        if role is None:
            roles.dense.append(name)
        elif isinstance(role, IdColumn):
            roles.ids[name] = role
        else:
            _settle(name, role, plain_ids, roles)
    return roles


def _settle(name: str, trend: Trend, plain_ids: dict[str, IdColumn], roles: Roles) -> None:
    """Add a column with a trend to the dense ones, to the ids, or to both."""
    own = trend.as_ids.keys
    seems_ids = trend.seems_ids
    for other, ids in plain_ids.items():
        share, by_chance = shared_values(own, ids.keys)
        is_beyond_chance = share > max(0.5, 2 * by_chance)
        # An unnamed column may itself hold numbers, with the same round values as this one.
        if is_beyond_chance and _is_named_as_ids(" ".join(words_of(other))):
            roles.ids[name] = trend.as_ids
            return
        is_same_range = share > 0.9 and len(own) > 0.9 * len(ids.keys)
        seems_ids = seems_ids or is_beyond_chance or is_same_range
    roles.dense.append(name)
    if seems_ids:
        roles.ids[name] = trend.as_ids
        roles.notes.append(
            f"{name!r} is both dense and a feature: its size predicts the label, yet it may be ids."
        )


def _role_of(
    name: str, sample: Sample, labels: Sequence[str], decimal: str | None
) -> IdColumn | Trend | None:
    """None: it is a dense number, or a vector."""
    values = plain(sample.columns[name])
    if is_time(values):
        raise Unusable(_TIME)
    if (vectors := as_vectors(values, " ".join(words_of(name)), sample, decimal)) is not None:
        vectors = np.nan_to_num(vectors)
        if not np.ptp(vectors, axis=0).any():
            raise _constant(sample)
        column = _Column(name, values, None, sample, labels, decimal)
        _refuse_if_outcome(column, np.abs(vectors).sum(axis=1))
        return None
    try:
        numbers = as_numbers(values, sample, decimal)
        column = _Column(name, values, numbers, sample, labels, decimal)
        if numbers is None or not _is_dense(column, numbers):
            return _ids(column)
    except BadValueError as error:
        raise Unusable(error.problem.rstrip(".")) from None
    _refuse_if_outcome(column, np.where(np.isnan(numbers), 0, numbers))
    _refuse_if_outcome(column, ~np.isnan(numbers))  # where there is a value, it may be 0
    return _trend(column, numbers)


def _is_dense(column: _Column, numbers: np.ndarray) -> bool:
    """Integers are codes, unless their name or the label shows that their size matters."""
    sample = column.sample
    words = column.words
    known = numbers[~np.isnan(numbers)]
    is_rounded = _has_long_integers(column.values, numbers)
    is_constant = len(np.unique(numbers, equal_nan=True)) < 2
    if is_constant and not is_rounded:
        raise _constant(sample)
    if re.search(_TIME_WORDS, words) and np.quantile(known, 0.5, method="lower") > 1e7:
        raise Unusable(_TIME)
    if _is_criteo(sample):
        return column.name.startswith("I")
    if is_rounded and (is_constant or not re.search(_NUMBER_WORDS, words)):
        return False
    edges = np.unique(np.quantile(known, np.linspace(0, 1, 33), method="lower"))
    bins = edges.searchsorted(numbers)
    distinct = np.unique(known)
    whole = np.mean(distinct == np.round(distinct))  # a stray fraction makes no measurement
    if whole > 0.5 and _is_named_as_ids(words):
        return False
    if whole > 0.99 and not re.search(_NUMBER_WORDS, words):
        is_telling = any(is_smooth(numbers, bins, labels) for labels in sample.labels)
        if is_serial(known, sample.total) or not is_telling:
            return False
    _refuse_if_telling(bins, sample)
    return True


def _trend(column: _Column, numbers: np.ndarray) -> Trend | None:
    """None: the dense column cannot be ids, by its name, its format or its values."""
    known = numbers[~np.isnan(numbers)]
    is_whole = (known == np.round(known)).all()
    if not is_whole or _is_criteo(column.sample) or re.search(_NUMBER_WORDS, column.words):
        return None
    try:
        as_ids = _ids(column)
    except (BadValueError, Unusable):  # such as values that never recur, which no table could learn
        return None
    beyond_trend = max(signal_beyond_trend(numbers, x) for x in column.sample.labels)
    return Trend(as_ids, beyond_trend > BEYOND_TREND or bool(re.search(_THING_WORDS, column.words)))


def _has_long_integers(values: pa.Array, numbers: np.ndarray) -> bool:
    """Return whether `numbers` has lost digits of several values. One may mark the gaps."""
    if pa.types.is_floating(values.type):
        return False
    large = values.filter(np.abs(numbers) >= EXACT_FLOATS).unique().cast(pa.string())
    return pc.match_substring_regex(large, r"^\s*[+-]?\d+(\.0*)?\s*$").true_count > 1


def _is_named_as_ids(words: str) -> bool:
    is_counted = re.search(_NUMBER_WORDS, words.rpartition(" ")[2])  # as is item_id_count
    return bool(re.search(_ID_WORDS, words)) and not is_counted


def _is_criteo(sample: Sample) -> bool:
    return bool(sample.text and sample.text.dialect.is_criteo)


def _ids(column: _Column) -> IdColumn:
    sample = column.sample
    values = column.values
    separator = separator_of(values)
    if sample.text and values.type == pa.string() and (column.numbers is not None or not separator):
        values = with_whole_ids(values, sample.text.dialect.delimiter, column.decimal)
        separator = None
    notation = list_notation(values, separator)
    offsets, flat, _ = feature_values(values, notation)
    keys, present = feature_keys(flat, notation, direct=False)
    is_printed = values.type == pa.string() and is_printed_list(values).mean() > 0.1
    is_list = bool(separator or is_printed) or pa.types.is_nested(values.type)
    distinct, counts = np.unique(keys[present], return_counts=True)
    if len(distinct) + (not present.all() or (np.diff(offsets) == 0).any()) < 2:
        raise _constant(sample)
    # The sum of a row's keys stands for its list. It is 0 for no ids, and for the id 0.
    sums = np.concatenate([[0], np.cumsum(np.where(present, keys, 0))])
    _refuse_if_outcome(column, np.diff(sums[offsets]))
    lengths = np.diff(keep(offsets, keys, present, max_length=None)[0])
    _refuse_if_outcome(column, lengths > 0)
    scale = sample.total / len(values)
    # Each further stretch of sorted rows would bring as many new ids.
    is_sorted = not is_list and len(distinct) > 2 * PLACES and comes_in_runs(keys[present])
    estimate = round(scale * len(distinct)) if is_sorted else distinct_estimate(counts, 1 / scale)
    if counts.sum() >= TELLING_ROWS and estimate > 0.9 * scale * counts.sum():
        raise Unusable(
            "it is a row id, or differs in nearly every row. Only data.dense could use it"
        )
    if not is_list:
        _refuse_if_telling(keys, sample)
    max_length = LONG_LIST if lengths.max() > LONG_LIST else None
    return IdColumn(distinct, estimate, is_list, notation, max_length, is_sorted)


def _constant(sample: Sample) -> Unusable:
    is_part = sample.rows < sample.total
    return Unusable("it has only one value" + is_part * " in the sample. If it has others, add it")


def _refuse_if_outcome(column: _Column, codes: np.ndarray) -> None:
    labels = dict(zip(column.labels, column.sample.labels, strict=True))
    if reason := outcome_reason(column.words, codes, labels):
        raise Unusable(reason)


def _refuse_if_telling(codes: np.ndarray, sample: Sample) -> None:
    if len(codes) >= TELLING_ROWS and max(explained(codes, x) for x in sample.labels) > 0.95:
        raise Unusable("it gives the label away. If it is known beforehand, add it")
