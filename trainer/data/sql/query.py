"""Evaluates some of a config's expressions on a batch of rows, all in one query."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import pyarrow as pa

from .column_types import MISFITS, converted
from .engine import TABLE, EngineError, quoted, run
from .guard import ExpressionError, Path, columns_of, enclosed

WHERE = ""  # stands for `data.where` among the derived columns, of which none has this name


class RowError(ValueError):
    """An expression, or a column's type, fails on the row at `index` of a batch."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


class _Step(NamedTuple):
    """One expression, with what it reads."""

    key: str
    sql: str
    inputs: list[Path]  # of the data
    derived: list[str]


class SqlQuery:
    """The `wanted` derived columns, as a function of the data's columns.

    In an expression, a name means the derived column if there is one, except in that column's own
    expression. As in SQL, case does not count.
    """

    def __init__(
        self, expressions: Mapping[str, str], types: Mapping[str, str], wanted: Iterable[str]
    ) -> None:
        """`expressions` and `types` are by column. An input with no type is taken as it comes."""
        self._expressions = expressions
        self._types = {name.lower(): kind for name, kind in types.items()}
        self._wanted = list(wanted)
        self._steps: dict[str, _Step] = {}
        pending = list(self._wanted)
        for name in pending:
            if name not in self._steps:
                self._steps[name] = self._step(name)
                pending += self._steps[name].derived
        self._paths = list(dict.fromkeys(x for step in self._steps.values() for x in step.inputs))
        # The data's columns that it reads, each with the key of an expression that does.
        self.inputs: dict[str, str] = {}
        for step in self._steps.values():
            for path in step.inputs:
                self.inputs.setdefault(".".join(path), step.key)
        self._levels = self._in_levels()
        self._sql = self._select(self._wanted, self._levels)

    @property
    def expressions(self) -> dict[str, str]:
        """The wanted expressions, and those that they build on."""
        return {name: step.sql for name, step in self._steps.items()}

    def type_of(self, column: str) -> str | None:
        return self._types.get(column.lower())

    def __call__(self, inputs: Mapping[str, pa.Array], rows: int) -> dict[str, pa.Array]:
        """Return each wanted column [rows], given each of `inputs` [rows]."""
        typed = {name: self._typed(name, inputs[name]) for name in self.inputs}
        table = self._table(typed, rows)
        try:
            columns = run(self._sql, table).columns
        except EngineError as error:
            raise self._explained(typed, table, error) from None
        arrays = (x.chunk(0) if x.num_chunks == 1 else x.combine_chunks() for x in columns)
        return dict(zip(self._wanted, arrays, strict=True))

    def _step(self, name: str) -> _Step:
        key = "data.where" if name == WHERE else f"data.derive.{name}"
        others = {other.lower(): other for other in self._expressions if other not in (name, WHERE)}
        step = _Step(key, self._expressions[name], [], [])
        for path in columns_of(step.sql, key):
            if other := others.get(path[0].lower()):
                step.derived.append(other)
            else:
                step.inputs.append(path)
        return step

    def _in_levels(self) -> list[list[str]]:
        """Group the expressions, so that each builds only on those of earlier groups."""
        sorter = TopologicalSorter({name: step.derived for name, step in self._steps.items()})
        try:
            sorter.prepare()
        except CycleError as error:
            first, *others = reversed(error.args[1])
            cycle = ", which needs ".join(others)
            raise ExpressionError(f"data.derive.{first}: it needs {cycle}. Rename one.") from None
        levels = []
        while ready := list(sorter.get_ready()):
            levels.append(ready)
            sorter.done(*ready)
        return levels

    def _select(self, wanted: list[str], levels: list[list[str]]) -> str:
        """Return the query. A derived column takes the place of an input of the same name."""
        inputs = {path[0].lower() for path in self._paths}
        source = TABLE
        for level in levels:
            added = ["*"]
            replaced = list[str]()
            for name in level:
                term = f"{enclosed(self._steps[name].sql)} AS {_alias(name)}"
                (replaced if name.lower() in inputs else added).append(term)
            if replaced:
                added[0] += f" REPLACE ({', '.join(replaced)})"
            source = f"(SELECT {', '.join(added)} FROM {source}) AS {TABLE}"
        return f"SELECT {', '.join(map(_alias, wanted))} FROM {source}"

    def _typed(self, name: str, values: pa.Array) -> pa.Array:
        kind = self.type_of(name)
        try:
            return converted(values, kind) if kind else values
        except MISFITS:
            index, _ = first_failure(partial(converted, name=str(kind)), values)
            raise RowError(
                index,
                f"{values[index].as_py()!r:.60} in the column {name!r} is not a {kind}, as which "
                f"{self.inputs[name]} reads it. Mend it, or train with another data.types.{name}.",
            ) from None

    def _table(self, inputs: dict[str, pa.Array], rows: int) -> pa.Table:
        """Put the inputs where the expressions look for them: a.b as the field b of a struct a."""
        tree: dict[str, Any] = {}
        for path in sorted(self._paths, key=len):  # a whole struct has its fields already
            branch = tree
            for part in path[:-1]:
                branch = branch.setdefault(_spelling(part, branch), {})
                if not isinstance(branch, dict):
                    break
            else:
                branch.setdefault(_spelling(path[-1], branch), inputs[".".join(path)])
        # With no column at all, the rows could not be counted.
        return pa.Table.from_struct_array(_struct(tree or {TABLE: pa.nulls(rows, pa.bool_())}))

    def _explained(
        self, inputs: dict[str, pa.Array], table: pa.Table, error: EngineError
    ) -> ValueError:
        """Find the first expression that fails, and the row unless it fails on any."""
        order = [name for level in self._levels for name in level]
        for count, name in enumerate(order, 1):
            sql = self._select([name], [[earlier] for earlier in order[:count]])
            key = self._steps[name].key
            try:
                run(sql, table)
            except EngineError:
                index, cause = first_failure(partial(run, sql), table)
                if index >= 0:
                    return RowError(index, f"{key} fails: {cause}")
                names = (".".join(path) for path in self._steps[name].inputs)
                typed = ", ".join(self._described(x, inputs[x]) for x in names if self.type_of(x))
                hint = f" It reads {typed}, which data.types can change." if typed else ""
                return ExpressionError(f"{key}: {cause}{hint}")
        return ExpressionError(f"data.derive: {error}")

    def _described(self, name: str, values: pa.Array) -> str:
        """Say an input's type and, of text, a value that has kept it from being numbers."""
        text = f"{name} as {self.type_of(name)}"
        if self.type_of(name) != "varchar":
            return text
        index, error = first_failure(partial(converted, name="double"), values)
        return f"{text} (it has {values[index].as_py()!r:.40})" if error else text


def _alias(name: str) -> str:
    return quoted(name or "__where")


def _spelling(name: str, known: Iterable[str]) -> str:
    """Return a name as it is spelt already, if it is."""
    return next((other for other in known if other.lower() == name.lower()), name)


def _struct(tree: dict[str, Any]) -> pa.StructArray:
    fields = [_struct(x) if isinstance(x, dict) else x for x in tree.values()]
    return pa.StructArray.from_arrays(fields, names=list(tree))


def first_failure(attempt: Callable[[Any], object], rows: Any) -> tuple[int, Exception | None]:
    """Return the first of the `rows` that makes `attempt` fail, or -1 if it fails on none too."""

    def error_of(count: int) -> Exception | None:
        try:
            attempt(rows[:count])
        except MISFITS as error:
            return error
        return None

    count = bisect_left(range(len(rows)), True, key=lambda count: error_of(count) is not None)
    return count - 1, error_of(count)
