"""What `prepare` reads, joins, refuses and writes beside the rows."""

import gzip
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from launch.config.loader import load_config
from tests.launch.prepare.support import prepare, write_csv, written
from trainer.data.discovery.finding import find_data

START = datetime(2024, 1, 13, tzinfo=UTC)
USERS = ["007", "7", "ana", "Zoë", "12"]
EVENTS = [
    {
        "user": USERS[n % 5],
        "item": n * 7 % 23,
        "when": START + timedelta(hours=n * 37 % 100),
        "price": n * 101.25,
        "zip": f"{n % 3:05}",
        "stars": n % 4 or None,
    }
    for n in range(100)
]
TIMED = "--time", "when"


@pytest.fixture(autouse=True)
def in_a_folder_with_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("log.csv", EVENTS)


def trainable_config(folder="work"):
    """The config, once training's own checks of it and of its files have passed."""
    config = load_config(f"{folder}/config.yaml")
    find_data(config.data_spec, lambda _: None)
    return config


def german():
    rows = [x | {"price": f"{x['price']:_.2f}".translate({46: ",", 95: "."})} for x in EVENTS]
    write_csv("german.csv", rows, delimiter=";", encoding="cp1252")
    return "german.csv", "--encoding", "cp1252"


def json_lines():
    lines = "\n".join(json.dumps(event, default=str) for event in EVENTS)
    Path("log.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    return ("log.jsonl.gz",)


def text_beside_parquet():
    Path("parts").mkdir()
    pq.write_table(pa.Table.from_pylist(EVENTS[:40]), "parts/0.parquet")
    write_csv("parts/1.tsv", EVENTS[40:], delimiter="\t")
    return ("parts/*",)


def no_header():
    Path("bare.csv").write_text(Path("log.csv").read_text().partition("\n")[2] + "1,2\n")
    return "bare.csv", "--columns", ",".join(EVENTS[0]), "--skip-bad-rows"


@pytest.mark.parametrize("save", [german, json_lines, text_beside_parquet, no_header])
def test_columns_keep_their_values_however_the_log_is_saved(save):
    path, *flags = save()
    prepare(path, "retrieval", *TIMED, *flags).output()
    rows = [row for split in written().values() for row in split]
    found = sorted(({x: row[x] for x in EVENTS[0]} for row in rows), key=lambda x: x["price"])
    assert found == EVENTS
    assert {type(row["stars"]) for row in rows} == {int, type(None)}


def test_a_columns_last_value_may_change_its_type():
    early = [{"user": 7, "item": n, "when": n, "size": n, "code": n} for n in range(3)]
    write_csv("a.csv", early)
    write_csv("b.csv", [{"user": 7, "item": "007", "when": 1.5, "size": 0.5, "code": "#REF!"}])
    said = prepare("[ab].csv", "next_item", *TIMED).output()
    assert written()["test"] == [
        early[2]
        | {"item": "2", "code": "2", "history": ["0", "1", "007"], "history_when": [0, 1, 1.5]}
    ]
    assert "'code' stays text, as it has '#REF!' among its numbers." in said


def test_parquets_types_stay_and_nanoseconds_since_1970_stay_apart():
    table = pa.table(
        {
            "user": pa.array(["1"] * 4).dictionary_encode(),
            "item": pa.array([1, 2, 3, 4], pa.int16()),
            "when": [1_700_000_000 * 10**9 + n for n in (3, 2, 1, 0)],
            "vector": pa.array([[1.0, 2.0]] * 4, pa.list_(pa.float32(), 2)),
            "page": [{"kind": "home"}] * 4,
        }
    )
    pq.write_table(table, "log.parquet")
    prepare("log.parquet", "next_item", *TIMED).output()
    (row,) = written()["test"]
    assert (row["user"], row["history"], row["page.kind"]) == ("1", [4, 3, 2], "home")
    assert row["vector"] == [1, 2]
    assert load_config("work/config.yaml").features["history"].time_unit == "ns"
    assert pq.read_schema("work/items.parquet").types == [pa.int16()]


@pytest.mark.parametrize("task", ["next_item", "retrieval", "ranking"])
def test_names_and_paths_stay_text(task):
    user, item, time = 'u"; DROP TABLE events; --', "it'em: #1", "null"
    names = {"user": user, "item": item, "when": time, "price": "history", "zip": "position"}
    path = write_csv("it's.csv", [{names.get(k, k): x for k, x in e.items()} for e in EVENTS])
    output = "a=1/o'ut [1]*"
    flags = [
        "--time",
        time,
        "--action",
        "stars",
        *["--label", "y=history % 2 < 1"] * (task == "ranking"),
    ]
    prepare(path, task, *flags, user=user.upper(), item=item, output=output).output()
    row = written(output)["test"][-1]
    assert list(row)[:7] == [*names.values(), "stars", "history_"]
    assert len(row["history_"]) == len(row["history_stars"]) > 0
    assert trainable_config(output).features["history_"].table == item


def test_events_without_a_user_an_item_or_a_time_are_left_out_and_counted():
    gaps = [EVENTS[0] | {name: gap} for name, gap in (("user", ""), ("item", "NaN"), ("when", ""))]
    prepare("log.csv", "next_item", *TIMED, output="clean").output()
    said = prepare(write_csv("gaps.csv", gaps + EVENTS), "next_item", *TIMED).output()
    assert "3 of 103 rows are left out, as 'user' is empty in 1, 'item' is empty in 1" in said
    assert written() == written("clean")


def test_attributes_are_joined_and_only_what_a_request_knows_is_an_input():
    write_csv("users.csv", [{"id": x, "age": 20 + n, "zip": x[0]} for n, x in enumerate(USERS[:4])])
    items = [{"item": n, "tags": "a|b|c"[: 1 + n % 3 * 2], "weight": n / 7} for n in range(30)]
    write_csv("items.csv", items)
    flags = "--users", "users.csv", "--users-key", "id", "--items", "items.csv"
    said = prepare("log.csv", "retrieval", *TIMED, *flags, "--context", "when,zip").output()

    assert "--users lacks 1 of the log's 5 users, such as '12'" in said
    for row in (row for split in written().values() for row in split):
        assert row["age"] == dict(zip(USERS, [20, 21, 22, 23, None], strict=True))[row["user"]]
        assert items[row["item"]].items() <= row.items()
    assert pq.read_table("work/items.parquet").to_pylist() == items[:23]
    config = trainable_config()
    assert config.tasks["item"].item_features == ["tags", "weight"]
    assert {*config.features, *config.data.dense} >= {"user_zip", "age", "zip", "when_hour"}
    assert not {*config.features, *config.data.dense} & {"price", "stars", "seen"}
    assert config.retrieval.seen.column == "seen"


@pytest.mark.parametrize(("task", "column"), [("next_item", "history"), ("retrieval", "seen")])
def test_seen_items_stay_left_out_where_users_return_to_them(task, column):
    write_csv("log.csv", [event | {"item": event["item"] % 6} for event in EVENTS])
    assert "give the task `seen: none`" in prepare("log.csv", task).output()
    assert trainable_config().retrieval.seen.column == column


def test_a_split_by_the_files_order_says_if_it_holds_out_whole_users():
    write_csv("grouped.csv", sorted(EVENTS, key=lambda event: event["user"]))
    grouped = prepare("grouped.csv", "retrieval", output="grouped").output()
    assert "In 100% of the held-out events, the user has no training event" in grouped
    mixed = prepare("log.csv", "retrieval", output="mixed").output()
    assert "With no --time" in mixed
    assert "no training event" not in mixed
    assert "--time" not in prepare("grouped.csv", "retrieval", *TIMED).output()


def test_an_offset_may_stand_apart_from_its_time():
    zones = [(-5, " -0500"), (5.5, ".000 +05:30"), (0, " +0000 UTC"), (1, "+01:00")]
    rows = [
        event | {"when": f"{event['when'] + timedelta(hours=hours):%Y-%m-%d %H:%M:%S}{zone}"}
        for event, (hours, zone) in zip(EVENTS, zones * 25, strict=True)
    ]
    prepare(write_csv("zones.csv", rows), "next_item", *TIMED).output()
    prepare("log.csv", "next_item", *TIMED, output="clean").output()
    assert written() == written("clean")


def test_ranking_has_no_input_that_the_label_or_the_action_is_in():
    flags = "--action", "stars", "--label", "cheap=price % 3 < 1"
    prepare("log.csv", "ranking", *TIMED, *flags).output()
    config = trainable_config()
    assert config.data.label == ["cheap"]
    assert config.data.dense == ["n_prior", "prior_mean_stars", "item_n_prior"]
    assert {*config.features} == {"user", "item", "history", "zip", "when_hour", "when_weekday"}


@pytest.mark.parametrize(("action", "buckets"), [("stars", None), ("price", 16)])
def test_actions_stay_beside_their_items(action, buckets, monkeypatch):
    monkeypatch.setattr("launch.prepare.samples.MAX_ACTIONS", 50)
    prepare("log.csv", "next_item", *TIMED, "--action", action).output()
    row = written()["test"][0]
    by_time = {event["when"]: event[action] for event in EVENTS}
    expected = [by_time[time] for time in row["history_when"]]
    assert row[f"history_{action}"] == (expected if buckets else [str(x).lower() for x in expected])
    features = trainable_config().features
    assert features[features["history"].actions].buckets == buckets


def test_only_its_own_output_is_replaced_and_only_if_asked():
    prepare("log.csv", "next_item").output()
    assert "Add --overwrite" in prepare("log.csv", "retrieval").refusal()
    assert "holds the input" in prepare("work/test.parquet", "retrieval", "--overwrite").refusal()
    prepare(
        "log.csv", "ranking", "--label", "stars", "--overwrite", "--spill-dir", "spill"
    ).output()
    names = sorted(path.name for path in Path("work").iterdir())
    assert names == ["config.yaml", "test.parquet", "train.parquet", "valid.parquet"]
    assert not any(Path("spill").iterdir())

    Path("work/config.yaml").write_text("mine")
    assert "Name a new folder" in prepare("log.csv", "next_item", "--overwrite").refusal()
    assert Path("work/config.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("next_item", "--time wen", "no column 'wen', which --time names. Did you mean 'when'"),
        ("next_item", "--time user", "--user and --time both name 'user'"),
        ("next_item", "--time day", "log.csv, row 1, column 'day': '01/02/2024' is not a time"),
        ("next_item", "--time typo", "row 3, column 'typo': '2024-02-30' is not a time"),
        ("next_item", "--time same", "train.parquet would be empty, as no user has two"),
        ("retrieval", "--time same", "would be empty, as the events have too few distinct times"),
        ("next_item", "--test-share 0.2", "are for --split time"),
        ("retrieval", "--test-share 0.9", "below 1 together"),
        ("retrieval", "--label stars", "--label is for --task ranking"),
        ("retrieval", "--context item", "is the user or the item"),
        ("retrieval", "--users log.csv", "has 20 rows for the user '007'"),
        ("retrieval", "--items other.csv", "has none of the log's items"),
        ("ranking", "", "needs --label"),
        ("ranking", "--label y=star>1", "no column 'star'. Did you mean 'stars'"),
        ("ranking", "--label y=zip+1", "--label y: No function matches"),
        ("ranking", "--label stars=price>1", "the events have a column 'stars'"),
        ("ranking", "--label item", "'item' is the item, and no label"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(task, flags, message):
    more = {"day": "01/02/2024", "same": 5}
    rows = [x | more | {"typo": f"2024-02-{28 + n % 3}"} for n, x in enumerate(EVENTS)]
    write_csv("log.csv", rows)
    write_csv("other.csv", [{"item": "00", "weight": 1}])
    assert message in prepare("log.csv", task, *flags.split()).refusal()
    assert sorted(path.name for path in Path().iterdir()) == ["log.csv", "other.csv"]
