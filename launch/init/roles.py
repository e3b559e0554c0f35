"""Decides what each sampled column is to a model: a dense input, a sparse feature, both or neither.

Text and lists are ids, and fractions and vectors are dense. Whole numbers are the hard case: they
are ids unless their name or the label shows that their size matters. A time gives its hour and
weekday. Constants, row ids and columns that leak the label are left out, each with a note.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from launch.init.evidence import (
    comes_in_runs,
    distinct_estimate,
    is_serial,
    is_smooth,
    shared_values,
    signal_beyond_trend,
)
from launch.init.expressions import TimePart, time_parts
from launch.init.lists import as_vectors, list_notation
from launch.init.notation import as_numbers, is_time
from launch.init.outcomes import gives_away, outcome_reason
from launch.init.sample import STRETCHES, Sample
from launch.init.split_names import words_of
from trainer.core.schema import FeatureConfig
from trainer.data.transforms.parsing.decimals import with_whole_ids
from trainer.data.transforms.parsing.ids import feature_keys, feature_values, keep
from trainer.data.transforms.parsing.notation import separator_of
from trainer.data.transforms.parsing.printed_lists import is_printed_list
from trainer.data.transforms.parsing.values import BadValueError, plain

MAX_LIST_LENGTH = 200  # a column with longer lists gets this as its max_length
MIN_ROWS = 50  # fewer may all differ, or follow the label, by chance
# By how many standard deviations single values must depart from a trend to count as ids. The bar is
# low, as a needless table costs less than a missing one.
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


class _UnusableColumnError(Exception):
    """A column has to be left out. The argument says why, in words for the user."""


class _TimeError(Exception):
    """A column is a time, of which later ones would all be new. A Unix time has its `numbers`."""

    def __init__(self, numbers: np.ndarray | None = None) -> None:
        self.numbers = numbers


@dataclass(frozen=True)
class IdRole:
    """A column of ids, with what is needed to write its feature and to size its table."""

    keys: np.ndarray  # the sample's distinct ids as int64 keys, sorted
    distinct: int  # an estimate, for the whole data
    is_list: bool
    notation: FeatureConfig  # its separators, padding and pooling, and its table if that is known
    max_length: int | None
    is_sorted: bool  # whether the rows are sorted by this column


@dataclass(frozen=True)
class _Trend:
    """Integers whose size predicts the label. They may still be ids that were issued in order."""

    as_ids: IdRole
    seems_ids: bool  # by its name, or as single values depart from the trend


@dataclass(frozen=True)
class Roles:
    """The columns for `data.dense` and for `features`. A column that is in doubt is in both."""

    dense: list[str]
    ids: dict[str, IdRole]
    derived: dict[str, TimePart]  # those of the `ids` that are no column of the data
    notes: list[str]  # for the user, on the columns that are left out or in doubt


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
        return _words(self.name)


def find_roles(
    sample: Sample,
    labels: Sequence[str],
    decimal: str | None,
    known: Roles | None = None,
    left_out: Collection[str] = (),
) -> Roles:
    """Give each column its role. `labels` has the labels' names, and `decimal` the decimal sign.

    Each column is first judged by itself. Integers with a trend are then compared with the columns
    that are clearly ids, as sharing their values suggests ids too. Not judged are those whose roles
    are `known`, and those to be `left_out`.
    """
    found: dict[str, IdRole | _Trend | None] = {}
    roles = Roles(dense=[], ids={}, derived={}, notes=[])
    if known:
        found |= dict.fromkeys(known.dense)
    for name, ids in known.ids.items() if known else ():
        values = feature_values(sample.columns[name], ids.notation)[1]
        found[name] = replace(ids, keys=np.unique(feature_keys(values, ids.notation, False)[0]))
    for name in sample.columns:
        if name in found or name in left_out:
            continue
        try:
            try:
                found[name] = _role_of(name, sample, labels, decimal)
            except _TimeError as time:
                found |= _parts_of_time(name, time.numbers, sample, labels, roles)
        except _UnusableColumnError as reason:
            roles.notes.append(f"{name!r} is left out: {reason}.")
    clear_ids = {name: role for name, role in found.items() if isinstance(role, IdRole)}
    for name, role in found.items():
        if role is None:
            roles.dense.append(name)
        elif isinstance(role, IdRole):
            roles.ids[name] = role
        else:
            _add_trend(name, role, clear_ids, roles)
    return roles


def _parts_of_time(
    name: str, numbers: np.ndarray | None, sample: Sample, labels: Sequence[str], roles: Roles
) -> dict[str, IdRole]:
    """Return a time's hour and weekday as ids, as far as they vary, and add them to the derived."""
    taken = [*sample.columns, *labels, *roles.derived]
    parts = time_parts(name, plain(sample.columns[name]), numbers, taken)
    if not parts:
        raise _UnusableColumnError(
            "it is a time, in a form that is not certain. Derive its hour under data.derive"
        )
    ids = {}
    for new, part in parts.items():
        if len(part.values.drop_null().unique()) > 1:
            ids[new] = _as_ids(_Column(name, part.values, None, sample, labels, None))
    if not ids:
        raise _UnusableColumnError("it is a time, whose hour and weekday do not vary")
    roles.derived.update({new: parts[new] for new in ids})
    roles.notes.append(f"{name!r} is a time, and gives {' and '.join(map(repr, ids))}, in UTC.")
    return ids


