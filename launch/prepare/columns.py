"""The columns of a user's table, each of which finds its type while its values pass by.

Only a column's last value settles whether it holds integers, and the files are read only once. So
each is staged in a few *parts* that suit any outcome, and its `sql` then picks among them. A user's
name for a column never enters a query: SQL knows it by its `alias`.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.sources.source import UserFile
from trainer.data.sources.text.csv import TextFile
from trainer.data.sql.column_types import converted, without_gaps
from trainer.data.transforms.parsing.decimals import with_decimal_point, with_whole_ids
from trainer.data.transforms.parsing.ids import id_keys, id_texts
from trainer.data.transforms.parsing.times import starts_with_date, timestamps
from trainer.data.transforms.parsing.values import BadValueError, as_type, numbers, plain, refuse

TIMESTAMP = pa.timestamp("us", "UTC")

_NUMBER = r"^[+-]?(\d+|\d{1,3}(\.\d{3})+)?([.,]\d+)?([eE][+-]?\d+)?$"
# Leading zeros mark a code, and a float would round so long an integer.
_CODE = r"^[+-]?(0\d|\d{16,}$)"
_NO_TIME = "is not a time. Write times as numbers, or as 2024-12-31 23:59:59."


class Column:
    """Any column. One that a text file holds becomes numbers if all its values are."""

    def __init__(self, name: str, alias: str, kind: pa.DataType, is_text: bool) -> None:
        """`kind` is its type in the files. It `is_text` if they give it no better type."""
        self.name = name
        self.alias = alias
        self.type = pa.int64() if is_text else plain(pa.nulls(0, kind)).type
        self.gaps = 0
        self.stray: str | None = None  # a text among numbers, for which it has become text
        self._has_numbers = False
        self._is_text = is_text

    def parts(self, values: pa.Array, file: UserFile) -> dict[str, pa.Array]:
        """Return what to stage of a file's next values, by names that begin with the alias."""
        if not self._is_text:
            values = plain(values)
            self.gaps += values.is_null(nan_is_null=True).true_count
            return {self.alias: values}
        texts = without_gaps(plain(values), is_text=True)
        found = None if self.type == pa.string() else self._numbers(without_gaps(texts), file)
        self.gaps += (texts if found is None else found).null_count
        self._has_numbers |= found is not None and found.null_count < len(found)
        if found is None:
            self.type = pa.string()
            found = pa.nulls(len(texts), pa.float64())
        return {self.alias: texts, f"{self.alias}_number": found}

    @property
    def sql(self) -> str:
        """The column in its final type, as an expression of its parts."""
        if not self._is_text or self.type == pa.string():
            return self.alias
        is_whole = self.type == pa.int64()
        return f"TRY_CAST({self.alias} AS BIGINT)" if is_whole else f"{self.alias}_number"

    @property
    def is_number(self) -> bool:
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
        return any(is_kind(self.type) for is_kind in kinds)

    def restored(self, values: pa.Array) -> pa.Array:
        """Return values that come from DuckDB in the column's own type."""
        return values if pa.types.is_nested(self.type) else values.cast(self.type)

    def _numbers(self, texts: pa.Array, file: UserFile) -> pa.Array | None:
        """Return texts as float64, or None if one is no number."""
        if (whole := _integers(texts)) is not None:
            return whole.cast(pa.float64(), safe=False)
        is_number = pc.match_substring_regex(texts, _NUMBER)
        if is_number.false_count and (
            self._has_numbers or is_number.true_count > is_number.false_count
        ):
            self.stray = texts.filter(pc.invert(is_number))[0].as_py()
        if is_number.false_count or pc.match_substring_regex(texts, _CODE).true_count:
            return None
        self.type = pa.float64()
        with suppress(pa.ArrowInvalid):
            return _with_point(texts, file).cast(pa.float64())
        return None


