"""`init` with labels that are expressions, with times, and with structs."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from launch.config.loader import load_config
from tests.support.command import shardline
from tests.support.samples import read_all
from tests.trainer.data.test_derived import nested, ratings

ROWS = 400
RNG = np.random.default_rng(0)
TIMES = pd.Series(pd.to_datetime(RNG.integers(1_700_000_000, 1_710_000_000, ROWS), unit="s"))
SECONDS = (TIMES - pd.Timestamp(0)) // pd.Timedelta("1s")
FRAME = pd.DataFrame(
    {"user": RNG.integers(20, size=ROWS), "rating": RNG.integers(21, size=ROWS) / 2}
)
LIKED = "liked=rating >= 8"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_init(path, *labels):
    options = [word for label in labels for word in ("--label", label)]
    return shardline("init", path, *options, "--output", "config.yaml")


def init(path, *labels):
    said = run_init(path, *labels).output()
    return load_config("config.yaml", ["data.valid_share=null"]), said


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
def test_a_label_may_be_an_expression_and_what_it_reads_is_no_input(options):
    FRAME.to_csv("a.csv", index=False, **options)
    config, said = init("a.csv", LIKED, "stars=least(rating, 9) / 2 -- of: 5 #")
    assert config.data.derive["liked"] == "rating >= 8"
    assert (list(config.features), config.data.dense) == (["user"], [])
    assert "'rating' is left out: a label is made from it" in said
    assert {name: task.kind for name, task in config.tasks.items()} == {"stars": "regression"}
    samples = read_all(config)
    assert samples["label0"].to_pylist() == (FRAME.rating >= 8).tolist()
    assert samples["label1"].to_pylist() == (FRAME.rating.clip(upper=9) / 2).tolist()


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("rating >= 8", "as NAME=SQL"),
        ("liked=", "as NAME=SQL"),
        ("liked=random() > 0.5", "data.derive.liked: random()"),
        ("liked=ratin >= 8", "Did you mean 'rating'?"),
    ],
)
def test_a_bad_expression_is_refused(label, message):
    FRAME.to_csv("a.csv", index=False)
    assert message in run_init("a.csv", label).refusal()


@pytest.mark.parametrize(
    ("path", "name", "values"),
    [
        ("a.parquet", "timestamp", SECONDS),
        ("a.parquet", "seen", TIMES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        ("a.parquet", "when", TIMES.astype(str)),
        ("a.csv", "event time", SECONDS * 1000),
        ("a.csv", "ts", SECONDS * 10**9 + 5 * 10**8),
        ("a.csv", "order", (TIMES + pd.Timedelta("2h")).dt.strftime("%Y-%m-%dT%H:%M:%S+02:00")),
    ],
)
def test_a_time_becomes_its_hour_and_weekday_in_utc(path, name, values):
    frame = FRAME.assign(**{name: values})
    frame.to_parquet(path) if path == "a.parquet" else frame.to_csv(path, index=False)
    config, _ = init(path, LIKED)
    stem = name.replace(" ", "_")
    assert list(config.features) == ["user", f"{stem}_hour", f"{stem}_weekday"]
    samples = read_all(config)
    assert samples["bags1"].flatten().to_pylist() == TIMES.dt.hour.tolist()
    assert samples["bags2"].flatten().to_pylist() == (TIMES.dt.day_of_week + 1).tolist()


def test_a_date_has_no_hour_and_a_time_that_follows_the_label_is_left_out():
    FRAME.assign(day=TIMES.dt.date, paid_at=TIMES.where(FRAME.rating >= 8)).to_parquet("a.parquet")
    config, said = init("a.parquet", LIKED)
    assert list(config.features) == ["user", "day_weekday"]
    assert "'paid_at' is left out: it gives the label away" in said


def test_the_fields_of_structs_get_roles():
    pq.write_table(table := nested(ratings()), "a.parquet")
    config, _ = init("a.parquet", LIKED)
    assert {"user.ID", "item.about.y"} < set(config.features)
    assert config.data.dense == ["item.about.p"]
    assert len(read_all(config)) == len(table)