def _add_trend(name: str, trend: _Trend, clear_ids: dict[str, IdRole], roles: Roles) -> None:
    """Add a column with a trend to the dense ones, to the ids, or to both."""
    own = trend.as_ids.keys
    seems_ids = trend.seems_ids
    for other, ids in clear_ids.items():
        share, by_chance = shared_values(own, ids.keys)
        is_beyond_chance = share > max(0.5, 2 * by_chance)
        # Only a column that is named as ids settles it. Any other may itself hold quantities, with
        # the same round values as this one.
        if is_beyond_chance and _is_named_as_ids(_words(other)):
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
) -> IdRole | _Trend | None:
    """Judge one column by itself. Return None if it is only dense, as a number or a vector."""
    values = plain(sample.columns[name])
    if is_time(values):
        raise _TimeError
    vectors = as_vectors(values, _words(name), sample, decimal)
    if vectors is not None:
        vectors = np.nan_to_num(vectors)
        if not np.ptp(vectors, axis=0).any():
            raise _constant_error(sample)
        column = _Column(name, values, None, sample, labels, decimal)
        _refuse_if_outcome(column, np.abs(vectors).sum(axis=1))
        return None
    try:
        numbers = as_numbers(values, sample, decimal)
        column = _Column(name, values, numbers, sample, labels, decimal)
        if numbers is None or not _is_dense(column, numbers):
            return _as_ids(column)
    except BadValueError as error:
        raise _UnusableColumnError(error.problem.rstrip(".")) from None
    _refuse_if_outcome(column, np.where(np.isnan(numbers), 0, numbers))
    _refuse_if_outcome(column, ~np.isnan(numbers))  # having a value at all, even 0, may leak too
    return _as_trend(column, numbers)


def _is_dense(column: _Column, numbers: np.ndarray) -> bool:
    """Return whether a column of numbers is a quantity. Integers are ids unless shown otherwise."""
    sample = column.sample
    words = column.words
    known = numbers[~np.isnan(numbers)]
    is_rounded = _has_long_integers(column.values, numbers)
    is_constant = len(np.unique(numbers, equal_nan=True)) < 2
    if is_constant and not is_rounded:
        raise _constant_error(sample)
    if re.search(_TIME_WORDS, words) and np.quantile(known, 0.5, method="lower") > 1e7:  # Unix time
        raise _TimeError(numbers)
    if _is_criteo(sample):
        return column.name.startswith("I")
    if is_rounded and (is_constant or not re.search(_NUMBER_WORDS, words)):
        return False
    # Up to 32 quantile bins.
    edges = np.unique(np.quantile(known, np.linspace(0, 1, 33), method="lower"))
    bins = edges.searchsorted(numbers)
    distinct = np.unique(known)
    whole_share = np.mean(distinct == np.round(distinct))  # a stray fraction makes no measurement
    if whole_share > 0.5 and _is_named_as_ids(words):
        return False
    if whole_share > 0.99 and not re.search(_NUMBER_WORDS, words):
        predicts_label = any(is_smooth(numbers, bins, labels) for labels in sample.labels)
        if is_serial(known, sample.total) or not predicts_label:
            return False
    _refuse_if_label_copy(bins, sample)
    return True


