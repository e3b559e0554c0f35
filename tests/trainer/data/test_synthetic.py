import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from actors.train.datasets import best_auc
from trainer.data.config import DataConfig
from trainer.data.synthetic import TRUE_LOGIT, generate

COLUMNS = {"a": {"values": 1000}, "b": {"values": 7, "length": 3, "ragged": True}}
DATA = DataConfig(
    label="click",
    dense=["x"],
    generate={"train_rows": 70_000, "test_rows": 900, "columns": COLUMNS},
)


def test_clicks_follow_the_planted_logit_and_ids_a_power_law(tmp_path):
    data = generate(DATA, 0, tmp_path)
    table = pq.read_table(data.train[0])
    clicks, logits = table["click"].to_numpy(), table[TRUE_LOGIT].to_numpy()
    assert (len(table), data.valid, data.generate) == (70_000, [], None)
    assert clicks.mean() == pytest.approx(np.mean(1 / (1 + np.exp(-logits))), abs=0.01)
    assert best_auc(data.train[0], "click") == pytest.approx(roc_auc_score(clicks, logits))

    counts = np.sort(np.bincount(table["a"].to_numpy()))[::-1]
    expected = (1 - 11**-0.05) / (1 - 1001**-0.05)
    assert counts[:10].sum() / len(table) == pytest.approx(expected, abs=0.01)
    assert {len(bag) for bag in table["b"].to_pylist()} == {0, 1, 2, 3}


def test_a_seed_fixes_the_data_and_the_splits_differ(tmp_path):
    first, again, other = (
        generate(DATA, seed, tmp_path / str(i)) for i, seed in enumerate([0, 0, 1])
    )
    test = pq.read_table(first.test[0])
    assert test.equals(pq.read_table(again.test[0]))
    assert not test["a"].equals(pq.read_table(other.test[0])["a"])
    assert not test["a"].equals(pq.read_table(first.train[0])["a"][:900])
