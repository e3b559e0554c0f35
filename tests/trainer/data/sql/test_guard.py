"""What an expression may do, and what the engine would refuse if one got past the guard."""

import socket
import subprocess
import sys

import pyarrow as pa
import pytest

from tests.support.command import environment
from trainer.data.sql import engine
from trainer.data.sql.guard import ExpressionError, columns_of
from trainer.data.sql.query import SqlQuery


@pytest.mark.parametrize(
    ("sql", "problem"),
    [
        ("random()", "depends on more"),
        ("uuid()", "depends on more"),
        ("now()", "depends on more"),
        ("today()", "depends on more"),
        ("version()", "depends on more"),
        ("current_setting('home_directory')", "depends on more"),
        ("getvariable('x')", "depends on more"),
        ("json_serialize_plan('select 1')", "depends on more"),
        ("sleep_ms(1)", "depends on more"),
        ("list_transform(a, lambda x: x + RANDOM())", "depends on more"),
        ('case when a then 1 else "random"() end', "depends on more"),
        ("current_date", "reads the clock"),
        ("a < CURRENT_TIMESTAMP", "reads the clock"),
        ("age(a)", "reads the clock"),
        ("a.age()", "write age"),
        ("main.random()", "write random"),
        ("ago(interval 1 day)", "is a macro, in which current_timestamp"),
        ("get_block_size('memory')", "is a macro, in which it has a subquery"),
        ("geomean(a)", "is a macro, in which avg"),
        ("timetz '12:00:00' at time zone 'Europe/Berlin'", "needs a date"),
        ("list_aggregate(a, 'reservoir_quantile', 0.5)", "not random"),
        ("list_aggregate(a, 'reser' || 'voir_quantile', 0.5)", "not random"),
        ("a - avg(a)", "other rows"),
        ("count(*)", "other rows"),
        ("row_number() over ()", "a window"),
        ("(select 1)", "a subquery"),
        ("a in (select * from range(3))", "a subquery"),
        ("columns('a')", "COLUMNS"),
        ("#1", "placeholder"),
        ("$1", "placeholder"),
        ("unnest(a)", "not among"),
        ("read_text('x')", "not among"),
        ("getenv('HOME')", "not among"),
        ("st_area(a)", "not among"),
        ("list_transform(a, x -> x + 1)", "lambda x"),
        ("a from b", "single expression"),
        ("a where b", "single expression"),
        ("a, b", "single expression"),
        ("a as b", "single expression"),
        ("distinct a", "single expression"),
        ("1 union select 2", "single expression"),
        ("1; select 2", "single expression"),
        ("1; load json", "not valid SQL"),
        ("1) + (2", "not valid SQL"),
        ("rating >=", "not valid SQL"),
        pytest.param("abs(" * 400 + "1" + ")" * 400, "deep|depth", id="deep"),
    ],
)
def test_an_expression_that_sees_more_than_its_row_is_refused_by_its_key(sql, problem):
    with pytest.raises(ExpressionError, match=f"^data.derive.x: .*({problem})"):
        SqlQuery({"x": sql}, {}, ["x"])


@pytest.mark.parametrize(
    ("sql", "columns"),
    [
        ("hour(to_timestamp(timestamp)) -- in UTC", ["timestamp"]),
        ('concat(user.id, "a b", year)', ["user.id", "a b", "year"]),
        ("[x * scale for x in xs if x > 0]", ["xs", "scale"]),
        ("list_sum(list_transform(xs, lambda x, i: x.price * i)) + x", ["xs", "x"]),
        ("if(a between 1 and 2, nullif(b, 0), split_part(c, '|', 1)::int)", ["a", "b", "c"]),
        ("payload -> 'a' ->> 'b'", ["payload"]),
        ("age(a, b) > interval 1 day and list_aggregate(c, 'max') > 1", ["a", "b", "c"]),
        ("extract(hour from t at time zone 'Asia/Tokyo')", ["t"]),
        ("trim(a) like 'x%' or substring(b from 2) in ('a', 'b')", ["a", "b"]),
    ],
)
def test_the_columns_of_an_expression_are_found(sql, columns):
    assert sorted(".".join(path) for path in columns_of(sql, "key")) == sorted(columns)


def test_the_engine_itself_reaches_no_file_server_or_extension_and_keeps_its_settings(tmp_path):
    (secret := tmp_path / "secret.csv").write_text("a\n1\n")
    (extension := tmp_path / "own.duckdb_extension").write_bytes(bytes(1024))
    rows = pa.table({"a": [1]})  # noqa: F841, as a query must not find it either
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        for sql in [
            f"SELECT * FROM read_text('{secret}')",
            f"SELECT * FROM '{secret}'",
            f"COPY (SELECT 1) TO '{tmp_path}/written.csv'",
            f"INSTALL '{url}/own.duckdb_extension'",
            f"LOAD '{extension}'",
        ]:
            with pytest.raises(engine.EngineError, match=r"disabled (by|through) configuration"):
                engine.run(sql)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    with pytest.raises(engine.EngineError, match="locked"):
        engine.run("SET TimeZone = 'Asia/Tokyo'")
    with pytest.raises(engine.EngineError, match="does not exist"):
        engine.run("SELECT * FROM rows")
    automatic = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    assert engine.run(automatic)["value"].to_pylist() == ["false", "false"]
    assert set(tmp_path.iterdir()) == {secret, extension}


ELSEWHERE = """
from trainer.data.sql.query import SqlQuery
query = SqlQuery({"x": "concat(hour(to_timestamp(0)), ' ', year(to_timestamp(0)))"}, {}, ["x"])
print(query({}, 1)["x"][0])
"""


def test_times_are_in_utc_and_gregorian_whatever_the_machine_says(tmp_path):
    env = environment(tmp_path / "home", TZ="Asia/Bangkok", LC_ALL="th_TH.UTF-8")
    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE], env=env, text=True)
    assert printed == "0 1970\n"
    assert not list((tmp_path / "home").iterdir())
