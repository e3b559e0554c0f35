"""Lets through only expressions whose value follows from their own row, and finds their columns.

It walks the syntax tree that DuckDB's parser makes, before anything is bound or run. Nodes and
functions must be known to be harmless. The settings in `engine` are a second line of defence.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from .engine import EngineError, run

Path = tuple[str, ...]  # a column's name, and then any fields of structs
_Node = dict[str, Any]

_ONE_ROW = "An expression sees only its own row."
_SAME_VALUE = "An expression must give the same value on every machine, at any time."
_NODES = {"BETWEEN", "CASE", "CAST", "COLLATE", "COMPARISON", "CONJUNCTION", "CONSTANT", "OPERATOR"}
_NODES |= {"COLUMN_REF", "FUNCTION", "LAMBDA", "TYPE"}
_REFUSED_NODES = {"SUBQUERY": "a subquery", "WINDOW": "a window", "STAR": "a * or COLUMNS()"}
# The parser takes these for columns.
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
# DuckDB lists these as consistent, but they look at the engine, or take SQL or its own state.
_INTERNAL = re.compile(
    r"__.*|json_(de)?serialize_.*|version|index_key|make_type|combine|finalize|to_aggregate_state"
)
_LIST_AGGREGATES = {"aggregate", "array_aggr", "array_aggregate", "list_aggr", "list_aggregate"}
# With no date, a zone's offset is that of today.
_TIMES_WITH_ZONE = {"timetz", "time with time zone"}


class ExpressionError(ValueError):
    """An expression is refused. The message starts with its config key."""


class _RefusedError(Exception):
    """The same, before the key is known."""


def enclosed(sql: str) -> str:
    """Return an expression as it goes into a query. The line break ends any comment."""
    return f"({sql}\n)"


@lru_cache(4096)
def columns_of(sql: str, key: str) -> tuple[Path, ...]:
    """Return the columns that an expression reads, or refuse it by its config `key`."""
    try:
        _parsed(sql)  # by itself, so that it cannot close the brackets around it
        return tuple(dict.fromkeys(_walk(_parsed(enclosed(sql)), frozenset())))
    except (_RefusedError, EngineError) as error:
        raise ExpressionError(f"{key}: {error}") from None
    except RecursionError:
        raise ExpressionError(f"{key}: it is nested too deeply.") from None


def _parsed(sql: str) -> _Node:
    """Return the syntax tree of a single expression."""
    tree = _tree(f"SELECT {sql}")
    if tree["error"]:
        raise _RefusedError(f"it is not valid SQL: {tree['error_message']:.200}.")
    bare = _tree("SELECT 1")["statements"][0]["node"]
    query, *more = (statement["node"] for statement in tree["statements"])
    selected = query.get("select_list", [])
    has_clauses = query | {"select_list": None} != bare | {"select_list": None}
    if more or has_clauses or len(selected) != 1 or selected[0].get("alias"):
        raise _RefusedError("write a single expression, with no AS, FROM or other clause.")
    return dict(selected[0])


@lru_cache(16)
def _tree(statement: str) -> _Node:
    sql = "SELECT json_serialize_sql(?::VARCHAR, skip_null := true, skip_empty := true)"
    return dict(json.loads(run(sql, parameters=[statement])[0][0].as_py()))


def _walk(node: Any, bound: frozenset[str]) -> Iterator[Path]:
    """Check a tree, and yield its columns. `bound` has the parameters of the lambdas around it."""
    if isinstance(node, list):
        for child in node:
            yield from _walk(child, bound)
    if not isinstance(node, dict):
        return
    kind = node.get("class")
    if kind and kind not in _NODES:
        raise _RefusedError(f"it has {_REFUSED_NODES.get(kind, 'a placeholder')}. {_ONE_ROW}")
    if kind == "FUNCTION":
        _check_call(node)
    elif kind == "TYPE" and node["type_name"].lower() in _TIMES_WITH_ZONE:
        raise _RefusedError(f"a time with a zone needs a date too. {_SAME_VALUE}")
    elif kind == "LAMBDA":
        left = {path[0].lower() for path in _walk(node["lhs"], frozenset())}
        if node["syntax_type"] == "LAMBDA_KEYWORD":
            bound |= left
        elif left & {path[0].lower() for path in _walk(node["expr"], bound)}:
            raise _RefusedError("-> is for JSON. Write a function as `lambda x: x + 1`.")
    elif kind == "COLUMN_REF":
        path = tuple(node.get("column_names", [""]))
        if path[0].lower() in _CLOCKS:
            raise _RefusedError(f"{path[0]} reads the clock. {_SAME_VALUE}")
        if path[0].lower() not in bound:
            yield path
    yield from _walk(list(node.values()), bound)


def _check_call(call: _Node) -> None:
    *owners, name = (part.lower() for part in call["qualified_name"]["path"])
    arguments = [argument["expression"] for argument in call.get("arguments", [])]
    if owners:
        owner = ".".join(owners)
        raise _RefusedError(f"write {name}({owner}, ...) in place of {owner}.{name}(...).")
    if name == "age" and len(arguments) < 2:
        raise _RefusedError(f"age() of one time reads the clock. {_SAME_VALUE}")
    if name in _LIST_AGGREGATES and len(arguments) > 1:
        named = arguments[1].get("literal", {}).get("text", "")
        if not named or "reservoir" in named.lower():
            raise _RefusedError(f"{name}() must name an aggregate that is not random, in quotes.")
    if problem := _problem_of(name):
        raise _RefusedError(f"{name}() {problem}")


@cache
def _problem_of(function: str) -> str | None:
    """Say why a function may not be called, unless it may."""
    overloads = _catalog().get(function, [])
    kinds = {overload["function_type"] for overload in overloads}
    if kinds & {"aggregate", "window"}:
        return f"looks at other rows. {_ONE_ROW}"
    if not kinds & {"scalar", "macro"}:
        return "is not among DuckDB's built-in functions of one row. Check its spelling."
    # Those on times with a zone depend on the session's, which is locked. They are told from now()
    # and current_setting() by also having an overload that is consistent everywhere.
    stabilities = {overload["stability"] for overload in overloads} - {None}
    is_stable = not stabilities or ("CONSISTENT" in stabilities and "VOLATILE" not in stabilities)
    if not is_stable or _INTERNAL.fullmatch(function):
        return f"depends on more than its arguments. {_SAME_VALUE}"
    for definition in filter(None, (overload["macro_definition"] for overload in overloads)):
        try:
            list(_walk(_parsed(definition), frozenset()))
        except _RefusedError as error:
            return f"is a macro, in which {error}"
    return None


@cache
def _catalog() -> dict[str, list[dict[str, str | None]]]:
    """Return the overloads of each function, without those that imitate PostgreSQL's catalog."""
    found = defaultdict(list)
    for overload in run(
        "SELECT lower(function_name) AS name, function_type, stability, macro_definition "
        "FROM duckdb_functions() WHERE database_name = 'system' AND schema_name = 'main' "
        "AND function_type != 'table_macro'"
    ).to_pylist():
        found[overload["name"]].append(overload)
    return dict(found)
