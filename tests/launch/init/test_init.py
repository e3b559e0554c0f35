"""`init`, on data that no recipe was written for."""

import gzip
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from launch.config.loader import load_config
from launch.init import sample
from launch.init.evidence import distinct_estimate
from tests.support.command import shardline
from tests.support.runs import ALONE, plan_for
from tests.support.samples import load_splits
from trainer.training.trainer import Trainer

ROWS = 6000


@pytest.fixture(scope="module")
def shop():
    rng = np.random.default_rng(0)
    region, item = rng.zipf(1.5, ROWS) % 60, rng.integers(1000, 1300, size=ROWS)
    stock, discount = rng.integers(900, size=ROWS), rng.random(ROWS)
    logit = 3 * (region % 2) - 2 * (item % 3 == 0) + stock / 300 + discount - 3
    bought = rng.random(ROWS) < 1 / (1 + np.exp(-logit))
    lists = [rng.integers(1000, 1300, size=n).tolist() for n in rng.integers(6, size=ROWS)]
    return pd.DataFrame(
        {
            "order": rng.permutation(ROWS),
            "token": [f"{x:016x}" for x in rng.integers(2**62, size=ROWS)],
            "when": pd.date_range("2024-01-01", periods=ROWS, freq="7min").astype(str),
            "created_at": 1.7e9 + np.arange(ROWS) // 3,
            "Bought": bought,
            "refunded": np.where(bought, "no", "n.a."),
            "shop": "main",
            "region": region,
            "customerID": np.where(rng.random(ROWS) < 0.1, np.nan, rng.integers(500, size=ROWS)),
            "zip": [f"{x:05}" for x in rng.integers(200, size=ROWS)],
            "item": item,
            "seen": lists,
            "tags": ["|".join(rng.choice([*"abcdefg"], n)) for n in rng.integers(4, size=ROWS)],
            "city": rng.choice(["New York", "Rio de Janeiro", "Oslo, Norway"], ROWS),
            "stock": stock,
            "n_visits": rng.poisson(2, ROWS),
            "discount": discount,
            "null": rng.choice(["x", "y"], ROWS),
            "a: #b": rng.choice(["x", "y"], ROWS),
        }
    )


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*data, label="bought"):
    said = shardline("init", *data, "--label", label, "--output", "shop.yaml").output()
    return load_config("shop.yaml"), said


def as_text(frame):
    return frame.assign(seen=["|".join(map(str, ids)) for ids in frame["seen"]])


