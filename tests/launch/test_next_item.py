"""From a log of events to recommendations, by the three commands."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from tests.support.command import shardline, train
from trainer.export.score import Export

USERS = 400
ITEMS = 150


def write_log(path):
    """A user mostly goes on to the next item, and never comes back. Return each one's items."""
    rng = np.random.default_rng(0)
    walks = {
        f"u{user}": (rng.integers(ITEMS) + rng.choice([1, 1, 1, 2, 7], n).cumsum()) % ITEMS + 1000
        for user, n in enumerate(rng.integers(5, 15, USERS))
    }
    events = [{"user": user, "item": int(item)} for user, walk in walks.items() for item in walk]
    csv.write_csv(pa.Table.from_pylist(events), path)
    return {user: walk.tolist() for user, walk in walks.items()}


@pytest.mark.slow
def test_the_summarys_metrics_follow_from_the_recommendations_and_the_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    walks = write_log("events.csv")
    roles = "--user", "user", "--item", "item", "--task", "next_item"
    shardline("prepare", "events.csv", *roles, "--output", "work").output()
    test = train(tmp_path, "work/config.yaml", "train.epochs=8").summary()["test"]
    command = "recommend", "run", "--data", "work/test.parquet", "--keep", "user"
    shardline(*command, "--top", 10, "--output", "top.parquet").output()

    found = pq.read_table("top.parquet").to_pydict()
    assert found["user"] == pq.read_table("work/test.parquet")["user"].to_pylist()
    assert sorted(found["user"]) == sorted(walks)
    places = []
    for user, items in zip(found["user"], found["items"], strict=True):
        *seen, target = walks[user]
        assert len(set(items) - set(seen)) == 10
        places.append(items.index(target) + 1 if target in items else np.inf)
    places = np.array(places)
    listed = {item for items in found["items"] for item in items}
    assert test["hr@10"] == test["recall@10"] == pytest.approx(np.mean(places <= 10))
    assert test["ndcg@10"] == pytest.approx(np.mean(1 / np.log2(places + 1)))
    assert test["coverage@10"] == pytest.approx(len(listed) / ITEMS)
    assert test["ndcg@10"] > 2 * test["popularity"]["ndcg@10"]

    shardline("export", "run", "--output", "model").output()
    served = Export("model").recommend(pq.read_table("work/test.parquet", columns=["history"]))
    np.testing.assert_allclose(served["scores"].to_pylist(), found["scores"], atol=1e-4)
