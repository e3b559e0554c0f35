"""What `init` derives: labels that are given as SQL, and the hour and weekday of times."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from launch.flags import split_commas
from launch.init.notation import decimal_sign
from trainer.core.errors import UserError
from trainer.data.discovery.completion import input_types
from trainer.data.discovery.opening import found_files
from trainer.data.discovery.survey import heads
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.text.csv import TextFile
from trainer.data.sql.column_types import type_of
from trainer.data.sql.engine import quoted
from trainer.data.sql.guard import ExpressionError, columns_of
from trainer.data.sql.query import RowError, SqlQuery
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold

UNIX_SECONDS = (3e8, 4e9)  # from 1979 to 2096
UNITS = ("", " / 1e3", " / 1e6", " / 1e9")  # from seconds to nanoseconds
PARTS = {"hour": "hour", "weekday": "isodow"}  # each with its function


class TimePart(NamedTuple):
    """A column that is derived from a time."""

    column: str  # that has the time
    sql: str
    values: pa.Array  # in the sample
    types: dict[str, str]  # for `data.types`, if the time is text


def parse_labels(given: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the names in the `--label` options, and the SQL of those written as NAME=SQL."""
    labels: dict[str, str] = {}
    derive: dict[str, str] = {}
    for text in given:
        before, equals, sql = text.partition("=")
        names = split_commas([before])
        if equals and not (names and sql.strip() and re.search(r"\w\s*$", before)):
            raise UserError(f"--label: give {text!r} as NAME=SQL, such as 'liked=rating >= 8'.")
        for name in names:
            labels.setdefault(fold(name), name)
        if equals and derive.setdefault(labels[fold(names[-1])], sql.strip()) != sql.strip():
            raise UserError(f"--label: {names[-1]!r} has two expressions. Rename one.")
    if not labels:
        raise UserError("--label is empty. Name the column of labels, such as 0 and 1.")
    return list(labels.values()), derive


def with_types(
    encoder: Encoder, entries: list[str], options: ReadOptions
) -> tuple[Encoder, ReadOptions]:
    """Give the inputs of the labels' expressions their types, and so settle their decimal sign."""
    inputs = encoder.query.inputs
    files = found_files(entries, options, encoder, "DATA", lambda _: None) if inputs else []
    if not files:
        return encoder, options
    text_file = next((file for file in files if isinstance(file, TextFile)), None)
    texts = (x for head in heads(files, Encoder.of_stored(inputs)) for x in head.columns.values())
    options = replace(options, decimal=options.decimal or decimal_sign(text_file, texts))
    files = [replace(x, decimal=options.decimal) if isinstance(x, TextFile) else x for x in files]
    derivation = replace(encoder.derivation, types=tuple(input_types(inputs, files).items()))
    return replace(encoder, derivation=derivation), options


def time_parts(
    name: str, values: pa.Array, numbers: np.ndarray | None, taken: Iterable[str]
) -> dict[str, TimePart]:
    """Return a time's hour and weekday, under names that are not `taken`.

    A Unix time comes with its `numbers`. There are none for a time that could be read in two ways.
    """
    time = _as_sql(name)
    kind = "timestamp"
    is_text = values.type == pa.string()
    if numbers is not None:
        low, high = UNIX_SECONDS
        middle = np.nanmedian(numbers)
        units = [unit for n, unit in enumerate(UNITS) if low < middle / 1000**n < high]
        if not units:
            return {}
        time = f"to_timestamp({time}{units[0]})"
        kind = "double"
        values = pa.array(numbers)
    elif (
        is_text and not re.match(r"\s*\d{4}[-/]\d\d?[-/]", max(values.to_pylist(), key=bool) or "")
    ) or (not is_text and type_of(values.type) not in ("timestamp", "date")):
        return {}
    names = set(map(fold, taken))
    expressions = {}
    for part, function in PARTS.items():
        new = re.sub(r"\W+", "_", f"{name}_{part}")
        while fold(new) in names:
            new += "_"
        expressions[new] = f"{function}({time})"
    try:
        query = SqlQuery(expressions, {name: kind}, expressions)
        found = query(dict.fromkeys(query.inputs, values), len(values))
    except (ExpressionError, RowError):
        return {}
    types = {name: kind} if is_text else {}
    return {new: TimePart(name, sql, found[new], types) for new, sql in expressions.items()}


def _as_sql(column: str) -> str:
    """Write a column's name, in quotes only if it needs them."""
    with suppress(ExpressionError):
        if [".".join(path) for path in columns_of(column, "")] == [column]:
            return column
    return quoted(column)
