"""What some rows of a column show of how its lists are written: separators, pairs and padding."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.ids import flatten, id_keys
from trainer.data.printed import is_printed_list
from trainer.data.values import as_numpy

_CONTROL = "".join(chr(code) for code in range(1, 32) if chr(code) not in "\t\n\r")
SURE_SIGNS = "|;" + _CONTROL  # which ids hardly ever hold
LIST_SIGNS = SURE_SIGNS + "^\t, "  # the last of which names hold too
RARE_SIGNS = "#~&/_+:-"  # which are far more often part of an id
PAIR_SIGNS = ":="
TELLING_ROWS = 10

_INTEGER = r"-?\d+"
_WEIGHT = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_THOUSANDS = r"^\d{1,3}([, ]\d{3}){0,3}$"
_BRACKETED = r"^(\[.*\]|\{.*\}|\(.*\))$"


def share(values: pa.Array, pattern: str) -> float:
    """Return the share of the texts that match, among those that are not empty."""
    if not pa.types.is_string(values.type):
        return 0
    texts = _filled(values)
    return pc.match_substring_regex(texts, pattern).true_count / max(len(texts), 1)


def separator_of(values: pa.Array) -> str | None:
    """Return the sign that most likely joins lists of ids in a column's texts."""
    texts = _unprinted(values)
    for sign in signs_in(texts, LIST_SIGNS + RARE_SIGNS):
        held = share(texts, re.escape(sign))
        if sign in SURE_SIGNS:
            joins = held >= 0.01
        elif sign in LIST_SIGNS:
            joins = _all_integers(texts, sign) or _parts_recur(texts, sign)
            joins = joins and held >= (0.01 if sign == "^" else 0.3)
        else:
            joins = held >= 0.3 and _joins_evidently(texts, sign, most_parts=4)
        if joins:
            return sign
    return None


def evident_separator(values: pa.Array) -> str | None:
    """Return the sign, if there is little doubt that the texts are lists and not single ids."""
    texts = _unprinted(values)
    for sign in signs_in(texts, LIST_SIGNS):
        is_prose = sign == " " and not _all_integers(texts, sign)
        if share(texts, re.escape(sign)) >= 0.3 and not is_prose and _joins_evidently(texts, sign):
            return sign
    return None


def _joins_evidently(texts: pa.Array, sign: str, most_parts: int = 2) -> bool:
    """Lists differ in length, unlike ids that are made of several parts."""
    parts = pc.count_substring(texts, sign).to_numpy() + 1
    if len(texts) < TELLING_ROWS or not np.ptp(parts) or parts.max() < most_parts:
        return False
    return share(texts, _THOUSANDS) < 1 and (
        _all_integers(texts, sign) or _parts_recur(texts, sign)
    )


def _all_integers(texts: pa.Array, sign: str) -> bool:
    return share(_parts(texts, sign), f"^{_INTEGER}$") == 1


def _parts_recur(texts: pa.Array, sign: str) -> bool:
    """The parts of a list recur in other company, unlike those of a name."""
    return 2 * len(_parts(texts, sign).unique()) < len(texts.unique())


def _parts(texts: pa.Array, sign: str) -> pa.Array:
    """Return the ids between the signs, without any weights that follow them."""
    parts = _filled(pc.split_pattern(texts, sign).flatten())
    weight = f"[{PAIR_SIGNS}]{_WEIGHT}$"
    return pc.replace_substring_regex(parts, weight, "") if share(parts, weight) == 1 else parts


def signs_in(texts: pa.Array, signs: str) -> str:
    """Return those of the signs that any of the texts holds, other than at its ends."""
    if not pa.types.is_string(texts.type):
        return ""
    data = pc.binary_join(pa.ListArray.from_arrays([0, len(texts := _filled(texts))], texts), "")
    counts = np.bincount(np.frombuffer(data[0].as_buffer(), np.uint8), minlength=256)
    return "".join(sign for sign in signs if counts[ord(sign)])


