"""Heuristics that tell from a column's first rows how its lists are written.

They find separators, id:weight pairs and padding. `shardline init` uses them to write a config, and
`discovery.survey` to refuse data that a config would misread. The encoder itself never guesses.

A "sign" is a character that might be a separator.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.schema import FeatureConfig
from trainer.data.transforms.parsing.ids import feature_values, flatten, id_keys
from trainer.data.transforms.parsing.printed_lists import is_printed_list
from trainer.data.transforms.parsing.values import as_numpy

_CONTROL = "".join(chr(code) for code in range(1, 32) if chr(code) not in "\t\n\r")
SURE_SIGNS = "|;" + _CONTROL  # ids hardly ever contain these
LIST_SIGNS = SURE_SIGNS + "^\t, "  # usual separators, though names contain the last ones too
RARE_SIGNS = "#~&/_+:->*@!"  # far more often part of an id than a separator
SIGNS = LIST_SIGNS + RARE_SIGNS + "="
PAIR_SIGNS = ":="  # between id and weight; any other sign counts only if weights are fractions
TELLING_ROWS = 10  # fewer examples are no evidence

_INTEGER = r"-?\d+"
_WEIGHT = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_THOUSANDS = r"^\d{1,3}([, ]\d{3}){0,3}$"
_BRACKETED = r"^(\[.*\]|\{.*\}|\(.*\))$"
_NULL = r"(?i)^(null|none|nan|<na>|n/?a|\\n)$"


def share(values: pa.Array, pattern: str) -> float:
    """Return the share of the texts that match, among those that are not empty."""
    if not pa.types.is_string(values.type):
        return 0
    texts = _non_empty(values)
    return pc.match_substring_regex(texts, pattern).true_count / max(len(texts), 1)


def separator_of(values: pa.Array) -> str | None:
    """Return the sign that most likely joins lists of ids in a column's texts."""
    texts = _plain_texts(values)
    for sign in signs_in(texts, LIST_SIGNS + RARE_SIGNS):
        frequency = share(texts, re.escape(sign))
        if sign in SURE_SIGNS:
            joins = frequency >= 0.01
        elif sign in LIST_SIGNS:
            joins = _all_integers(texts, sign) or _parts_recur(texts, sign)
            joins = joins and frequency >= (0.01 if sign == "^" else 0.3)
        else:
            joins = frequency >= 0.3 and _is_evident_separator(texts, sign, min_longest=4)
        if joins:
            return sign
    return None


def evident_separator(values: pa.Array) -> str | None:
    """Return the sign, if there is little doubt that the texts are lists and not single ids."""
    texts = _plain_texts(values)
    for sign in signs_in(texts, LIST_SIGNS + RARE_SIGNS):
        if share(texts, re.escape(sign)) < 0.3:
            continue
        is_name = sign in RARE_SIGNS + " " and not _all_integers(texts, sign)
        if not is_name and _is_evident_separator(texts, sign, 4 if sign in RARE_SIGNS else 2):
            return sign
    return None


def _is_evident_separator(texts: pa.Array, sign: str, min_longest: int) -> bool:
    """Return whether splitting at `sign` gives lists, the longest of `min_longest` ids or more.

    Lists differ in length, unlike ids that are made of several parts.
    """
    parts = pc.count_substring(texts, sign).to_numpy() + 1
    if len(texts) < TELLING_ROWS or not np.ptp(parts) or parts.max() < min_longest:
        return False
    return share(texts, _THOUSANDS) < 1 and (
        _all_integers(texts, sign) or _parts_recur(texts, sign)
    )


def _all_integers(texts: pa.Array, sign: str) -> bool:
    return share(_parts(texts, sign), f"^{_INTEGER}$") == 1


def _parts_recur(texts: pa.Array, sign: str) -> bool:
    """The ids of lists recur in many combinations, unlike the words of names."""
    return 2 * len(_parts(texts, sign).unique()) < len(texts.unique())


def _parts(texts: pa.Array, sign: str) -> pa.Array:
    """Return the ids between the signs, without any weights that follow them."""
    parts = _non_empty(pc.split_pattern(texts, sign).flatten())
    weight = f"[{PAIR_SIGNS}]{_WEIGHT}$"
    return pc.replace_substring_regex(parts, weight, "") if share(parts, weight) == 1 else parts


def signs_in(texts: pa.Array, signs: str) -> str:
    """Return those of `signs` that occur in the texts, once whitespace is trimmed."""
    if not pa.types.is_string(texts.type):
        return ""
    texts = _non_empty(texts)
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), "")[0]
    counts = np.bincount(np.frombuffer(joined.as_buffer(), np.uint8), minlength=256)
    return "".join(sign for sign in signs if counts[ord(sign)])


def suspect_signs(feature: FeatureConfig, in_ids: str | None) -> bytes:
    """Return the characters without which no text is taken for another notation than a feature's.

    `in_ids` is as for `other_separator`.
    """
    own = feature.list_separator or ""
    usual = (in_ids or "") + (own if len(own) == 1 else "")
    return "".join(sign for sign in SIGNS + "[{(" if sign not in usual).encode()


