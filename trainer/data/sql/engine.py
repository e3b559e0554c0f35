"""This process's DuckDB: in memory, in UTC, and with no access to files, networks or extensions."""

import os
from functools import cache
from typing import Any

import pyarrow as pa

TABLE = "__rows"  # what a query calls the rows that it is given

_SETTINGS = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,  # or a query could name a Python variable
    "temp_directory": "",
    # A query runs on its caller's thread, as the loader has threads of its own.
    "threads": 1,
    "async_threads": 0,
}
# Both would otherwise follow the machine's environment.
_LOCALE = "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'"
# On a time with a zone, these would go through a calendar that takes ten times as long. In UTC, the
# time without its zone gives the same.
QUICK_PARTS = ("minute", "hour", "day", "dayofweek", "weekday", "isodow", "month", "year")
_QUICK_PART = """CREATE MACRO {0}
    (t TIMESTAMPTZ) AS system.main.{0}(make_timestamp(epoch_us(t))),
    (t TIMESTAMP) AS system.main.{0}(t),
    (t) AS system.main.{0}(t)"""
# A division by zero gives null. Otherwise 0 / 0 is NaN, which DuckDB puts above every number, and a
# row with no views has `clicks / views > 0.5`.
_DIVISION = 'CREATE MACRO "/"(a, b) AS system.main."/"(a, nullif(b, 0))'


class EngineError(ValueError):
    """DuckDB has refused a query, or a value. The message is the gist of its own."""


def run(sql: str, rows: pa.Table | None = None, parameters: list[str] | None = None) -> pa.Table:
    """Return the result of a query, which may read `rows` as `TABLE`. Any thread may call it."""
    import duckdb

    try:
        with _database(os.getpid()).cursor() as cursor:
            if rows is not None:
                cursor.register(TABLE, rows)
            return cursor.sql(sql, params=parameters).to_arrow_table()
    except duckdb.Error as error:
        gist = str(error).partition("\n")[0].split(" Error: ", 1)[-1]
        gist = gist.removesuffix(" You might need to add explicit type casts.")
        raise EngineError(f"{gist.rstrip('.!'):.300}.") from None


def quoted(name: str) -> str:
    """Write a column's name as SQL."""
    return '"' + name.replace('"', '""') + '"'


@cache
def _database(process: int) -> Any:
    """Each `process` opens its own, as a fork may have caught its parent's in mid-query."""
    import duckdb

    database = duckdb.connect(":memory:", config=dict[str, Any](_SETTINGS))
    macros = [_DIVISION, *map(_QUICK_PART.format, QUICK_PARTS)]
    statements = [_LOCALE, *macros, "SET lock_configuration = true"]
    database.execute("; ".join(statements)).fetchall()
    return database
