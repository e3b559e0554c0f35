import numpy as np
import pyarrow as pa
import pytest

from trainer.config import Config
from trainer.data.id_statistics import IdStatistics
from trainer.data.transforms.encoder import Encoder

ROWS = 10**6


def measured(**columns):
    """All columns look up one table."""
    config = Config(
        data={"train": "unused", "label": "label"},
        tables={"t": {"rows": ROWS, "dim": 4, "ids": "direct"}},
        features={name: {"table": "t"} for name in columns},
    )
    encoder = Encoder.of(config.data_spec).only_inputs()
    raw = pa.record_batch(columns)
    samples = encoder.encode(raw, encoder.locate(raw.schema.names, "raw"), "raw", 0)
    return IdStatistics.measure(encoder, samples)


def test_a_tables_ids_are_counted_over_all_its_features():
    statistics = measured(item=[1, 2], history=[[1, 1, 3], []])
    assert statistics.bag_lengths == {"item": 1, "history": 1.5}
    assert statistics.repeats == {"t": (5, 3, 2, 1, 3)}


@pytest.mark.parametrize("exponent", [0, 0.7, 1.05, 1.5])
@pytest.mark.parametrize("count", [500, 4096, 400_000])
def test_distinct_ids_are_extrapolated_from_4096_to_within_a_third(exponent, count):
    weights = np.arange(1, ROWS + 1) ** -float(exponent)
    ids = np.random.default_rng(0).choice(ROWS, 400_000, p=weights / weights.sum())
    estimate = measured(item=ids[:4096]).distinct("t", ROWS, count)
    assert estimate == pytest.approx(len(np.unique(ids[:count])), rel=1 / 3)


def test_ids_that_all_repeat_gain_no_more_and_unseen_ones_are_taken_as_uniform():
    assert measured(item=[1, 2, 3] * 9).distinct("t", ROWS, 1e9) == pytest.approx(3)
    empty = measured(history=pa.array([[], []], pa.list_(pa.int64())))
    assert empty.distinct("t", ROWS, ROWS) == pytest.approx(ROWS * (1 - 1 / np.e))
