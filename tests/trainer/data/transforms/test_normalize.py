import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.samples import click_config, clicks, dense_inputs


def scaled(folder, values):
    table = clicks(len(values)).set_column(1, "price", pa.array(values, pa.float64()))
    pq.write_table(table, folder / "a.parquet")
    return dense_inputs(click_config(folder / "a.parquet"))


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-12), (0, -1e30), (1.7e9, 60)])
def test_dense_values_of_any_scale_are_standardised_and_keep_their_order(tmp_path, offset, scale):
    values, flags = scaled(tmp_path, offset + scale * np.arange(1, 101)).T
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-6)
    assert (np.sign(np.diff(values)) == np.sign(scale)).all()
    assert not flags.any()


def test_gaps_are_flagged_and_infinities_are_bounded(tmp_path):
    result = scaled(tmp_path, [-3, 3, np.nan, np.inf, -np.inf])
    np.testing.assert_allclose(result, [[-1, 0], [1, 0], [0, 1], [8, 0], [-8, 0]])


@pytest.mark.parametrize("value", [0.1, np.nan])
def test_an_uninformative_dense_column_becomes_zero(tmp_path, value):
    np.testing.assert_allclose(scaled(tmp_path, [value] * 7)[:, 0], 0, atol=1e-12)
