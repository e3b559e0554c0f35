"""How `init` weighs a column against the label: outcomes, and ids that look like numbers."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from launch.config.loader import load_config
from launch.init.evidence import chance_of_missing, signal_beyond_trend
from tests.support.command import shardline
from tests.support.scoring import Trained, assert_scores
from trainer.export.export import write_export
from trainer.serving.export import Export

ROWS = 5000


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def init(columns, name="log.parquet", label="clicked", **text_options):
    """Return the config, and what the command said. The data gets a plain column of ids too."""
    frame = pd.DataFrame(columns)
    frame["slot"] = [f"s{n % 5}" for n in range(len(frame))]
    if name.endswith(".parquet"):
        frame.to_parquet(name)
    else:
        frame.to_csv(name, index=False, **text_options)
    said = shardline("init", name, "--label", label, "--output", "c.yaml").output()
    return load_config("c.yaml"), said


def inputs_of(config):
    return {*config.data.dense, *config.features} - {"slot"}


def roles_of(config, name):
    places = {"dense": config.data.dense, "ids": config.features}
    return {role for role, names in places.items() if name in names}


def flips(rng, logits):
    return rng.logistic(size=len(logits)) < logits


def first_of(rows, count):
    """Keep the first `count` of the rows that are true."""
    return rows & (np.cumsum(rows) <= count)


@pytest.mark.parametrize("name", ["log.parquet", "log.csv"])
@pytest.mark.parametrize("click_rate", [0.02, 0.3, 0.95])
def test_columns_of_any_type_that_are_set_only_after_a_click_are_left_out(rng, name, click_rate):
    clicked = rng.random(ROWS) < click_rate
    after = clicked & (rng.random(ROWS) < 0.4)
    codes = rng.integers(1, 6, ROWS)
    baskets = [[int(code), 9] if is_set else [] for code, is_set in zip(codes, after, strict=True)]
    columns = {
        "flag": after,
        "amount": after * rng.random(ROWS),
        "gaps_or_zeros": np.where(after, codes, rng.choice([0, np.nan], ROWS)),
        "minus_one": np.where(after, codes, -1),
        "offer_id": np.where(after, codes, np.nan),
        "status": np.where(after, "sent", "open"),
        "basket": baskets if "parquet" in name else ["|".join(map(str, x)) for x in baskets],
    }
    config, said = init(columns | {"clicked": clicked}, name)
    assert inputs_of(config) == set()
    for column in columns:
        reason = f"set only where 'clicked' is 1 (all of {after.sum():,} rows)"
        assert f"{column!r} is left out: it gives the label away, as it is {reason}" in said


def test_an_outcomes_name_tips_the_balance_but_never_decides_alone(rng):
    clicked = rng.random(ROWS) < 0.3
    rare = first_of(clicked, 4)
    columns = {
        "purchased": rare,
        "vip": rare,
        "purchased_last_week": rare,
        "converted": first_of(clicked, 1),
        "dwell_seconds": rng.integers(60, size=ROWS),
        "revenue": rare | first_of(~clicked, 1),
    }
    config, said = init(columns | {"clicked": clicked})
    assert inputs_of(config) == columns.keys() - {"purchased"}
    assert "(all of 4 rows), and is named as an outcome" in said


def test_a_column_that_meets_only_a_common_label_by_chance_stays(rng):
    clicked = rng.random(ROWS) < 0.99
    rare = first_of(clicked, 60)
    config, _ = init({"clicked": clicked, "purchased": rare, "vip": rare})
    assert inputs_of(config) == {"purchased", "vip"}


def test_strong_features_stay_and_an_outcome_with_a_stray_row_does_not(rng):
    in_stock = rng.random(ROWS) < 0.7
    subscriber = in_stock & (rng.random(ROWS) < 0.2)
    clicked = in_stock & (rng.random(ROWS) < np.where(subscriber, 0.98, 0.3))
    columns = {
        "in_stock": in_stock,
        "sold_out": ~in_stock,
        "subscriber": subscriber,
        "x": first_of(clicked, 900) | first_of(~clicked, 1),
    }
    config, said = init(columns | {"clicked": clicked})
    assert inputs_of(config) == {"in_stock", "sold_out", "subscriber"}
    assert "all but 1 of 901 rows" in said


def test_an_outcome_of_any_label_is_left_out_and_a_label_that_is_one_stays(rng):
    saved = rng.random(ROWS) < 0.2
    clicked = rng.random(ROWS) < 0.3
    bought = clicked & (rng.random(ROWS) < 0.2)
    half = rng.random(ROWS) < 0.5
    labels = {"clicked": clicked, "bought": bought, "saved": saved}
    columns = {"a": saved & half, "b": (saved | clicked) & half, "c": half}
    config, said = init(labels | columns, label="clicked,bought,saved")
    assert (config.data.label, inputs_of(config)) == ([*labels], {"c"})
    assert "only where 'saved' is 1" in said
    assert "only where one of the labels is 1" in said


def test_the_chance_of_missing_marked_rows_is_that_of_drawing_without_replacement():
    assert chance_of_missing(10, 3, 2) == pytest.approx(7 / 10 * 6 / 9)
    assert chance_of_missing(10, 3, 8) == 0


@pytest.mark.parametrize(
    ("name", "own_effect", "roles"),
    [("x", 0, {"dense"}), ("x", 0.45, {"dense", "ids"}), ("nextSong", 0, {"dense", "ids"})],
)
def test_integers_with_a_trend_get_both_roles_if_they_may_be_ids(rng, name, own_effect, roles):
    codes = rng.integers(800, size=ROWS)
    clicked = flips(rng, codes / 250 - 1.5 + own_effect * rng.normal(size=800)[codes])
    config, said = init({"clicked": clicked, name: codes})
    assert roles_of(config, name) == roles
    assert ("both dense and a feature" in said) == ("ids" in roles)


@pytest.mark.parametrize(
    ("other", "step", "other_values", "roles"),
    [
        ("item_id", 37, 800, {"ids"}),
        ("y", 37, 800, {"dense", "ids"}),
        ("item_id", 1, 800, {"dense", "ids"}),
        ("item_id", 1, 1600, {"dense"}),  # any small numbers are among these ids
    ],
)
def test_values_shared_with_a_column_of_ids_count_as_far_as_chance_does_not_explain_them(
    rng, other, step, other_values, roles
):
    codes = rng.integers(800, size=ROWS)
    columns = {"x": step * codes, other: step * rng.integers(other_values, size=ROWS)}
    config, _ = init(columns | {"clicked": flips(rng, codes / 250 - 1.5)})
    assert roles_of(config, "x") == roles


def test_a_curved_trend_is_no_signal_beyond_the_trend(rng):
    numbers = rng.integers(500, size=ROWS).astype(float)
    logits = ((numbers - 250) / 150) ** 2 - 1
    scores = [signal_beyond_trend(numbers, flips(rng, logits)) for _ in range(30)]
    assert abs(np.mean(scores)) < 0.6
    assert 0.6 < np.std(scores) < 1.4


@pytest.mark.parametrize(
    ("name", "text_options"),
    [("log.parquet", {}), ("log.csv", {}), ("log.csv", {"sep": ";", "decimal": ","})],
)
def test_a_column_in_both_roles_is_trained_scored_and_exported(rng, name, text_options):
    codes = rng.integers(800, size=ROWS)
    with_gaps = np.where(rng.random(ROWS) < 0.02, np.nan, codes)
    columns = {"clicked": flips(rng, codes / 250 - 1.5), "nextSong": with_gaps}
    config, _ = init(columns | {"cost": rng.random(ROWS).round(2)}, name, **text_options)
    assert roles_of(config, "nextSong") == {"dense", "ids"}

    trained = Trained.alone(config)
    shardline(
        "predict",
        trained.checkpoint,
        "--data",
        name,
        "--output",
        "scores.parquet",
        "--device",
        "cpu",
    ).output()
    scores = torch.tensor(pd.read_parquet("scores.parquet")[["score"]].to_numpy())
    Path("export").mkdir()
    write_export(trained.saved, Path("export"), None, {}, 2**30)
    rows = pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, **text_options)
    assert_scores(torch.from_numpy(Export.open("export").score(pa.table(rows))), scores)


@pytest.mark.parametrize(
    ("name", "kind", "first", "step"),
    [
        ("log.parquet", np.int64, 2**62, 1),
        ("log.parquet", np.uint64, 2**63 + 2**62, 1),
        ("log.parquet", Decimal, 2**62, 1),
        ("log.csv", int, 2**62, 1),
        ("log.csv", int, -(2**62), 1),
        ("log.csv", int, 2**62, 300),  # as floats, neighbours merge into a trend
    ],
)
def test_ids_of_19_digits_keep_every_digit(rng, name, kind, first, step):
    codes = rng.integers(100, size=ROWS)
    ids = [kind(first + step * int(code)) for code in codes]
    config, _ = init({"clicked": flips(rng, codes / 30 - 1.5), "x": ids}, name)
    assert roles_of(config, "x") == {"ids"}
    assert "# about 100 ids" in Path("c.yaml").read_text()
