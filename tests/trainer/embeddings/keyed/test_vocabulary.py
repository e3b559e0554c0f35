"""The hash table and the texts, at sizes that make them grow, shrink and be packed."""

from unittest.mock import patch

import numpy as np
import pyarrow as pa

from trainer.embeddings.keyed import vocabulary
from trainer.embeddings.keyed.texts import RowTexts
from trainer.embeddings.keyed.vocabulary import MAX_KEY, Horizon, Vocabulary
from trainer.embeddings.tables.dirty import DirtyLevel


def test_a_vocabulary_keeps_its_rows_as_it_grows_and_shrinks():
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, (100, 500))
    rows = np.arange(1, keys.size + 1).reshape(keys.shape)
    table = Vocabulary()

    def found():
        result = np.empty(keys.size, np.int64)
        table.find(keys.ravel(), 0, result)
        return result.reshape(keys.shape)

    with patch.object(vocabulary, "MANY_IDS", 2000):
        for step, (batch, its_rows) in enumerate(zip(keys, rows, strict=True)):
            assert table.count(np.tile(batch, 2), step, min_count=2).tolist() == [*range(500, 1000)]
            table.put_rows(batch, its_rows, np.full(500, step), new=500)
    assert np.array_equal(found(), rows)

    large = table._entries.nbytes
    assert np.array_equal(table.forget(Horizon(94, MAX_KEY)), rows[:95].ravel())
    assert not len(table.forget(Horizon(94, MAX_KEY)))
    assert table._entries.nbytes < large / 8
    assert np.array_equal(found(), rows * (np.arange(100) > 94)[:, None])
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
