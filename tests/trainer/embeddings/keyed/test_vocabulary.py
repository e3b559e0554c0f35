"""The hash table and the texts, at sizes that make them grow, shrink and be packed."""

from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
import torch

from trainer.embeddings.keyed import vocabulary
from trainer.embeddings.keyed.texts import RowTexts
from trainer.embeddings.keyed.vocabulary import MAX_KEY, Horizon, Vocabulary
from trainer.embeddings.tables.dirty import DirtyLevel


@pytest.mark.parametrize(
    ("device", "in_ram"),
    [("cpu", False), *(pytest.param("cuda:0", x, marks=pytest.mark.gpu) for x in (False, True))],
)
def test_a_vocabulary_keeps_its_rows_as_it_grows_and_shrinks(device, in_ram):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, (100, 500))
    keys[-1, :4] = 0, -1, MAX_KEY, -MAX_KEY - 1
    rows = np.arange(1, keys.size + 1).reshape(keys.shape)
    table = Vocabulary(torch.device(device), in_ram)
    with patch.object(vocabulary, "MANY_IDS", 2000):
        for step, (batch, its_rows) in enumerate(zip(keys, rows, strict=True)):
            table.put(batch, np.full(500, -2), np.full(500, step))
            assert table.has_counts
            table.put(batch, its_rows, np.full(500, step))
    assert not table.has_counts
    assert np.array_equal(table.find(keys.ravel()), rows.ravel())

    large = table._entries.nbytes
    assert table.forget(Horizon(94, MAX_KEY)).tolist() == rows[:95].ravel().tolist()
    assert not len(table.forget(Horizon(94, MAX_KEY)))
    assert table._entries.nbytes < large / 8
    kept = rows * (np.arange(100) > 94)[:, None]
    assert np.array_equal(table.find(keys.ravel()), kept.ravel())
    assert table.rows == 2500


def test_texts_stay_with_their_rows_while_those_of_evicted_ones_are_freed():
    rng, texts, expected = np.random.default_rng(0), RowTexts(), {}
    for step in range(200):
        rows = rng.choice(60, 10, replace=False)
        texts.remove(rows)
        new = [f"é{step}-{row}" * (row % 3) for row in rows]
        texts.put(rows, pa.array(new, pa.large_string()), DirtyLevel.UNSAVED)
        expected |= dict(zip(rows, new, strict=True))
    assert texts.get(np.array([*expected])).to_pylist() == [*expected.values()]
    assert len(texts._data) < 4 * sum(len(text.encode()) for text in expected.values())