SAVERS = {
    "shop.parquet": lambda frame, name: frame.to_parquet(name),
    "shop.csv": lambda frame, name: as_text(frame).to_csv(name),
    "german.csv.gz": lambda frame, name: as_text(frame).to_csv(name, sep=";", decimal=","),
    "french.tsv": lambda frame, name: as_text(frame).to_csv(name, sep="\t", decimal=","),
    "parts": lambda frame, name: frame.to_parquet(name, partition_cols=["null", "shop"]),
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_column_gets_its_role_and_the_config_trains_well(shop, name):
    SAVERS[name](shop, name)
    config, said = init(name)
    assert config.data.dense == ["stock", "n_visits", "discount"]
    singles = {"region", "customerID", "zip", "item", "city", "null", "a: #b"}
    times = {"when_hour", "when_weekday"}
    assert config.features.keys() == singles | times | {"seen", "tags"}
    assert {n: f.table for n, f in config.features.items() if f.pooling == "mean"} == {
        "seen": "item",
        "tags": "tags",
    }
    assert config.input_schema.keyed == list(config.tables)
    reasons = {"order": "a row id", "token": "a row id", "when": "a time", "created_at": "a time"}
    for column, reason in (reasons | {"shop": "only one value", "refunded": "label away"}).items():
        (note,) = (line for line in said.splitlines() if line.startswith(repr(column)))
        assert reason in note
        assert f"# {note}\n" in Path("shop.yaml").read_text()
    assert ("no name is left out" in said) == ("sv" in name)

    splits = load_splits(config)
    assert (splits.datasets["train"].rows, splits.datasets["valid"].rows) == (5400, 600)
    trainer = Trainer(config, plan_for(config, 1), splits, ALONE)
    list(trainer.train(splits.epoch_steps))
    assert trainer.evaluate("valid").totals.metrics()["auc"] > 0.8


@pytest.mark.parametrize("form", ["${:,.2f}", "{:.1f} kg", "{:,.0f}"])
def test_numbers_with_units_or_currencies_do_not_pass_for_ids(shop, form):
    shop[["Bought", "item"]].assign(cost=(7 * shop["stock"]).map(form.format)).to_csv("shop.csv")
    config, said = init("shop.csv")
    assert [*config.features] == ["item"]
    assert re.search("'cost' is left out: .* is not a number", said)


def beside_item(shop, sep=",", **columns):
    shop[["Bought", "item"]].assign(**columns).to_csv("shop.csv", sep=sep, index=False)
    return init("shop.csv")


@pytest.mark.parametrize(
    ("sep", "form", "reason"),
    [
        (",", lambda n: f"{n},{n % 100:02}", "is not a number"),
        (";", lambda n: f"{n},{n % 100:02} €", "is not a number"),
        (";", lambda n: f"{7 * n:,}", "may have a decimal comma"),
        (";", lambda n: f"{7 * n:,}".replace(",", " "), "is not a number"),
        (",", lambda n: f"{n % 12 + 1:02}/{n % 28 + 1:02}/2024", "a time"),
        (",", lambda n: 20240101 + n % 28, "a time"),
    ],
)
def test_what_only_looks_like_ids_or_could_be_read_two_ways_is_left_out(shop, sep, form, reason):
    config, said = beside_item(shop, sep=sep, x=shop["stock"].map(form))
    assert ([*config.features], config.data.dense, config.data.decimal) == (["item"], [], None)
    assert re.search(f"'x' is left out: .*{reason}", said)


def test_a_stray_value_or_a_first_word_does_not_decide_a_role(shop):
    rng = np.random.default_rng(0)
    config, _ = beside_item(
        shop,
        income=10**4 * shop["stock"] + rng.integers(10**4, size=ROWS),
        serial=np.argsort(np.argsort(shop["stock"])),
        user=np.where(np.arange(ROWS) == 9, 7.5, rng.integers(500, size=ROWS)),
        rebate=np.where(rng.random(ROWS) < 0.005, rng.random(ROWS), 0),
        user_id_count=rng.integers(9, size=ROWS),
        ip=[f"10.0.{n % 9}.{n}" for n in rng.integers(99, size=ROWS)],
        ts=np.where(rng.random(ROWS) < 0.01, 0, 1.7e9 + np.arange(ROWS) // 50),
        **{"Unnamed: 0": np.arange(ROWS) % 100},
    )
    assert config.data.dense == ["income", "rebate", "user_id_count"]
    assert [*config.features] == ["item", "user", "ip", "ts_hour", "ts_weekday"]


def test_a_column_that_gives_a_second_label_away_is_left_out(shop):
    liked = shop["stock"] % 2
    shop[["Bought", "item"]].assign(liked=liked, tip=liked * 1.5).to_parquet("shop.parquet")
    config, said = init("shop.parquet", label="bought,liked,Liked")
    assert (len(config.data.label), config.data.dense) == (2, [])
    assert "'tip' is left out: it gives the label away" in said


def test_rows_with_the_wrong_number_of_fields_are_skipped_if_asked(shop):
    Path("shop.csv").write_text(shop[["Bought", "item"]].to_csv(index=False) + "1\n")
    refusal = shardline("init", "shop.csv", "--label", "bought", "--output", "x.yaml").refusal()
    assert f"line {ROWS + 2}" in refusal and "--skip-bad-rows" in refusal
    assert load_splits(init("shop.csv", "--skip-bad-rows")[0]).skipped == {"train": 1}


def estimated_ids(table):
    (count,) = re.findall(rf"  {table}: .*# about ([\d,]+) ids", Path("shop.yaml").read_text())
    return int(count.replace(",", ""))


def test_rows_sorted_by_an_id_get_an_estimate_for_all_and_a_warning(monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 2**13)
    rows = np.arange(200_000)
    pd.DataFrame({"bought": rows % 2, "user": rows // 8}).to_csv("sorted.csv", index=False)
    _, said = init("sorted.csv")
    assert estimated_ids("user") == pytest.approx(25_000, rel=0.1)
    assert "sorted by 'user'" in said


@pytest.mark.parametrize("name", ["large.parquet", "large.csv.gz"])
def test_a_sample_tells_rare_ids_from_row_ids_and_sizes_for_the_whole(name, monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 2**13)
    rng, rows = np.random.default_rng(0), 200_000
    columns = {"bought": rng.integers(2, size=rows), "user": rng.integers(40_000, size=rows)}
    frame = pd.DataFrame(columns | {"n": rng.integers(9, size=rows), "key": np.arange(rows)})
    frame.to_parquet(name) if "parquet" in name else frame.to_csv(name, index=False)
    config, said = init(name)
    assert estimated_ids("user") == pytest.approx(40_000, rel=0.2)
    assert config.train.batch_size == 1024
    assert "'key' is left out: it is a row id" in said
    assert "from 8,192 of about 200,00" in Path("shop.yaml").read_text()


@pytest.mark.parametrize("exponent", [0, 0.7, 1.05])
def test_the_estimate_of_distinct_ids_is_within_a_factor_of_two(exponent):
    rng, weights = np.random.default_rng(0), np.arange(1, 10**5) ** -float(exponent)
    ids = rng.choice(len(weights), 10**6, p=weights / weights.sum())
    estimate = distinct_estimate(np.unique(ids[: 10**5], return_counts=True)[1], 0.1)
    assert 0.5 < estimate / len(np.unique(ids)) < 2


def test_criteos_integers_are_numbers():
    rng = np.random.default_rng(0)
    lines = ("\t".join(map(str, [n % 2, *rng.integers(9, size=39)])) + "\n" for n in range(200))
    Path("day_0.gz").write_bytes(gzip.compress("".join(lines).encode()))
    config, _ = init("day_0.gz", label="label")
    assert (len(config.data.dense), [*config.features][::25]) == (13, ["C1", "C26"])


@pytest.mark.parametrize(
    ("columns", "label", "message"),
    [
        (["Bought", "item"], "bough", "no column 'bough'.*Did you mean 'Bought'"),
        (["token", "item"], "token", "'token' is not a label: it has 6,000 different texts"),
        (["never", "item"], "never", "'never' is 0 in all 6,000 rows"),
        (["Bought", "discount", "order"], "bought", "no column of ids.*\n  'order' is left out"),
    ],
)
def test_data_that_cannot_be_trained_on_gives_no_config(shop, columns, label, message):
    shop.assign(never=0)[columns].to_parquet("shop.parquet")
    refusal = shardline("init", "shop.parquet", "--label", label, "--output", "x.yaml").refusal()
    assert re.search(message, refusal)
    assert [*Path().iterdir()] == [Path("shop.parquet")]


def test_a_config_is_not_replaced_unless_asked(shop):
    shop.to_parquet("shop.parquet")
    Path("shop.yaml").write_text("mine")
    command = "init", "shop.parquet", "--label", "bought", "--output"
    assert "exists" in shardline(*command, "shop.yaml").refusal()
    assert "among the input" in shardline(*command, "shop.parquet", "--overwrite").refusal()
    assert Path("shop.yaml").read_text() == "mine"