def other_separator(values: pa.Array, feature: FeatureConfig, in_ids: str | None) -> str | None:
    """Return a sign that joins these lists in place of the feature's separator.

    `in_ids` has the signs that the ids held in training, or is None if those are not known.
    """
    texts = _plain_texts(values)
    if not len(texts):
        return None
    is_unsplit = not pc.match_substring(texts, feature.separator).true_count
    if in_ids is None and not is_unsplit:
        return None
    _, ids, _ = feature_values(texts, feature)
    ids = _non_empty(ids).unique()
    for sign in signs_in(ids, LIST_SIGNS + RARE_SIGNS):
        if sign in (in_ids or "") or sign == feature.pair_separator:
            continue
        escaped = re.escape(sign)
        is_common = share(ids, escaped) >= max(0.3, TELLING_ROWS / len(ids))
        if sign in RARE_SIGNS:
            numbers = share(ids, rf"^\d+({escaped}+\d+)+$")
            if is_unsplit and (numbers >= 0.3 or is_common) and in_ids is not None:
                return sign
            continue
        # If training's ids are unknown, only joined integers are evidence. Otherwise, so are
        # joined ids such as i7.
        part = _INTEGER if in_ids is None else r"-?[A-Za-z_-]*\d+"
        part += f"([{PAIR_SIGNS}]{_WEIGHT})?"
        some_are_lists = share(ids, rf"^{part}({escaped}\s*({part})?)+$") > 0
        if some_are_lists and (is_unsplit or share(ids, r"^-?\d+\W")):
            return sign
        is_sure = sign not in ", " or (sign == "," and share(ids, r"\S,\S") > 0)
        if is_unsplit and in_ids is not None and (is_sure or is_common):
            return sign
    return evident_separator(texts) if is_unsplit and in_ids is None else None


def pair_separator_of(values: pa.Array, separator: str | None) -> str | None:
    """Return the sign between each id and its weight, if the lists' parts are such pairs.

    Ids such as genre:12 or age:2 have that form too. A weight is told by being a fraction, or by
    having few values where the ids are many more than one list holds.
    """
    offsets, parts = flatten(values, separator)
    longest = np.diff(offsets).max(initial=0)
    if not pa.types.is_string(parts.type) or longest < 2:
        return None
    texts = _non_empty(parts)
    for sign in signs_in(texts, PAIR_SIGNS + LIST_SIGNS.replace(" ", "")):
        pattern = f"^(?P<id>.+){re.escape(sign)}\\s*(?P<weight>{_WEIGHT.replace('(', '(?:')})$"
        if len(texts) >= TELLING_ROWS and share(texts, pattern) >= 0.9:
            ids, weights = pc.extract_regex(texts, pattern).drop_null().flatten()
            are_counts = len(ids.unique()) > max(len(weights.unique()), 3 * longest)
            if share(weights, r"\.") or (are_counts and sign in PAIR_SIGNS):
                return sign
    return None


def are_small_fractions(values: pa.Array) -> bool:
    """Return whether many texts are fractions that are negative or below 1, as ids never are."""
    return (
        len(values) >= TELLING_ROWS
        and share(values, r"^(-\d*|0?)\.\d*[1-9]\d*([eE][+-]?\d+)?$") > 0.3
    )


def padding_of(offsets: np.ndarray, ids: pa.Array) -> str | None:
    """Return the value that lists are evidently padded with, given the output of `flatten`.

    Padding repeats at one end of many lists, where other ids seldom do, and ids hardly ever lie
    beyond it. A popular id repeats too, but anywhere, or in lists of any length.
    """
    if np.diff(offsets).max(initial=0) < 3:
        return None
    keys, present = id_keys(ids, direct=False)
    lengths = np.diff(offsets)
    starts = offsets[:-1][lengths > 1]
    ends = offsets[1:][lengths > 1]
    in_one_list = np.ones(len(keys), bool)  # whether a value and the next are in the same list
    in_one_list[offsets[1:][lengths > 0] - 1] = False
    # The outermost value of each list and its neighbour: first at the end, then at the start.
    for outer, inner, at_end in ((ends - 1, ends - 2, True), (starts, starts + 1, False)):
        repeated = outer[(keys[outer] == keys[inner]) & present[outer] & present[inner]]
        if len(repeated) < TELLING_ROWS:
            continue
        distinct, first, counts = np.unique(keys[repeated], return_index=True, return_counts=True)
        if counts.max() < 0.8 * len(repeated):
            continue
        candidate = distinct[counts.argmax()]
        # Lists that were padded batch by batch have one length for many rows at a time.
        padded = repeated[keys[repeated] == candidate]
        padded_lengths = lengths[offsets.searchsorted(padded, "right") - 1]
        if np.count_nonzero(np.diff(padded_lengths)) > 0.2 * len(padded_lengths):
            continue
        is_padding = (keys == candidate) & present
        steps = np.diff(is_padding.astype(np.int8))[in_one_list[:-1]]
        begins = int((steps > 0).sum())
        stops = int((steps < 0).sum())
        # Going towards the padded end, ids give way to padding often, and padding to ids seldom.
        outward, inward = (begins, stops) if at_end else (stops, begins)
        if outward >= TELLING_ROWS and inward <= 0.2 * outward:
            value = ids[int(repeated[first[counts.argmax()]])].as_py()
            return str(int(value) if isinstance(value, float) else value).strip()
    return None


def are_unquoted_lists(values: pa.Array) -> bool:
    """Return whether the texts are lists such as [a, b]. Any one alone could be a title."""
    texts = _plain_texts(values)
    texts = texts.filter(pc.invert(pc.match_substring_regex(texts, _NULL)))
    if len(texts) < TELLING_ROWS or share(texts, _BRACKETED) <= 0.9:
        return False
    commas = pc.count_substring(texts, ",").to_numpy()
    is_tuple = share(texts, r"^\(") > 0.5 and not np.ptp(commas)  # one id of several parts
    return bool(commas.any() and not is_tuple)


def _non_empty(texts: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim(texts, " \t\r\n")
    return trimmed.filter(as_numpy(pc.not_equal(trimmed, ""), False))


def _plain_texts(values: pa.Array) -> pa.Array:
    """Return the texts that are neither empty nor printed lists. Other types have none."""
    if not pa.types.is_string(values.type):
        return pa.array([], pa.string())
    return _non_empty(values.filter(~is_printed_list(values)))
