"""The types of the columns that expressions read, and the conversion of any file's column to one.

A column has one type for a model's whole life. Otherwise `concat(year, '')` would give 1999 from
Parquet and 1999.0 from a DataFrame with a gap, and `rating >= 8` would fail on CSV.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .engine import TABLE, EngineError, run

LIST = "[]"  # after a type's name, makes it a list of those
TYPES = {
    "bigint": pa.int64(),
    "ubigint": pa.uint64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "boolean": pa.bool_(),
    "varchar": pa.string(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
}
# A date in text, as a regex. The year comes first, as 01/02/2024 may be in January or in February.
DATE = r"\d{4}[-/]\d\d?[-/]\d\d?"
# The texts that are gaps. NA and None are often ids, and so count only where no text is expected.
_GAPS = pa.array(["", "null", "NULL", "nan", "NaN", "<NA>", "\\N"])
_MORE_GAPS = pa.array(["na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"])
_EXACT_FLOATS = {16: 2**11, 32: 2**24, 64: 2**53}  # by their bits; larger integers are rounded

# What `converted` raises for a value that does not fit.
MISFITS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError, EngineError)


def type_of(kind: pa.DataType) -> str | None:
    """Return the name of the type that holds a file's column, or None if it stays as it is."""
    if pa.types.is_dictionary(kind):
        return type_of(kind.value_type)
    if is_list(kind):
        inner = type_of(kind.value_type)
        return inner + LIST if inner in TYPES else None
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        if getattr(kind, "scale", 0):
            return "double"
        return "ubigint" if kind == pa.uint64() else "bigint"
    if pa.types.is_timestamp(kind):
        return "timestamp"
    alike = {"large_string": "varchar", "string_view": "varchar", "halffloat": "float"}
    names = {str(own): name for name, own in TYPES.items()} | alike | {"date64[ms]": "date"}
    return names.get(str(kind))


def is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field") and not pa.types.is_map(kind)


def converted(values: pa.Array, name: str) -> pa.Array:
    """Return a column in the type of this name, with null for every gap, NaN included."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if name.endswith(LIST):
        return _lists(values, name.removesuffix(LIST))
    kind = TYPES[name]
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if type_of(values.type) == "varchar":
        return _parsed(values.cast(pa.string()), kind)
    if pa.types.is_temporal(values.type) != pa.types.is_temporal(kind):
        raise pa.ArrowTypeError  # a number does not tell its unit, and a time has many spellings
    if pa.types.is_floating(values.type):
        values = _without(values, pc.is_nan(values))
        is_large = not pa.types.is_floating(kind) and (pc.max(pc.abs(values)).as_py() or 0)
        if is_large > _EXACT_FLOATS[values.type.bit_width]:
            raise pa.ArrowInvalid
    may_round = pa.types.is_temporal(kind) or pa.types.is_floating(kind)
    return values if values.type == kind else values.cast(kind, safe=not may_round)


def without_gaps(texts: pa.Array, is_text: bool = False) -> pa.Array:
    """Trim the texts, and put null for those that stand for a gap."""
    texts = pc.utf8_trim_whitespace(texts)
    texts = _without(texts, pc.is_in(texts, _GAPS))
    return texts if is_text else _without(texts, pc.is_in(pc.ascii_lower(texts), _MORE_GAPS))


def _without(values: pa.Array, gaps: pa.Array) -> pa.Array:
    return pc.if_else(gaps, None, values) if gaps.true_count else values


def _parsed(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_integer(kind):
        with suppress(pa.ArrowInvalid):  # most columns need no tidying
            return texts.cast(kind)
    texts = without_gaps(texts, is_text=kind == pa.string())
    if pa.types.is_temporal(kind):  # Arrow cannot read times with and without an offset together
        times = run(f"SELECT text::TIMESTAMPTZ FROM {TABLE}", pa.table({"text": texts}))
        return times[0].combine_chunks().cast(kind, safe=False)
    if pa.types.is_integer(kind):
        texts = pc.replace_substring_regex(texts, r"^\+?(-?\d+)(\.0*)?$", r"\1")
    return texts.cast(kind)


def _lists(values: pa.Array, name: str) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.large_list(TYPES[name]))
    if type_of(values.type) == "varchar":  # printed, as [1, 2]
        texts = pa.table({"text": without_gaps(values.cast(pa.string()))})
        values = run(f"SELECT text::VARCHAR[] FROM {TABLE}", texts)[0].combine_chunks()
    if not is_list(values.type):
        raise pa.ArrowTypeError
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    flat = converted(values.flatten(), name)
    return pa.LargeListArray.from_arrays(offsets, flat, mask=values.is_null())