def other_separator(values: pa.Array, separator: str, in_ids: str | None) -> str | None:
    """Return a sign that joins these lists in place of `separator`.

    `in_ids` has the signs that the ids held in training, or is None if those are not known.
    """
    texts = _unprinted(values)
    if not len(texts):
        return None
    is_unsplit = not pc.match_substring(texts, separator).true_count
    if in_ids is None and not is_unsplit:
        return None
    ids = _parts(texts, separator).unique()
    for sign in signs_in(ids, LIST_SIGNS):
        if sign in (in_ids or ""):
            continue
        escaped, number = re.escape(sign), rf"{_INTEGER}([{PAIR_SIGNS}]{_WEIGHT})?"
        if share(ids, rf"^{number}({escaped}\s*({number})?)+$"):
            return sign
        if is_unsplit and in_ids is not None:
            is_common = share(ids, escaped) >= max(0.3, TELLING_ROWS / len(ids))
            if sign not in ", " or is_common or (sign == "," and share(ids, r"\S,\S")):
                return sign
    return evident_separator(texts) if is_unsplit and in_ids is None else None


def pair_separator_of(values: pa.Array, separator: str | None) -> str | None:
    """Return the sign between each id and its weight, if the lists' parts are such pairs.

    An id such as genre:12 has that form too. A weight is told by being a fraction, or by having
    fewer values than the ids that it follows.
    """
    offsets, parts = flatten(values, separator)
    if not pa.types.is_string(parts.type) or np.diff(offsets).max(initial=0) < 2:
        return None
    for sign in PAIR_SIGNS.replace(separator or "", ""):
        pattern = f"^(?P<id>.+){sign}\\s*(?P<weight>{_WEIGHT.replace('(', '(?:')})$"
        if len(texts := _filled(parts)) >= TELLING_ROWS and share(texts, pattern) >= 0.9:
            ids, weights = pc.extract_regex(texts, pattern).drop_null().flatten()
            if share(weights, r"\.") or len(weights.unique()) < len(ids.unique()):
                return sign
    return None


def padding_of(offsets: np.ndarray, ids: pa.Array) -> str | None:
    """Return the value that lists are evidently filled up with, given them as `flatten` does.

    Padding repeats at one end of many lists, where other ids seldom do, and ids hardly ever lie
    beyond it. A popular id repeats too, but anywhere.
    """
    if np.diff(offsets).max(initial=0) < 3:
        return None
    keys, present = id_keys(ids, direct=False)
    starts, ends = offsets[:-1], offsets[1:]
    starts, ends = starts[ends - starts > 1], ends[ends - starts > 1]
    in_one_list = np.ones(len(keys), bool)  # whether a value and the next are
    in_one_list[ends - 1] = in_one_list[offsets[:-1][np.diff(offsets) == 1]] = False
    for outer, inner, at_end in ((ends - 1, ends - 2, True), (starts, starts + 1, False)):
        repeated = outer[(keys[outer] == keys[inner]) & present[outer] & present[inner]]
        if len(repeated) < TELLING_ROWS:
            continue
        distinct, first, counts = np.unique(keys[repeated], return_index=True, return_counts=True)
        if counts.max() < 0.8 * len(repeated):
            continue
        is_padding = (keys == distinct[counts.argmax()]) & present
        steps = np.diff(is_padding.astype(np.int8))[in_one_list[:-1]]
        begins, stops = int((steps > 0).sum()), int((steps < 0).sum())
        outward, inward = (begins, stops) if at_end else (stops, begins)
        if outward >= TELLING_ROWS and inward <= 0.2 * outward:
            value = ids[int(repeated[first[counts.argmax()]])].as_py()
            return str(int(value) if isinstance(value, float) else value).strip()
    return None


def are_unquoted_lists(values: pa.Array) -> bool:
    """Return whether the texts are lists in brackets that cannot be told from a title alone."""
    texts = _unprinted(values)
    listed = _filled(values) if len(texts) else texts
    return share(listed, _BRACKETED) > 0.9 and share(texts, "^[\\[{(].*,") > 0.1


def _filled(texts: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim(texts, " \t\r\n")
    return trimmed.filter(as_numpy(pc.not_equal(trimmed, ""), False))


def _unprinted(values: pa.Array) -> pa.Array:
    """Return the texts that are neither empty nor printed lists. Other types have none."""
    if not pa.types.is_string(values.type):
        return pa.array([], pa.string())
    return _filled(values.filter(~is_printed_list(values)))
