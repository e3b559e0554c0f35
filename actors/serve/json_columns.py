"""Reads the body of `/predict` and `/recommend`: a JSON object of columns."""

import codecs
from typing import Any

import msgspec
import pyarrow as pa

from actors.serve.query import LIST_OPTIONS, Query
from trainer.core.errors import UserError
from trainer.serving.export import InputColumn

Scalar = int | float | str | bool | None  # msgspec reads an integer of any size exactly

_FORM = 'Send a JSON object of columns, such as {"user": 7, "item": [3, 4]}.'
# The types also bound how deep a column nests.
_SCALARS = msgspec.json.Decoder(Scalar | list[Scalar])
_LISTS = msgspec.json.Decoder(Scalar | list[list[Scalar] | None])
_LISTS_OR_TEXTS = msgspec.json.Decoder(Scalar | list[list[Scalar] | str | None])
_EITHER = msgspec.json.Decoder(Scalar | list[Scalar | list[Scalar]])


class _Key:
    """A key of the request's object. No two are equal, so one that is repeated is not lost."""

    def __init__(self, name: str, column: InputColumn | None) -> None:
        self.name = name
        self.column = column


_Texts = dict[_Key, msgspec.Raw]


def read_columns(body: bytes | bytearray, query: Query) -> None:
    """Add a body's columns to the query, and its `top` and `include_seen` to the options."""
    for key, text in _split(body.removeprefix(codecs.BOM_UTF8), query).items():
        if key.column:
            values = _decode(key.name, text, key.column.is_list, key.column.separator)
            rows = len(values) if isinstance(values, list) else 1
            query.check_rows(key.name, rows)
            is_id = key.column.role == "id"
            query.add(key.name, _exact_ids(values) if is_id else values, rows, len(text))
        elif key.name in LIST_OPTIONS:
            query.options[key.name] = _decode(key.name, text, is_list=False)


def _split(body: bytes | bytearray, query: Query) -> _Texts:
    """Return the text of each column. A fault in the JSON is put down to the last key before it."""
    keys: list[_Key] = []
    mistakes: list[UserError] = []

    def read_key(_: type, name: str) -> _Key:
        try:
            keys.append(_Key(name, query.declare(name)))
        except UserError as error:
            mistakes.append(error)  # msgspec rewords what its hook raises
            raise
        return keys[-1]

    try:
        return msgspec.json.decode(body, type=_Texts, dec_hook=read_key)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if mistakes:
            raise mistakes[0] from None
        if not keys:
            raise UserError(f"{_FORM} It must be UTF-8. {error!s:.200}.") from None
        problem = "it nests too deeply" if isinstance(error, RecursionError) else str(error)
        raise UserError(
            f"The JSON cannot be read in or after column {keys[-1].name!r:.80}: {problem:.200}. "
            "JSON has no NaN or Infinity, so write a missing value as null."
        ) from None


def _decode(
    name: str, text: msgspec.Raw, is_list: bool | None, separator: str | None = None
) -> Any:
    """Read a column. If it is not known whether its rows are lists, both forms are taken.

    With a `separator`, each list may be one joined text, as it was in training.
    """
    lists = _LISTS_OR_TEXTS if separator else _LISTS
    decoder = {False: _SCALARS, True: lists, None: _EITHER}[is_list]
    try:
        values = decoder.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UserError(f"{_forms(name, is_list)} {error!s:.200}.") from None
    if is_list and values == []:
        raise UserError(f"{_forms(name, is_list)} An empty list for all rows is [[]].")
    return values


def _exact_ids(values: Any) -> Any:
    """Write ids as text if no other Arrow type holds them all. 7 and "7" are the same id."""
    if not isinstance(values, list):
        return str(values) if isinstance(values, int) and abs(values) >= 2**63 else values
    try:
        return pa.array(values)
    except (OverflowError, TypeError, pa.ArrowException):
        return _as_text(values)


def _as_text(value: Any) -> Any:
    """A float stays one, or as text it would escape the checks for fractions and lost digits."""
    if isinstance(value, list):
        return list(map(_as_text, value))
    return str(value) if type(value) is int else value


def _forms(name: str, is_list: bool | None) -> str:
    if is_list:
        return (
            f"Column {name!r} has a list in each row, so a flat list is ambiguous. Write [[5, 9]] "
            "for one list that stands for every row, or [[5], [9]] for a list for each row."
        )
    return (
        f"Column {name!r} has one number or text in each row. Write 5 for one that stands for "
        "every row, or [5, 9] for one for each row."
    )
