"""How expressions build on each other, and how their inputs get their types."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from trainer.data.config import COLUMN_TYPES
from trainer.data.sql import engine
from trainer.data.sql.column_types import TYPES
from trainer.data.sql.guard import ExpressionError
from trainer.data.sql.query import RowError, SqlQuery

NOON = datetime(2024, 5, 6, 12, tzinfo=UTC)


def evaluate(expressions, types=None, **inputs):
    query = SqlQuery(expressions, types or {}, expressions)
    arrays = {name: pa.array(inputs[name.lower().replace(".", "_")]) for name in query.inputs}
    rows = len(next(iter(inputs.values())))
    return {name: values.to_pylist() for name, values in query(arrays, rows).items()}


def test_a_name_means_the_derived_column_except_in_its_own_expression():
    expressions = {"cheap": "PRICE < 5", "price": "price // 100", 'a "b"': "cheap::int + 1"}
    found = evaluate(expressions, price=[300, 900])
    assert found == {"cheap": [True, False], "price": [3, 9], 'a "b"': [2, 1]}
    assert SqlQuery(expressions | {"other": "more"}, {}, ["cheap"]).inputs == {
        "price": "data.derive.price"
    }


def test_a_division_by_zero_is_null_and_so_above_no_threshold():
    expressions = {"share": "watched / length", "finished": "watched / length > 0.9"}
    found = evaluate(expressions, watched=[0, 5, 5], length=[0, 0, 10])
    assert found == {"share": [None, None, 0.5], "finished": [None, None, False]}


def test_expressions_that_need_each_other_are_refused():
    with pytest.raises(ExpressionError, match=r"data.derive.a: it needs b, which needs a\."):
        SqlQuery({"a": "b + 1", "b": "a + 1"}, {}, ["a"])


def test_fields_of_structs_and_constants_need_no_other_column():
    found = evaluate({"x": "user.a.b + User.c"}, user_a_b=[1, None], user_c=[2, 3])
    assert found == {"x": [3, None]}
    assert evaluate({"one": "1"}, unused=[0, 0]) == {"one": [1, 1]}


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("bigint", [" 7", "7.0", "+7", "", "NA"], [7, 7, 7, None, None]),
        ("bigint", [7.0, float("nan")], [7, None]),
        ("bigint", [Decimal("7.00")], [7]),
        ("ubigint", [str(2**64 - 1)], [2**64 - 1]),
        ("double", ["1e3", "NaN", "\\N"], [1000, None, None]),
        ("boolean", ["TRUE", "false", "1", ""], [True, False, True, None]),
        ("varchar", [" a ", "", "NULL", "NA"], ["a", None, None, "NA"]),
        ("varchar", [7.0, None], ["7", None]),
        ("varchar", pa.array(["a", "a"]).dictionary_encode(), ["a", "a"]),
        ("date", ["2024-05-06"], [date(2024, 5, 6)]),
        ("timestamp", ["2024-05-06 12:00:00", "2024-05-06T14:00:00+02:00"], [NOON, NOON]),
        ("timestamp", pa.array([NOON], pa.timestamp("ns", "Asia/Tokyo")), [NOON]),
        ("bigint[]", ["[1, 2]", "[]", ""], [[1, 2], [], None]),
        ("bigint[]", pa.array([[9.0], [1.0, None], None])[1:], [[1, None], None]),
    ],
)
def test_an_input_has_its_type_however_it_is_stored(kind, values, expected):
    assert evaluate({"x": "a"}, {"a": kind}, a=values) == {"x": expected}


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("bigint", ["1", "2", "7.5"]),
        ("bigint", [1.0, 2.0, 7.5]),
        ("bigint", [1.0, 2.0, 2.0**60]),
        ("timestamp", [None, None, 1_700_000_000]),
        ("timestamp", ["2024-05-06", "", "06/05/2024"]),
        ("varchar[]", ["[a]", "", "a|b"]),
    ],
)
def test_a_value_that_its_type_would_change_is_refused_with_its_row(kind, values):
    with pytest.raises(RowError, match=r"as which data.derive.x reads it.*data.types.a") as caught:
        evaluate({"x": "a"}, {"a": kind}, a=[*values, values[0]])
    assert caught.value.index == 2


def test_a_failure_names_the_expression_and_the_row():
    with pytest.raises(RowError, match=r"data.derive.y fails: Could not convert") as caught:
        evaluate({"z": "y + 1", "x": "upper(a)", "y": "x::int"}, a=["1", "2", "b", "c"])
    assert caught.value.index == 2
    with pytest.raises(
        ExpressionError, match=r"data.derive.y: .*It reads a as varchar .it has '#REF!'"
    ):
        evaluate({"x": "1", "y": "a > 1"}, {"a": "varchar"}, a=["1", "#REF!", "2"])


@pytest.mark.parametrize("part", engine.QUICK_PARTS)
def test_a_quick_part_of_a_time_equals_duckdbs_own(part):
    seconds = [*np.random.default_rng(0).uniform(-6e10, 2e11, 500), -0.5, 0, None]
    for kind in ("TIMESTAMPTZ", "TIMESTAMP", "DATE"):
        time = f"to_timestamp(s)::{kind}"
        sql = f"SELECT {part}({time}) AS a, system.main.{part}({time}) AS b FROM {engine.TABLE}"
        found = engine.run(sql, pa.table({"s": seconds}))
        assert found["a"].equals(found["b"])


def test_the_config_takes_every_type():
    assert set(COLUMN_TYPES) == set(TYPES)
