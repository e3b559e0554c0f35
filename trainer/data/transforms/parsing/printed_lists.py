"""Parses lists that a program has printed as text: [1, 2], [1 2], {1,2} or ['a', "b"]."""

import ast
import json
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.transforms.parsing.values import as_numpy, may_hold, refuse

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_BARE = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:nan|null|none|true|false|-?inf|<na>)"
# numpy's scalars print their type around them, as in np.int64(7).
_ELEMENT = rf"(?:np\.\w+\()?({_QUOTED}|{_BARE})\)?"
_ELEMENTS = rf"\s*(?:{_ELEMENT}(?:[,\s]+{_ELEMENT})*,?\s*)?"
# Words must be in quotes, so a title such as [Rec, the movie] is no list.
_LIST = rf"^\s*(?:\[{_ELEMENTS}\]|\{{{_ELEMENTS}\}})\s*$"
_CUT_SHORT = rf"^\s*\[\s*{_ELEMENT}[,\s].*\s\.\.\.[,\s].*\]\s*$"
_NESTED = r"^\s*\[\s*[\[({].*[,\n].*[\])}]\s*\]\s*$"
_END = "\0"  # marks the end of each element while a list is parsed


def is_plain_text(texts: pa.Array) -> np.ndarray:
    """Return a mask of the texts that are neither empty nor a printed list."""
    return np.asarray(as_numpy(pc.not_equal(texts, ""), False) & ~is_printed_list(texts))


def is_printed_list(texts: pa.Array) -> np.ndarray:
    """Return a mask of the texts that are printed lists. Truncated and nested ones are refused."""
    if not may_hold(texts, b"[{"):
        return np.zeros(len(texts), bool)
    printed = as_numpy(pc.match_substring_regex(texts, _LIST), False)
    others = pc.if_else(printed, None, texts)
    problem = "is a list that was cut short when it was printed. Save it whole, as Parquet does."
    refuse(pc.match_substring_regex(others, f"(?s){_CUT_SHORT}"), texts, problem)
    problem = "is a list of lists or of objects. Save each kind of value in a column of its own."
    refuse(pc.match_substring_regex(others, f"(?s){_NESTED}"), texts, problem)
    return printed


def split_texts(texts: pa.Array, separator: str | None) -> pa.Array:
    """Return each text as a list: parsed if it is a printed list, or else split at `separator`.

    If no text is a printed list and there is no separator, they come back as they are.
    """
    printed = is_printed_list(texts)
    if not printed.any():
        return pc.split_pattern(texts, separator) if separator else texts
    others = texts.filter(~printed)
    if separator:
        split = pc.split_pattern(others, separator)
    else:
        split = pa.ListArray.from_arrays(np.arange(len(others) + 1), others)
    lists = pa.concat_arrays([_elements(texts.filter(printed)), split])
    rows = np.concatenate([np.flatnonzero(printed), np.flatnonzero(~printed)])
    return lists.take(np.argsort(rows))


def _elements(printed: pa.Array) -> pa.ListArray:
    inner = pc.utf8_slice_codeunits(pc.utf8_trim_whitespace(printed), 1, -1)
    terminated = pc.replace_substring_regex(inner, rf"\s*{_ELEMENT}[,\s]*", rf"\1{_END}")
    lists = pc.split_pattern(terminated, _END)
    offsets = lists.offsets.to_numpy()
    is_element = np.ones(offsets[-1], bool)
    is_element[offsets[1:] - 1] = False  # the empty string after each list's last _END
    values = lists.values.filter(is_element)
    return pa.ListArray.from_arrays(offsets - np.arange(len(offsets)), _unquoted(values))


def _unquoted(values: pa.Array) -> pa.Array:
    values = pc.if_else(pc.equal(values, "None"), "", values)
    if not may_hold(values, b"'\""):
        return values
    quoted = pc.match_substring_regex(values, "^['\"]")
    texts = pc.if_else(quoted, pc.utf8_slice_codeunits(values, 1, -1), values)
    escaped = pc.match_substring(values, "\\")
    if not escaped.true_count:
        return texts
    unescaped = [_unescaped(literal) for literal in values.filter(escaped).to_pylist()]
    return pc.replace_with_mask(texts, escaped, pa.array(unescaped, pa.string()))


def _unescaped(literal: str) -> str:
    """Read a string as JSON writes it, or else as Python does."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return str(parse(literal)).encode(errors="replace").decode()
    return literal[1:-1]
