"""Turns a column of ids, of any type, into bags of table rows.

Each id first becomes an int64 key: an integer is its own key however it is written, and any other
text is hashed. The key is then the row (`ids: direct`), is hashed to one (`ids: hash`), or stays
as it is for a keyed table. Stored tables depend on this mapping, so it must never change.
`records/packing_kernels.py` repeats it for the plainest values.

Lists are jagged, as in TorchRec: `offsets` [samples + 1] into flat values [ids].
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from trainer.core.hashing import NO_GROUP, hash_rows, text_keys
from trainer.core.schema import MAX_BAG_LENGTH, NONE, FeatureConfig, TableConfig
from trainer.data.transforms.parsing.printed_lists import is_plain_text, split_texts
from trainer.data.transforms.parsing.values import (
    BadValueError,
    as_numpy,
    as_type,
    may_hold,
    plain,
    refuse,
    within_lists,
)

_INTEGER = r"^-?(0|[1-9]\d*)$"
_WHOLE_FLOAT = r"^(-?(0|[1-9]\d*))\.0+$"
# How programs print a large float. Hexadecimal ids such as 12e45678 have no point and no plus.
_EXPONENT = r"^-?\d(\.\d+[eE]\+?|[eE]\+)\d+$"
# How programs print booleans and nulls. NA and None stay ids, as they often are.
SPELLINGS = {"false": "0", "true": "1", "null": "", "nan": "", "<na>": "", "\\n": ""}
_SAFE_DIGITS = 18  # so many always fit an int64
_LOST_DIGITS = "is a large float, and may have lost digits. Save ids as integers or text."


def bags(
    column: pa.Array,
    feature: FeatureConfig,
    table: TableConfig,
    is_list: bool = False,
    dtype: DTypeLike = np.int64,
) -> pa.LargeListArray:
    """Return each sample's table rows, or keys. Nulls, NaNs, empty strings and padding are no ids.

    `is_list` says that the model was trained on lists, so plain text is refused.
    """
    column = plain(column)
    if is_list and pa.types.is_string(column.type):
        problem = "is text, and the model was trained on lists. Give lists, or their separator."
        refuse(is_plain_text(column), column, problem)
    offsets, ids, _ = feature_values(column, feature)
    with within_lists(offsets):
        keys, present = feature_keys(ids, feature, table.ids == "direct")
        if table.rows and table.ids == "direct":
            refuse(
                present & ((keys < 0) | (keys >= table.rows)),
                ids,
                f"is out of range: under `ids: direct`, table {feature.table!r} takes 0 to "
                f"{table.rows - 1}. Raise its rows, or use `ids: hash`.",
            )
    offsets, keys = keep(offsets, keys, present, feature.max_length)
    lengths = np.diff(offsets)
    if lengths.max(initial=0) > MAX_BAG_LENGTH:
        problem = f"it has {lengths.max():,} ids, and the limit is {MAX_BAG_LENGTH:,}."
        raise BadValueError(int(lengths.argmax()), f"{problem} Give the feature a max_length.")
    if table.rows and table.ids == "hash":
        keys = hash_rows(keys, table.rows, dtype)
    return pa.LargeListArray.from_arrays(offsets, keys.astype(dtype, copy=False))


def bag_texts(column: pa.Array, feature: FeatureConfig) -> pa.LargeListArray | None:
    """Return the texts of the ids that `bags` keeps, or None if the column has only numbers."""
    offsets, ids, _ = feature_values(column, feature)
    if pa.types.is_signed_integer(ids.type) or pa.types.is_floating(ids.type):
        return None
    keys, present = feature_keys(ids, feature, direct=False)
    offsets, kept = keep(offsets, np.arange(len(ids)), present, feature.max_length)
    return pa.LargeListArray.from_arrays(offsets, id_texts(ids, keys).take(kept))


def id_texts(ids: pa.Array, keys: np.ndarray) -> pa.LargeStringArray:
    """Return the text that each of the ids' `keys` is the hash of, or null for an integer id."""
    texts = pc.utf8_trim_whitespace(ids.cast(pa.large_string()).fill_null(""))
    return pc.if_else(text_keys(texts) == keys, texts, None)


