"""A whole run of two labels that learns its few samples by heart."""

import json

import pytest

from tests.support.command import shardline, train, write_config
from tests.support.in_process import in_this_process
from tests.support.runs import catalog_of
from tests.support.samples import SEQUENCE, click_tree, write_clicks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The test split is the validation split, so that it shows which model was tested."""
    folder = tmp_path_factory.mktemp("stopping")
    unseen = write_clicks(folder / "unseen.parquet", 500, seed=1)
    tree = click_tree(
        write_clicks(folder / "few.parquet", 244),
        data={"valid": unseen, "test": unseen, "label": ["label", "liked"], "group": "user"},
        features=SEQUENCE,
        model={"name": "mmoe"},
        train={"epochs": 1000, "early_stopping": {"patience": 3}},
        optimizer={"dense": {"name": "adam", "lr": 0.01, "schedule": {"warmup_steps": 8}}},
        checkpoint={"best": "logloss"},
        cluster={"device": "cpu"},
        wandb={"mode": "disabled"},
    )
    tree["data"]["label_weights"] = {"liked": 0.5}
    return train(folder, write_config(folder, tree))


def test_early_stopping_ends_the_run_and_tests_its_best_step(stopped):
    summary = stopped.summary()
    losses = {x["step"]: x["valid/logloss"] for x in stopped.metrics() if "valid/logloss" in x}
    best = min(losses, key=losses.get)
    assert (summary["best_step"], summary["steps"]) == (best, best + 3 * 4)
    assert summary["valid"]["logloss"] == losses[best]
    assert summary["test"] == summary["valid"]
    assert f"Restoring step {best}" in stopped.stdout

    catalog = catalog_of(stopped.folder / "checkpoints")
    assert (catalog.result().step, catalog.intact[-1].step) == (best, summary["steps"])


def test_scoring_uses_the_best_step_after_early_stopping(stopped):
    data = stopped.folder.parent / "unseen.parquet"
    done = shardline("evaluate", stopped.folder, "--data", data, "--json", "--device", "cpu")
    found, summary = json.loads(done.output()), stopped.summary()
    assert found["step"] == summary["best_step"]
    assert found["labels"]["liked"] == pytest.approx(summary["test"]["labels"]["liked"], abs=1e-6)


def test_each_label_has_its_metrics_and_unprefixed_keys_are_the_first_labels(stopped):
    test, (first, *_, last) = stopped.summary()["test"], stopped.metrics()
    labels = test.pop("labels")
    assert last["best_step"] == stopped.summary()["best_step"]
    assert labels["label"] == test != labels["liked"]
    assert (last["test/gauc"], last["test/liked/gauc"]) == (test["gauc"], labels["liked"]["gauc"])
    assert first["loss"] == pytest.approx(first["train/logloss"] + first["train/liked/logloss"] / 2)
    assert (first["lr/dense"], first["lr/sparse"]) == (0.005, 0.5)
    assert f", liked:  AUC {labels['liked']['auc']:.4f}  GAUC " in stopped.stdout


def test_a_run_that_stopped_early_counts_as_finished(stopped, capsys):
    before = stopped.summary()
    in_this_process(stopped.folder.parent)
    assert stopped.summary() == before
    assert "already finished" in capsys.readouterr().out
