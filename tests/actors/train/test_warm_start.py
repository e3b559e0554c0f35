"""The `train` command, as it starts from a run whose tables, inputs and labels were others."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import shardline
from tests.actors.train.test_restarts import losing_workers_at
from tests.support import command
from tests.support.runs import committed
from tests.support.samples import click_tree, clicks, merged
from tests.support.without_ray import train_here
from trainer.checkpoint.whole_tensors import read_dense, read_manifest, read_table
from trainer.serving.export import Export

SETTINGS = {
    "data": {"valid": []},
    "tables": {"user": {"rows": 20}},  # so that every row is trained
    "train": {"log_every_steps": 1},
    "optimizer": {"dense": {"name": "adam", "lr": 0.01}},
    "checkpoint": {"every_steps": 2},
    "cluster": {"device": "cpu"},
    "wandb": {"mode": "disabled"},
}
ADDED = {
    "data": {
        "train": "today.parquet",
        "dense": ["importance", "price"],
        "label": ["label", "liked"],
    },
    "tables": {"user": {"rows": 60}, "city": {"rows": 9, "dim": 4}},
    "features": {"city": {"table": "city"}},
    "run": {"init_from": "yesterday"},
}
FROZEN = "optimizer.dense.lr=1e-12", "optimizer.sparse.lr=1e-12"


def rows_of(seed):
    """Prices rise from day to day."""
    rows = clicks(244, seed).append_column("city", [np.arange(244) % 7])
    return rows.set_column(1, "price", [np.arange(244.0) * (1 + 9 * seed)])


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yesterday")
    pq.write_table(rows_of(0), folder / "clicks.parquet")
    command.write_config(folder, click_tree("clicks.parquet", **SETTINGS))
    train_here(folder).output()
    return folder / "run"


@pytest.fixture
def today(yesterday, tmp_path):
    shutil.copytree(yesterday, tmp_path / "yesterday")
    pq.write_table(rows_of(1), tmp_path / "today.parquet")
    command.write_config(tmp_path, click_tree("unused", **merged(SETTINGS, ADDED)))
    return tmp_path


def newest(run):
    return committed(run / "checkpoints")[-1]


def scores(run):
    return shardline.load(run, device="cpu").predict(rows_of(0))["score"].to_numpy()


def test_a_warm_start_says_what_it_loads_and_what_starts_fresh(today):
    changes = "tables.item.rows=75", "tables.flag=null", "features.flag=null", "model.top=[16,4]"
    output = train_here(today, *changes, "optimizer.sparse.name=adagrad").output()
    expected = [
        "  Tables: kept user (grown from 20 rows), tag; fresh item (75 rows are not a multiple of "
        "its 50), city (new); dropped flag.",
        "  Features: kept user, tags; fresh history (its table starts fresh), item (its table "
        "starts fresh), city (new); dropped flag.",
        "  Dense columns: kept price; fresh importance (new).",
        "  Labels: kept label; fresh liked (new).",
        "  Layers: extended bottom.0, cross.0.0, cross.0.1, cross.1.0, cross.1.1, top.hidden.0; "
        "fresh top.hidden.2, top.head.",
        "Note: optimizer.sparse is not the checkpoint's, so its state starts afresh.",
    ]
    assert "\n".join(["step-000000000004.", *expected]) in output


def test_kept_columns_keep_their_scaling_and_new_ones_are_fitted(today):
    train_here(today, *FROZEN).output()
    train_here(today, "run.dir=cold", "run.init_from=null").output()
    old, warm, cold = (
        read_manifest(newest(today / x)).scaling for x in ("yesterday", "run", "cold")
    )
    assert (warm.mean, warm.std) == ([cold.mean[0], *old.mean], [cold.std[0], *old.std])
    assert warm.mean != cold.mean
    assert scores(today / "run") == pytest.approx(scores(today / "yesterday"), abs=1e-5)


def test_a_warm_start_recovers_before_its_first_save_and_resumes_without_its_source(today):
    train_here(today, "run.dir=calm").output()
    failing = train_here(today, "train.max_steps=2", after_report=losing_workers_at(1))
    assert failing.summary()["restarts"] == 1
    shutil.rmtree(today / "yesterday")
    assert "tables.user.rows" in train_here(today, "tables.user.rows=120").refusal()
    assert "Resumed from step 2" in train_here(today).output()
    ours, calm = (
        [read_dense(checkpoint), read_table(checkpoint, "user"), read_table(checkpoint, "city")]
        for checkpoint in (newest(today / "run"), newest(today / "calm"))
    )
    torch.testing.assert_close(ours, calm, atol=0, rtol=0)


def test_a_warm_start_that_would_load_nothing_is_refused(today):
    dims = (f"tables.{name}.dim=3" for name in ("user", "item", "tag", "flag"))
    refusal = train_here(today, *dims, "data.dense_transform=none").refusal()
    assert "run.init_from: nothing in the checkpoint of step 4" in refusal
    assert "user (its dim was 24)" in refusal
    assert "price (it had dense_transform: standard)" in refusal
    assert not (today / "run/checkpoints").exists()


def test_a_warm_start_goes_back_past_a_damaged_dense_file(today):
    checkpoints = today / "yesterday/checkpoints"
    damaged = checkpoints / read_manifest(newest(today / "yesterday")).dense.file
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    output = train_here(today).output()
    assert f"{damaged.name} does not match its checksum" in output
    assert f"Warm start from {checkpoints}/step-000000000002." in output


@pytest.mark.slow
def test_two_workers_warm_start_a_model_that_plans_scores_and_exports(today, monkeypatch):
    monkeypatch.chdir(today)
    options = "cluster.workers=2", "tables.user.sharding=row_wise", "tables.user.storage=disk"
    assert "city" in command.shardline("plan", "config.yaml", *options).output()
    finished = command.train(today, "config.yaml", *options, *FROZEN)
    assert "Tables: kept user (grown from 20 rows)" in finished.output()
    expected = pytest.approx(scores(today / "yesterday"), abs=1e-5)
    assert scores(today / "run") == expected
    command.shardline("export", "run", "--output", "model").output()
    assert Export.open(today / "model").score(rows_of(0))[:, 0] == expected