class IdColumn(Column):
    """The users or the items. Ids are told apart as in training, by their int64 keys."""

    def __init__(self, name: str, side: str, kind: pa.DataType, is_text: bool) -> None:
        """`side` is `user` or `item`."""
        super().__init__(name, f"{side}_key", kind, is_text)
        self.key = self.alias
        self._text = f"{side}_text"
        if self.type == pa.string():
            self.alias = self._text
        elif not pa.types.is_signed_integer(self.type):
            self.type = pa.int64()

    def parts(self, values: pa.Array, file: UserFile) -> dict[str, pa.Array]:
        values = plain(values)
        keys = values.cast(pa.int64()) if pa.types.is_signed_integer(values.type) else None
        keys = _integers(values) if values.type == pa.string() else keys
        texts = pa.nulls(len(values), pa.string())
        if keys is None:
            if isinstance(file, TextFile):
                values = with_whole_ids(values, file.dialect.delimiter, file.decimal)
            found, present = id_keys(values, direct=False)
            keys = pa.array(found, mask=~present)
            texts = pc.if_else(present, id_texts(values, found).cast(pa.string()), None)
        if texts.null_count < len(texts):
            self.type = pa.string()
            self.alias = self._text
        self.gaps += keys.null_count
        return {self.key: keys, self._text: texts}

    @property
    def sql(self) -> str:
        is_key = self.alias == self.key
        return self.key if is_key else f"coalesce({self._text}, CAST({self.key} AS VARCHAR))"


class TimeColumn(Column):
    """The events' times: integers, fractions, or timestamps, which SQL sees as microseconds."""

    def __init__(self, name: str, kind: pa.DataType, is_text: bool) -> None:
        super().__init__(name, "moment", kind, is_text)
        self.type = pa.null()  # until its first value

    def parts(self, values: pa.Array, file: UserFile) -> dict[str, pa.Array]:
        values = plain(values)
        times = self._parsed(values, file) if values.type == pa.string() else _as_time(values)
        self.gaps += times.null_count
        if times.null_count < len(times) and self.type != times.type:
            if self.type != pa.null() and TIMESTAMP in (self.type, times.type):
                refuse(times.is_valid(), values, "is another kind of time than those before it.")
            self.type = times.type if self.type == pa.null() else pa.float64()
        is_whole = times.type != pa.float64()
        return {
            "moment": times.cast(pa.int64()) if is_whole else pa.nulls(len(times), pa.int64()),
            "moment_fraction": pa.nulls(len(times), pa.float64()) if is_whole else times,
        }

    @property
    def sql(self) -> str:
        return "coalesce(moment_fraction, moment)" if self.type == pa.float64() else "moment"

    def _parsed(self, texts: pa.Array, file: UserFile) -> pa.Array:
        with suppress(pa.ArrowInvalid):  # most columns need no tidying
            return texts.cast(pa.int64())
        texts = without_gaps(texts)
        if not starts_with_date(texts).drop_null()[:1].true_count:
            with suppress(pa.ArrowInvalid):
                return converted(texts, "bigint")
            refuse(pc.invert(pc.match_substring_regex(texts, _NUMBER)), texts, _NO_TIME)
            return _as_time(pa.array(numbers(_with_point(texts, file), _NO_TIME)))
        times = timestamps(texts)
        refuse(pc.and_(texts.is_valid(), times.is_null()), texts, _NO_TIME)
        return times


def _as_time(values: pa.Array) -> pa.Array:
    """Return times that are not text as int64, float64 or `TIMESTAMP`."""
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return converted(values, "timestamp")
    if pa.types.is_integer(values.type):
        return as_type(values, pa.int64())
    if pa.types.is_boolean(values.type):
        raise BadValueError(0, f"a value of type {values.type} {_NO_TIME}")
    found = numbers(values, _NO_TIME)
    refuse(np.isinf(found), values, _NO_TIME)
    return pa.array(found, mask=np.isnan(found))


def _integers(texts: pa.Array) -> pa.Array | None:
    """Return texts as int64 if each is an integer's plain spelling, which 007 is not."""
    with suppress(pa.ArrowInvalid):
        whole = texts.cast(pa.int64())
        return whole if whole.cast(pa.string()).equals(texts) else None
    return None


def _with_point(texts: pa.Array, file: UserFile) -> pa.Array:
    if isinstance(file, TextFile):
        return with_decimal_point(texts, file.dialect.delimiter, file.decimal)
    return texts
