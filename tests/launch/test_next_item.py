"""From a log of events to recommendations, by the README's three commands."""

import json
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from tests.support.command import by_process, environment, readme_commands, shardline
from trainer.serving.export import Export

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
    preparing, training, recommending = (shlex.split(line)[1:] for line in readme_commands()[-3:])
    shardline(*preparing).output()
    by_process(tmp_path, environment(tmp_path / "home"), *training, "train.epochs=8").output()
    test = json.loads((tmp_path / "runs/next/summary.json").read_text())["test"]
    shardline(*recommending).output()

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

    shardline("export", "runs/next", "--output", "model").output()
    served = Export.open("model").recommend(pq.read_table("work/test.parquet", columns=["history"]))
    np.testing.assert_allclose(served["scores"].to_pylist(), found["scores"], atol=1e-4)
