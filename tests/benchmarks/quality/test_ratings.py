import numpy as np
import pyarrow as pa
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import root_mean_squared_error

from benchmarks.quality.ratings import RECIPE, VARIANTS, Biases
from launch.config.loader import load_config


def test_the_biases_are_scikit_learns_ridge_regression_and_a_new_id_has_none():
    rng = np.random.default_rng(0)
    users, movies = rng.integers(20, size=(2, 300))
    users[250:260] = 20
    ratings = users % 3 + movies % 4 + rng.integers(3, size=300)
    rows = pa.table({"user_id": users, "movie_id": movies, "rating": ratings})
    # Dividing a column by the root of its penalty gives it that penalty.
    columns = np.hstack([np.eye(21)[users] / 3, np.eye(20)[movies] / 2])
    ridge = Ridge(alpha=1).fit(columns[:200], ratings[:200])
    expected = root_mean_squared_error(ratings[200:], ridge.predict(columns[200:]))
    assert Biases.fit(rows[:200], (9, 4)).rmse(rows[200:]) == pytest.approx(expected, rel=1e-5)


def test_the_benchmarks_variants_predict_the_rating_with_all_inputs_and_with_the_ids():
    whole, ids = (load_config(RECIPE, overrides) for overrides in VARIANTS.values())
    assert whole.checkpoint.best == ids.checkpoint.best == "rmse"
    assert (list(ids.features), ids.data.dense) == (["user_id", "movie_id"], [])
