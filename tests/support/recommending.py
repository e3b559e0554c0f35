"""Trained retrieval models, and the lists that the plain model makes of them by brute force."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardline
from tests.support.plain_retrieval import PlainRetrieval
from tests.support.retrieval import ITEMS, item_columns, retrieval_config, write_sessions
from tests.support.runs import ALONE, plan_for, save, saves_in
from tests.support.samples import load_splits
from tests.support.scoring import Trained
from trainer.training.trainer import Trainer

CATALOGUE = pa.table(item_columns(range(ITEMS + 2)))
HASHED = {"tables": {"item": {"rows": 100_003}}}
MODELS = {
    "two_tower": ("two_tower", {"data": {"sample_weight": "importance", "group": "user"}}),
    "sasrec": ("sasrec", {"tables": {"item": {"rows": 100_003}, "user": {"rows": None}}}),
    "hstu": ("hstu", {"tasks": {"item": {"temperature": 0.5}}}),
    "own": ("tests.support.own_towers:Towers", HASHED),
}


class _PlainPairs(PlainRetrieval):
    def rows_of(self, batch):
        return int(batch.real)

    def logits(self, dense, bags):
        inputs = self.inputs(dense, bags)
        found = self.model.query_tower(self.side(inputs, of_items=False))
        queries = self.scaled(found[0] if self.config.retrieval.history else found)
        return (queries * self.items(self.side(inputs, of_items=True))).sum(dim=1, keepdim=True)


class Retriever(Trained):
    @classmethod
    def of(cls, config, steps=6):
        trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
        list(trainer.train(steps))
        valid = trainer.evaluate("valid").evaluated(config.data.label)
        folder = Path(config.data.train[0]).parent / "saved"
        return cls(save(trainer, saves_in(folder, config)), valid)

    @cached_property
    def model(self):
        return shardline.load(self.checkpoint, device="cpu")

    @cached_property
    def queries(self):
        """The validation rows, with nothing of the item's side."""
        return self.rows.drop_columns(CATALOGUE.column_names)

    @cached_property
    def expected(self):
        return self.scores(self.queries, CATALOGUE)

    def scores(self, queries, items):
        """The plain model's score of every item for every query, [queries, items]."""
        rows, columns = np.divmod(np.arange(len(queries) * len(items)), len(items))
        pairs = queries.take(rows)
        for name in items.column_names:
            pairs = pairs.append_column(name, items[name].take(columns))
        config = self.saved.config
        path = self.checkpoint.parent.with_name(f"pairs-{len(queries)}-{len(items)}.parquet")
        pq.write_table(pairs, path)
        changes = {
            "data": config.data.model_copy(update={"valid": [str(path)]}),
            "train": config.train.model_copy(update={"batch_size": len(pairs)}),
        }
        config = config.model_copy(update=changes)
        plain = self.loaded(_PlainPairs(config, load_splits(config)))
        return plain.score("valid")[0].view(len(queries), len(items)).numpy()


def retriever(name, folder):
    model, changes = MODELS[name]
    return Retriever.of(retrieval_config(write_sessions(folder), model, **changes))


def assert_lists(found, scores, seen, top=10, ids=CATALOGUE["item"], tolerance=1e-5):
    """Check each row's list against all `scores`. Items that tie but for rounding may swap."""
    ids = ids.to_pylist()
    rows = zip(found.to_pylist(), scores, seen or [()] * len(scores), strict=True)
    for row, own, hidden in rows:
        unseen = {item: x for item, x in zip(ids, own, strict=True) if item not in hidden}
        best = sorted(unseen.values(), reverse=True)[:top]
        assert len(set(row["items"])) == len(best)
        assert row["scores"] == sorted(row["scores"], reverse=True)
        np.testing.assert_allclose([unseen[x] for x in row["items"]], best, atol=tolerance)
        np.testing.assert_allclose(row["scores"], best, atol=tolerance)


def assert_same_metrics(found, expected):
    found, expected = dict(found), dict(expected)
    for key in ("popularity", "unknown_share"):
        assert found.pop(key, {}) == pytest.approx(expected.pop(key, {}))
    assert found == pytest.approx(expected)
