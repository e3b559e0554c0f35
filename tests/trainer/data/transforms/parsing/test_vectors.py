"""A dense column of vectors reaches the model with its geometry."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from tests.support.samples import dense_inputs, found
from trainer.config import Config
from trainer.core.errors import UserError

ROWS = 40
VECTORS = (np.random.default_rng(0).normal(size=(ROWS, 3)) * [1, 50, 0.1] + 2).round(3)


def config_for(path, vectors, **data):
    numbers = np.arange(len(vectors))
    table = pa.table(
        {"label": numbers % 2, "a": numbers, "vec": vectors, "b": -numbers, "id": numbers}
    )
    if path.suffix == ".csv":
        csv.write_csv(table, path, csv.WriteOptions(delimiter=";"))
    else:
        pq.write_table(table, path)
    return Config.model_validate(
        {
            "data": {"train": str(path), "label": "label", "dense": ["a", "vec", "b"]} | data,
            "tables": {"t": {"rows": 100, "dim": 4}},
            "features": {"id": {"table": "t"}},
        }
    )


def dense(path, vectors, **data):
    config = config_for(path, vectors, **data)
    inputs = dense_inputs(config)
    assert inputs.shape[1] == found(config).spec.data.dense_width
    return inputs


def test_a_vector_is_only_divided_by_one_number(tmp_path):
    inputs = dense(tmp_path / "a.parquet", VECTORS.tolist())
    np.testing.assert_allclose(inputs[:, 1:4], VECTORS / np.sqrt((VECTORS**2).mean()), rtol=1e-5)
    alone = dense(tmp_path / "b.parquet", VECTORS.tolist(), dense=["a", "b"])
    np.testing.assert_array_equal(inputs[:, [0, 4, 5, 7]], alone)
    raw = dense(tmp_path / "c.parquet", VECTORS.tolist(), dense_transform="none")
    np.testing.assert_allclose(raw[:, 1:4], VECTORS, rtol=1e-6)


FORMS = {
    "fixed.parquet": pa.FixedSizeListArray.from_arrays(VECTORS.astype("f4").ravel(), 3),
    "python.csv": [str(x) for x in VECTORS.tolist()],
    "numpy.csv": [str(x) for x in VECTORS],
    **{f"{n}.csv": [sign.join(map(str, x)) for x in VECTORS] for n, sign in enumerate("|,; ^")},
}


@pytest.mark.parametrize("name", FORMS)
def test_a_vector_is_the_same_as_a_list_and_as_text(tmp_path, name):
    expected = dense(tmp_path / "clean.parquet", VECTORS.tolist())
    np.testing.assert_array_equal(dense(tmp_path / name, FORMS[name]), expected)


def test_decimal_commas_in_a_vector_are_read_only_when_declared(tmp_path):
    texts = [text.replace(".", ",") for text in FORMS["0.csv"]]
    with pytest.raises(UserError, match="row 1, column 'vec'"):
        dense(tmp_path / "a.csv", texts)
    expected = dense(tmp_path / "clean.parquet", VECTORS.tolist())
    np.testing.assert_array_equal(dense(tmp_path / "a.csv", texts, decimal="comma"), expected)


def test_a_missing_vector_or_number_is_zero_and_flagged(tmp_path):
    lists = dense(tmp_path / "a.parquet", [None, [], [3.0, None, 4.0], [0.0, 0.0, 5.0]])
    assert lists[:, 6].tolist() == [1, 1, 1, 0]
    np.testing.assert_allclose(
        lists[:, 1:4] * np.sqrt(10), [[0] * 3, [0] * 3, [3, 0, 4], [0, 0, 5]], 1e-6
    )
    np.testing.assert_array_equal(dense(tmp_path / "a.csv", ["", "[]", "3||4", "0|0|5"]), lists)


def test_a_vector_may_be_thousands_wide(tmp_path):
    wide = np.random.default_rng(0).normal(size=(8, 4096)).round(2)
    texts = [" ".join(map(str, row)) for row in wide]
    inputs = dense(tmp_path / "a.csv", texts, dense=["vec"], dense_transform="none")
    np.testing.assert_allclose(inputs, wide, rtol=1e-6)
    scaled = dense(tmp_path / "a.csv", texts, dense=["vec"])[:, :-1]
    np.testing.assert_allclose(scaled, 8 * wide / np.sqrt((wide**2).sum(axis=1).mean()), rtol=1e-5)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[1.0, 2.0], [1.0], [3.0, 4.0]], "row 2, column 'vec': its length is 1, .* have 2"),
        ([[1.0, 2.0], [np.inf, 1.0]], "row 2, column 'vec': inf is not a finite number"),
        ([[0.5] * 20_000], "it has 20,000 numbers, and the limit is 16,384"),
        (["1,234", "2,345"], "'1,234' is not a number"),
        (["1 234,5", "2 345,5"], "'1 234,5' is not a number"),
    ],
    ids=["ragged", "infinite", "too-wide", "thousands", "dressed"],
)
def test_what_is_no_vector_is_refused_with_its_row(tmp_path, vectors, message):
    with pytest.raises(UserError, match=message):
        dense(tmp_path / "a.parquet", vectors)
