"""Checkpoints of format 2, and exports with keyed tables, tasks, SQL or items, must always load."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import shardline
from launch.config.loader import load_config
from tests.support import command
from tests.support.plain import Plain
from tests.support.plain_retrieval import PlainRetrieval
from tests.support.runs import Outcome, assert_matches_plain, committed, plan_for, run, start_at
from tests.support.samples import copy_of, load_splits
from tests.support.tasks import PlainTasks
from tests.support.without_ray import train_here
from trainer.checkpoint import compatibility
from trainer.serving.export import Export


@pytest.fixture
def stored(tmp_path):
    """The folder, its config, and its checkpoint: a full save and a delta."""
    folder = Path(shutil.copytree(Path(__file__).parent / "format2", tmp_path / "run"))
    data = str(folder / "clicks.csv")
    overrides = [f"data.train={data}", f"data.valid={copy_of(data)}"]
    (checkpoint,) = committed(folder / "checkpoints")
    return folder, load_config(str(folder / "config.yaml"), overrides), checkpoint


def test_they_hold_the_model_with_its_counts_and_ages_and_resume(ranks, stored):
    _, config, checkpoint = stored
    assert_matches_plain(Outcome(plan_for(config, 1), checkpoint, [], None, []), config, 10)
    start = start_at(checkpoint)
    assert (start.manifest.format, len(start.manifest.layers)) == (2, 2)
    compatibility.check_config(config, start)
    assert_matches_plain(run(ranks, 3, config, 20, start=start), config, 20)


def test_they_and_their_export_score_and_know_their_text_ids(stored, tmp_path):
    folder, config, _ = stored
    expected = Plain(config, load_splits(config)).train(10).score("valid")[0].sigmoid().numpy()
    rows = csv.read_csv(folder / "clicks.csv")
    scores = shardline.load(folder, device="cpu").predict(rows)["score"].to_numpy()
    assert scores == pytest.approx(expected, abs=1e-5)
    assert Export.open(folder / "export").score(rows)[:, 0] == pytest.approx(expected, abs=1e-5)

    command.shardline("export", folder, "--output", tmp_path / "new", "--parquet", "item").output()
    items = pq.read_table(tmp_path / "new/item.parquet")
    assert items == pq.read_table(folder / "export/item.parquet")
    assert len({*items["id"].to_pylist()} & {*rows["item"].to_pylist()}) == 25


@pytest.fixture
def with_tasks(tmp_path):
    """A run's folder, with every kind of task, expressions, a filter and buckets."""
    return Path(shutil.copytree(Path(__file__).parent / "format2_tasks", tmp_path / "run"))


def test_stored_tasks_expressions_and_buckets_score_raw_columns_as_they_did(with_tasks):
    rows = csv.read_csv(with_tasks / "ratings.csv")
    raw = rows.select(["user_id", "year", "timestamp", "price"])
    expected = pq.read_table(with_tasks / "scores.parquet")
    found = shardline.load(with_tasks, device="cpu").predict(raw)
    assert found.column_names == expected.column_names
    assert found["score_reaction"] == expected["score_reaction"]
    found, expected = (x.drop_columns(["score", "score_reaction"]) for x in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_allclose(Export.open(with_tasks / "export").score(raw), expected, rtol=1e-5)


def test_stored_tasks_expressions_and_buckets_resume_to_the_plain_model(with_tasks):
    overrides = [f"data.train={with_tasks / 'ratings.csv'}", "train.max_steps=10"]
    resumed = train_here(with_tasks.parent, *overrides, config="run/config.yaml")
    assert resumed.summary()["resumed_from"] == 5
    checkpoint = committed(with_tasks / "checkpoints")[-1]
    config = start_at(checkpoint).config
    outcome = Outcome(plan_for(config, 1), checkpoint, [], None, [])
    assert_matches_plain(outcome, config, plain=PlainTasks(config, load_splits(config)).train(10))


@pytest.fixture
def retrieves(tmp_path):
    """A two-tower run's folder: a delta whose catalogue lies beside the full save."""
    return Path(shutil.copytree(Path(__file__).parent / "format2_retrieval", tmp_path / "run"))


def test_stored_retrieval_run_and_its_export_recommend_as_they_did(retrieves):
    rows = pq.read_table(retrieves / "valid.parquet").select(["hour", "history", "when"])
    expected = pq.read_table(retrieves / "top.parquet").to_pydict()
    for model in (shardline.load(retrieves, device="cpu"), Export.open(retrieves / "export")):
        found = model.recommend(rows, top=5).to_pydict()
        assert found["items"] == expected["items"]
        np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-5)


def test_stored_retrieval_run_resumes_to_the_plain_model(retrieves):
    shutil.copytree(retrieves / "checkpoints", retrieves / "run/checkpoints")
    assert train_here(retrieves, "train.max_steps=12").summary()["resumed_from"] == 9
    checkpoint = committed(retrieves / "run/checkpoints")[-1]
    config = start_at(checkpoint).config
    plain = PlainRetrieval(config, load_splits(config)).train(12)
    assert_matches_plain(
        Outcome(plan_for(config, 1), checkpoint, [], None, []), config, plain=plain
    )
