"""The labels of `--task ranking`. Those given as NAME=SQL are computed, and stored as columns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import pyarrow as pa

from launch.init.expressions import parse_labels
from launch.prepare.columns import Column
from trainer.core.errors import UserError, suggest
from trainer.data.sql.column_types import type_of
from trainer.data.sql.guard import ExpressionError
from trainer.data.sql.query import RowError, SqlQuery
from trainer.data.transforms.parsing.values import fold


class Labels:
    """The `--label` options, checked against the log's columns. The other tasks have none."""

    def __init__(self, given: list[str], columns: Sequence[Column]) -> None:
        names, self._derive = parse_labels(given) if given else ([], {})
        self._columns = {fold(column.name): column for column in columns}
        self.names = [x if x in self._derive else self._column(x).name for x in names]
        for name in self._derive:
            if fold(name) in self._columns:
                raise UserError(f"--label: the events have a column {name!r}. Give another name.")
        with _as_user_errors():
            inputs = SqlQuery(self._derive, {}, self._derive).inputs
        self._inputs = {name: self._column(name) for name in inputs}

    @property
    def inputs(self) -> list[str]:
        """The columns that labels are computed from."""
        return [column.name for column in self._inputs.values()]

    def check_types(self) -> None:
        """Refuse an expression that does not suit its columns, once all their values are read."""
        empty = {x.name: pa.nulls(0, x.type) for x in self._inputs.values()}
        self.added_to(pa.record_batch(empty))

    def added_to(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if not self._derive:
            return rows
        inputs = {name: rows[column.name] for name, column in self._inputs.items()}
        with _as_user_errors():
            labels = self._query(inputs, len(rows))
        for name, values in labels.items():
            is_binary = values.type == pa.bool_()
            rows = rows.append_column(name, values.cast(pa.int8()) if is_binary else values)
        return rows

    @cached_property
    def _query(self) -> SqlQuery:
        types = {name: kind for name, x in self._inputs.items() if (kind := type_of(x.type))}
        return SqlQuery(self._derive, types, self._derive)

    def _column(self, name: str) -> Column:
        if fold(name) not in self._columns:
            known = suggest(name, [column.name for column in self._columns.values()])
            raise UserError(f"--label: the events have no column {name!r}. {known}")
        return self._columns[fold(name)]


@contextmanager
def _as_user_errors() -> Iterator[None]:
    """Word an expression's errors for the flag, as there is no config yet."""
    try:
        yield
    except (ExpressionError, RowError) as error:
        text = str(error).replace("data.derive.", "--label ")
        raise UserError(text.replace(", which data.types can change", "")) from None