def groups(column: pa.Array) -> np.ndarray:
    """Return each sample's GAUC group as an int64 key, or NO_GROUP where it has no id."""
    if pa.types.is_nested(column.type):
        raise BadValueError(
            0, f"a value of type {column.type} is not a group. That is a single id."
        )
    keys, present = id_keys(plain(column), direct=False)
    return np.where(present, keys, NO_GROUP)


def slice_texts(column: pa.Array, bag: FeatureConfig | None) -> pa.LargeListArray:
    """Return each sample's values to slice metrics by: its one, a list's, or the ids of a `bag`.

    The bag's `max_length` limits only what the model sees.
    """
    offsets, values = feature_values(column, bag)[:2] if bag else flatten(column, NONE)
    with within_lists(offsets):
        texts = as_type(values, pa.string())
        if bag:
            _, present = feature_keys(values, bag, direct=False)
        else:
            present = ~as_numpy(values.is_null(nan_is_null=True), True)
    offsets, kept = keep(offsets, np.arange(len(texts)), present, None)
    return pa.LargeListArray.from_arrays(offsets, texts.take(kept))


def keep(
    offsets: np.ndarray, values: np.ndarray, present: np.ndarray, max_length: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Filter jagged `values` by the mask `present`, and keep each list's last `max_length`.

    Returns the new offsets and values.
    """
    if not present.all():
        offsets = _offsets(present)[offsets]
        values = values[present]
    if max_length is not None and np.diff(offsets).max(initial=0) > max_length:
        distance_to_end = np.repeat(offsets[1:], np.diff(offsets)) - np.arange(len(values))
        is_kept = distance_to_end <= max_length
        offsets = _offsets(is_kept)[offsets]
        values = values[is_kept]
    return offsets, values


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def flatten(column: pa.Array, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Return a column's offsets [samples + 1] and flat values.

    Text is split into lists first, and a scalar counts as a list of one.
    """
    column = plain(column)
    if pa.types.is_string(column.type) and separator != NONE:
        column = split_texts(column, separator)
    if not hasattr(column.type, "value_field"):
        return np.arange(len(column) + 1), column
    return _offsets(as_numpy(pc.list_value_length(column), 0)), plain(column.flatten())


def feature_values(
    column: pa.Array, feature: FeatureConfig
) -> tuple[np.ndarray, pa.Array, pa.Array | None]:
    """Return a feature's offsets [samples + 1], its ids [ids] and its weights [ids].

    The weights are text, and None unless the column holds pairs such as id:weight.
    """
    offsets, values = flatten(column, feature.separator)
    separator = feature.pair_separator
    if not separator or pa.types.is_nested(values.type):
        return offsets, values, None
    texts = values.cast(pa.string()).fill_null("")
    # An id with no weight gets an empty one, so that every text splits in two.
    has_weight = pc.match_substring(texts, separator)
    texts = pc.if_else(has_weight, texts, pc.binary_join_element_wise(texts, "", separator))
    pairs = pc.split_pattern(texts, separator, max_splits=1, reverse=True)
    return offsets, pc.list_element(pairs, 0), pc.list_element(pairs, 1)


def feature_keys(
    ids: pa.Array, feature: FeatureConfig, direct: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Like `id_keys`, but the feature's padding counts as no id."""
    if feature.padding_id is None:
        return id_keys(ids, direct)
    keys, present = id_keys(ids, direct=False)
    padding, _ = id_keys(pa.array([feature.padding_id]), direct=False)
    present = present & (keys != padding[0])
    return id_keys(pc.if_else(present, ids, None), direct) if direct else (keys, present)


def id_keys(ids: pa.Array, direct: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return an int64 key for each value [ids], and a mask of the values that are ids [ids].

    With `direct`, text that is not an integer is refused and not hashed.
    """
    kind = ids.type
    if pa.types.is_nested(kind) or (pa.types.is_temporal(kind) and not pa.types.is_date(kind)):
        raise BadValueError(
            0, f"a value of type {kind} is not an id. Use integers, strings or lists."
        )
    if pa.types.is_floating(kind):
        return _float_keys(ids)
    beyond_int64 = kind == pa.uint64() and (pc.max(ids).as_py() or 0) >= 2**63
    if (pa.types.is_integer(kind) and not beyond_int64) or pa.types.is_boolean(kind):
        present = as_numpy(ids.is_valid(), False) if ids.null_count else np.ones(len(ids), bool)
        return as_numpy(ids.cast(pa.int64()), 0), present

    if pa.types.is_decimal(kind):  # a zero with many decimal places is printed as 0E-18
        ids = pc.replace_substring_regex(ids.cast(pa.string()), r"^0E-\d+$", "0")
    try:
        coded = ids.cast(pa.string()).fill_null("").dictionary_encode()
    except pa.ArrowInvalid:
        raise BadValueError(0, "its bytes are not UTF-8. Save binary ids as hexadecimal.") from None
    # Each distinct text is parsed once.
    codes = coded.indices.to_numpy()
    try:
        keys, present = _string_keys(coded.dictionary, direct)
    except BadValueError as error:
        error.index = int(np.argmax(codes == error.index))
        raise
    return keys[codes], present[codes]


def _float_keys(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    floats = as_numpy(ids.cast(pa.float64()), np.nan)
    present = ~np.isnan(floats)
    floats = np.where(present, floats, 0)
    mantissa_bits = {16: 11, 32: 24, 64: 53}[ids.type.bit_width]
    refuse(np.abs(floats) > 2**mantissa_bits, ids, _LOST_DIGITS)
    refuse(floats % 1 != 0, ids, "is not a whole number. Measurements belong under data.dense.")
    return floats.astype(np.int64), present


def _string_keys(strings: pa.Array, direct: bool) -> tuple[np.ndarray, np.ndarray]:
    texts = _canonical(strings)
    lengths = pc.binary_length(texts).to_numpy()
    integer = as_numpy(pc.match_substring_regex(texts, _INTEGER), False)
    if direct:
        problem = "is not an integer, which `ids: direct` needs. Use `ids: hash` for this table."
        refuse((lengths > 0) & ~integer, texts, problem)

    # An integer beyond int64 is hashed as text; as a direct id, its -1 is out of range.
    if lengths[integer].max(initial=0) > _SAFE_DIGITS:
        integer = integer & _in_range(texts, 2**63 - 1, 2**63)
    keys = np.full(len(texts), -1) if direct else text_keys(texts)
    keys[integer] = texts.filter(integer).cast(pa.int64()).to_numpy()
    return keys, lengths > 0


def _canonical(strings: pa.Array) -> pa.Array:
    """Return each id in its canonical spelling, and a missing id as an empty string."""
    texts = pc.utf8_trim_whitespace(strings)
    words = pc.index_in(pc.ascii_lower(texts), pa.array(SPELLINGS.keys()))
    if words.null_count < len(words):
        texts = pc.coalesce(pa.array(SPELLINGS.values()).take(words), texts)
    if not may_hold(texts, b".+"):
        return texts
    refuse(pc.match_substring_regex(texts, _EXPONENT), texts, _LOST_DIGITS)
    whole = pc.replace_substring_regex(texts, _WHOLE_FLOAT, r"\1")
    was_float = as_numpy(pc.not_equal(whole, texts), False)
    refuse(was_float & ~_in_range(whole, 2**53, 2**53), texts, _LOST_DIGITS)
    return whole


def _in_range(digits: pa.Array, positive: int, negative: int) -> np.ndarray:
    """Whether each decimal numeral lies in [-negative, positive], however long it is."""
    limit = pc.if_else(pc.starts_with(digits, "-"), f"{negative:020}", f"{positive:020}")
    magnitude = pc.ascii_lpad(pc.ascii_ltrim(digits, "-"), 20, "0")
    within = pc.and_(pc.equal(pc.binary_length(magnitude), 20), pc.less_equal(magnitude, limit))
    return as_numpy(within, False)
