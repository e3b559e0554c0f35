"""The configs that `prepare` writes learn a planted pattern, with no edits."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.launch.prepare.support import prepare
from tests.support.without_ray import train_here

pytestmark = pytest.mark.slow

USERS = 300
EVENTS = 8  # of each
ITEMS = 200


@pytest.mark.parametrize("task", ["next_item", "retrieval"])
def test_the_config_beats_popularity_from_another_folder(task, tmp_path, monkeypatch):
    """Each user walks round one of ten rings of items."""
    rng = np.random.default_rng(0)
    users = np.arange(USERS).repeat(EVENTS)
    steps = np.tile(np.arange(EVENTS), USERS)
    items = (rng.integers(ITEMS, size=USERS)[users] + 10 * steps) % ITEMS
    log = {"user": users, "item": [f"i|{x}" for x in items], "time": 1000 * steps + users}
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table(log), "log.parquet")
    prepare("log.parquet", task, "--time", "time").output()

    (tmp_path / "elsewhere").mkdir()
    run = train_here(tmp_path / "elsewhere", "wandb.mode=disabled", config="../work/config.yaml")
    test = run.summary()["test"]
    assert test["hr@10"] > 0.4
    assert test["popularity"]["hr@10"] < 0.1