def _as_trend(column: _Column, numbers: np.ndarray) -> _Trend | None:
    """Return a dense column's reading as ids, or None if its name or values rule that out."""
    known = numbers[~np.isnan(numbers)]
    is_whole = (known == np.round(known)).all()
    if not is_whole or _is_criteo(column.sample) or re.search(_NUMBER_WORDS, column.words):
        return None
    try:
        as_ids = _as_ids(column)
    except (BadValueError, _UnusableColumnError):
        # For example, its values never recur, so no table could learn them.
        return None
    signals = (signal_beyond_trend(numbers, labels) for labels in column.sample.labels)
    beyond_trend = max(signals, default=0)
    is_named_as_thing = bool(re.search(_THING_WORDS, column.words))
    return _Trend(as_ids, seems_ids=beyond_trend > BEYOND_TREND or is_named_as_thing)


def _has_long_integers(values: pa.Array, numbers: np.ndarray) -> bool:
    """Return whether float64 has rounded several of the values, as it would 19-digit ids.

    A single such value may be a marker for missing ones.
    """
    if pa.types.is_floating(values.type):
        return False
    large = values.filter(np.abs(numbers) >= EXACT_FLOATS).unique().cast(pa.string())
    return pc.match_substring_regex(large, r"^\s*[+-]?\d+(\.0*)?\s*$").true_count > 1


def _words(name: str) -> str:
    """Spell a column's name as the patterns above expect it: userID gives "user id"."""
    return " ".join(words_of(name))


def _is_named_as_ids(words: str) -> bool:
    is_counted = re.search(_NUMBER_WORDS, words.rpartition(" ")[2])  # as in item_id_count
    return bool(re.search(_ID_WORDS, words)) and not is_counted


def _is_criteo(sample: Sample) -> bool:
    return bool(sample.text and sample.text.dialect.is_criteo)


def _as_ids(column: _Column) -> IdRole:
    """Read a column as ids, as training would, and refuse it if no table could learn from it."""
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
    has_gaps = not present.all() or (np.diff(offsets) == 0).any()
    if len(distinct) + has_gaps < 2:  # being empty counts as a value
        raise _constant_error(sample)

    # The sum of a row's keys stands for its list. It is 0 for no ids, and for the id 0.
    sums = np.concatenate([[0], np.cumsum(np.where(present, keys, 0))])
    _refuse_if_outcome(column, np.diff(sums[offsets]))
    lengths = np.diff(keep(offsets, keys, present, max_length=None)[0])
    _refuse_if_outcome(column, lengths > 0)

    scale = sample.total / len(values)
    # In sorted data, the rows outside the sample have new ids at the same rate as those inside.
    is_sorted = not is_list and len(distinct) > 2 * STRETCHES and comes_in_runs(keys[present])
    estimate = round(scale * len(distinct)) if is_sorted else distinct_estimate(counts, 1 / scale)
    if counts.sum() >= MIN_ROWS and estimate > 0.9 * scale * counts.sum():
        raise _UnusableColumnError(
            "it is a row id, or differs in nearly every row. Only data.dense could use it"
        )
    if not is_list:
        _refuse_if_label_copy(keys, sample)
    max_length = MAX_LIST_LENGTH if lengths.max() > MAX_LIST_LENGTH else None
    return IdRole(
        keys=distinct,
        distinct=estimate,
        is_list=is_list,
        notation=notation,
        max_length=max_length,
        is_sorted=is_sorted,
    )


def _constant_error(sample: Sample) -> _UnusableColumnError:
    reason = "it has only one value"
    if sample.rows < sample.total:
        reason += " in the sample. If it has others, add it"
    return _UnusableColumnError(reason)


def _refuse_if_outcome(column: _Column, codes: np.ndarray) -> None:
    """Refuse a column whose `codes` [rows] are set only where a label is 1."""
    labels = dict(zip(column.labels, column.sample.values, strict=True))
    if reason := outcome_reason(column.words, codes, labels):
        raise _UnusableColumnError(reason)


def _refuse_if_label_copy(codes: np.ndarray, sample: Sample) -> None:
    """Refuse a column whose `codes` [rows] all but determine a label."""
    if len(codes) < MIN_ROWS:
        return
    if any(gives_away(codes, values) for values in sample.values):
        raise _UnusableColumnError("it gives the label away. If it is known beforehand, add it")
