"""A sequence's times and actions, as users write them."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.samples import merged, read_all
from trainer.config import Config
from trainer.core.errors import UserError

DAY = 1_706_659_200  # 2024-01-31
NEXT = DAY + 86_400
COLUMNS = {
    "y": [1, 0, 1, 0],
    "ids": [[1, None, 2, 3], None, [], [4]],
    "when": [[10, None, 20, 30], [], None, [-5]],
    "did": [[5, None, 6, 7], [], None, [8]],
}
CSV = "y,ids,when,did\n1,1||2|3,10||20|30,5||6|7\n0,,,\n1,,,\n0,4,1969-12-31 23:59:55,8\n"


def config_of(path, did=None, **ids):
    sequence = {"table": "t", "pooling": "sequence", "max_length": 2, "separator": "|"}
    tree = {
        "data": {"train": str(path), "label": "y"},
        "tables": {"t": {"rows": 9, "dim": 4, "ids": "direct"}},
        "features": {"ids": sequence | {"times": "when", "actions": "did"}, "did": sequence},
    }
    return Config.model_validate(merged(tree, {"features": {"ids": ids, "did": did or {}}}))


def read(folder, content, **changes):
    if isinstance(content, str):
        (path := folder / "data.csv").write_text(content)
    else:
        pq.write_table(pa.table(content), path := folder / "data.parquet")
    return read_all(config_of(path, **changes)).to_pydict()


def pair(when):
    return {"y": [1], "ids": [[1, 2]], "when": when, "did": [[3, 4]]}


@pytest.mark.parametrize("content", [COLUMNS, CSV], ids=["parquet", "csv"])
def test_times_and_actions_stay_with_the_ids_that_are_kept(tmp_path, content):
    samples = read(tmp_path, content)
    assert samples["bags0"] == [[2, 3], [], [], [4]]
    assert samples["bags1"] == [[6, 7], [], [], [8]]
    assert samples["bags2"] == [[20, 30], [], [], [-5]]


def test_the_time_and_the_action_of_padding_are_dropped_with_it(tmp_path):
    content = {"y": [1], "ids": [[0, 0, 5]], "when": ["-|-|2024-01-31"], "did": [[7]]}
    assert read(tmp_path, content, padding=0)["bags2"] == [[DAY]]


MOMENTS = [datetime.fromtimestamp(x, UTC) for x in (DAY + 0.9, NEXT)]
CLEAN = [
    (pa.array([MOMENTS], pa.list_(pa.timestamp("ms", "Asia/Tokyo"))), "s"),
    (pa.array([MOMENTS], pa.list_(pa.timestamp("ns"))), "ms"),
    ([[date(2024, 1, 31), date(2024, 2, 1)]], "s"),
    ([[DAY + 0.9, NEXT]], "s"),
    ([[Decimal(DAY), Decimal(NEXT)]], "s"),
    (pa.array([[DAY, NEXT]], pa.list_(pa.uint32())), "s"),
    ([[DAY * 1000 + 999, NEXT * 1000]], "ms"),
    ([[DAY * 10**9 + 10**9 - 1, NEXT * 10**9]], "ns"),
    ([["2024-01-31", " 2024-02-01 00:00:00.5"]], "s"),
    ([["2024-01-31T01:00:00+01:00", "2024-02-01T00:00:00Z"]], "s"),
    ([[f"{DAY}.0", "1.7067456e9"]], "s"),
]
PRINTED = [
    "2024/1/31|2024-02-01 00:00:00 UTC",
    f"[{DAY}, {NEXT}]",
    "['2024-01-31T00:00:00.000000000'\n '2024-02-01T00:00:00.000000000']",
    "[2024-01-31, 2024-02-01 00:00:00]",
    '{"2024-01-31 00:00:00+00","2024-02-01 00:00:00+00"}',
    "[Timestamp('2024-01-31 00:00:00'), Timestamp('2024-02-01 09:00:00+0900', tz='Asia/Tokyo')]",
]


def test_every_way_to_write_a_time_gives_the_same_seconds(tmp_path):
    for when, unit in [*CLEAN, *(([text], "s") for text in PRINTED)]:
        assert read(tmp_path, pair(when), time_unit=unit)["bags2"] == [[DAY, NEXT]], when


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("when", [1, 2], "'when': the list of times has length 2, but features.ids has length 1"),
        ("when", None, "'when': the list of times has length 0"),
        ("when", [None], "'when': an empty value is no time"),
        ("when", [DAY * 1000], "'when': 1706659200000 is no time in s .*features.ids.time_unit"),
        ("did", [], "'did': the list of actions has length 0, but features.ids has length 1"),
    ],
)
def test_a_bad_list_is_named_with_its_row(tmp_path, column, value, message):
    with pytest.raises(UserError, match=f"row 4, column {message}"):
        read(tmp_path, COLUMNS | {column: [*COLUMNS[column][:3], value]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"did": [[5, 6, 7, 8]]}, "actions has length 4, but features.ids has length 3"),
        ({"did": [[5, 6, None, 7]]}, "gaps are in other places"),
        ({"when": ["1||2|01/02/24"]}, "'01/02/24' is not a time"),
        ({"when": ["1||2|2024-02-30"]}, "'2024-02-30' is not a time"),
        ({"when": [[True] * 4]}, "True is not a time"),
        ({"when": pa.array([[1.7e9] * 4], pa.list_(pa.float32()))}, "has lost digits"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=f"row 1, .*{message}"):
        read(tmp_path, {name: values[:1] for name, values in COLUMNS.items()} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pooling": "sum"}, "only a sequence has times"),
        ({"times": None, "time_unit": "ms"}, "time_unit is that of its times"),
        ({"times": "y"}, "gives the answer away"),
        ({"actions": "dit"}, "'dit' is not another feature .*Did you mean 'did'"),
        ({"actions": "ids"}, "'ids' is not another feature"),
        ({"did": {"max_length": 3}}, "Give the two the same max_length"),
        ({"did": {"times": "when"}}, "no times or actions of its own"),
    ],
)
def test_the_config_is_checked(changes, message):
    with pytest.raises(ValueError, match=message):
        config_of("unused", **changes)
