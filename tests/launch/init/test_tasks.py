"""`init` picks each label's task from its values."""

import numpy as np
import pandas as pd
import pytest

from launch.config.loader import load_config
from tests.support.command import shardline
from tests.support.without_ray import train_here

ROWS = 1000
RNG = np.random.default_rng(0)
MOVIE = RNG.integers(20, size=ROWS)
RATING = 1 + 2 * (MOVIE % 4) + RNG.integers(3, size=ROWS)
IS_RARE = np.arange(ROWS) % 125 == 7


def init(folder, label, values, separators=(",", "."), **more):
    frame = pd.DataFrame({"movie_id": MOVIE, label: values, **more})
    frame.to_csv(folder / "rows.csv", index=False, sep=separators[0], decimal=separators[1])
    return shardline(
        "init", str(folder / "rows.csv"), "--label", label, "--output", str(folder / "config.yaml")
    )


@pytest.mark.parametrize("separators", [",.", ";,"])
@pytest.mark.parametrize(
    ("label", "values", "task"),
    [
        ("liked", RATING > 5, None),
        ("bought", np.where(RATING > 5, RATING % 2, np.nan), {"missing": "skip"}),
        ("share", RATING / 16, {"soft": True}),
        ("rating", RATING, {"kind": "regression"}),
        ("stars", np.where(IS_RARE, np.nan, RATING / 2), {"kind": "regression", "missing": "skip"}),
        ("views", RNG.geometric(0.2, ROWS) - 1, {"kind": "regression", "loss": "poisson"}),
        ("spend", IS_RARE * RNG.gamma(2, 30, ROWS), {"kind": "regression", "loss": "tweedie"}),
        ("profit", RNG.standard_t(2, ROWS), {"kind": "regression", "loss": "huber"}),
        ("reaction", np.array(["none", "wow", "no"])[RATING % 3], {"kind": "multiclass"}),
        ("action_type", RATING, {"kind": "multiclass"}),
    ],
)
def test_the_kind_and_the_loss_follow_the_column(tmp_path, label, values, task, separators):
    init(tmp_path, label, values, separators).output()
    tasks = load_config(str(tmp_path / "config.yaml")).tasks
    assert (tasks[label].model_dump(exclude_defaults=True) if tasks else None) == task


@pytest.mark.parametrize(("data", "name"), [("ratings.csv", "ratings"), ("r*.csv", "config")])
def test_data_and_a_label_are_enough_and_no_config_is_replaced(tmp_path, monkeypatch, data, name):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"movie_id": MOVIE, "rating": RATING}).to_csv("ratings.csv", index=False)
    assert f"train {name}.yaml" in shardline("init", data, "--label", "rating").output()
    assert load_config(f"{name}.yaml").tasks["rating"].kind == "regression"
    assert "--overwrite" in shardline("init", data, "--label", "rating").refusal()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.where(IS_RARE, 2, RATING > 5), "'2' is not a label"),
        (np.where(IS_RARE, "five", RATING), "'five' is not a label for regression"),
        (RATING % 3 - 1, "is not a label"),
    ],
)
def test_stray_values_are_refused_and_become_no_class(tmp_path, values, message):
    assert message in init(tmp_path, "y", values).refusal()


def test_a_rating_trains_unedited_and_what_is_computed_from_it_is_left_out(tmp_path):
    notes = init(tmp_path, "rating", RATING, liked=RATING >= 3, percent=RATING * 9.5).output()
    assert "'liked' is left out: it gives the label away" in notes
    assert "'percent' is left out: it gives the label away" in notes
    assert train_here(tmp_path, "train.epochs=2").summary()["valid"]["rmse"] < RATING.std() / 2
