"""From the rows that a file stores to the columns that a config names.

Those may be fields of structs, or be derived by SQL, and `data.where` may leave rows out. The SQL
itself is in `trainer.data.sql`, and a run without expressions never reaches its engine.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import pyarrow as pa

from trainer.core.errors import UserError
from trainer.data.config import DataConfig
from trainer.data.sql.guard import ExpressionError
from trainer.data.sql.query import WHERE, RowError, SqlQuery
from trainer.data.transforms.parsing.values import fold, locating_errors, row_number
from trainer.data.transforms.structs import field_of


@dataclass(frozen=True)
class FileRows:
    """Some rows as a file stores them, and where they are from, for messages."""

    raw: pa.RecordBatch
    names: dict[str, str]  # from the encoder's `locate`
    path: str
    rows: int | np.ndarray  # the file's row that the first is or, after a filter, that each is

    def column(self, name: str) -> pa.Array:
        """Return a stored column or field, by its name in the config."""
        with locating_errors(self.path, self.rows, self.names[name]):
            return field_of(self.raw.column(self.names[name]), name, self.names[name])

    def filter(self, mask: pa.BooleanArray) -> Self:
        """Keep the rows where `mask` is true, and so neither false nor null."""
        if mask.true_count == len(mask):
            return self
        kept = np.flatnonzero(mask.fill_null(False).to_numpy(zero_copy_only=False))
        used = self.raw.select(list(dict.fromkeys(self.names.values())))
        return replace(self, raw=used.filter(mask), rows=row_number(self.rows, kept))


@dataclass(frozen=True)
class Derivation:
    """A config's `data.derive`, `data.where` and `data.types`. Its repr keys the cache."""

    derive: tuple[tuple[str, str], ...] = ()
    where: str | None = None
    types: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        return cls(tuple(data.derive.items()), data.where, tuple(data.types.items()))

    def derived(self, column: str) -> str | None:
        """Return a column's name as `data.derive` spells it, or None if it is not derived."""
        return self._spellings.get(fold(column))

    def query(self, columns: Iterable[str], filters: bool = False) -> SqlQuery:
        """Return the query of those columns that are derived and, if it `filters`, of `where`."""
        wanted = [*filter(None, map(self.derived, columns))]
        if filters and self.where:
            wanted.append(WHERE)
        with _as_user_errors():
            return _query(self, tuple(dict.fromkeys(wanted)))

    def whole_query(self) -> SqlQuery:
        """Return the query of all expressions. Making it refuses any that is not allowed."""
        return self.query(dict(self.derive), filters=True)

    def filtered(self, rows: FileRows) -> FileRows:
        """Return the rows that `where` keeps."""
        if not self.where:
            return rows
        mask = evaluated(self.query((), filters=True), rows)[WHERE]
        if mask.type != pa.bool_():
            raise UserError(f"data.where: it gives {mask.type}, and must be true or false.")
        return rows.filter(mask)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {fold(name): name for name, _ in self.derive}


def evaluated(query: SqlQuery, rows: FileRows) -> dict[str, pa.Array]:
    """Return a query's columns for these rows."""
    if not query.expressions:
        return {}
    try:
        with _as_user_errors():
            return query({name: rows.column(name) for name in query.inputs}, len(rows.raw))
    except RowError as error:
        row = row_number(rows.rows, error.index) + 1
        raise UserError(f"{rows.path}, row {row}: {error}") from None


@lru_cache(64)
def _query(derivation: Derivation, wanted: tuple[str, ...]) -> SqlQuery:
    expressions = dict(derivation.derive) | ({WHERE: derivation.where} if derivation.where else {})
    return SqlQuery(expressions, dict(derivation.types), wanted)


@contextmanager
def _as_user_errors() -> Iterator[None]:
    try:
        yield
    except ExpressionError as error:
        raise UserError(str(error)) from None
