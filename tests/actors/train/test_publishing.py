"""When the `train` command publishes, and when it does not."""

import shutil
import time
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.command import write_config
from tests.support.publishing import fresh_export, scores
from tests.support.retrieval import retrieval_tree, write_sessions
from tests.support.runs import committed
from tests.support.samples import click_tree, clicks, write_clicks
from tests.support.without_ray import LoneWorker, train_here
from trainer.io.folder import Folder
from trainer.monitoring.divergence import DivergenceWatch
from trainer.publishing.coordinator import PublishCoordinator
from trainer.publishing.index import Index, folder_name
from trainer.publishing.subscriber import ModelSource
from trainer.training.stop_barrier import StopBarrier

SETTINGS = {
    "optimizer": {"dense": {"name": "adam", "lr": 0.003}},
    "cluster": {"device": "cpu"},
    "wandb": {"mode": "disabled"},
}


def versions(folder):
    index = Index.read(Folder(folder / "model"))
    return [(x.step, "full" * bool(x.full) + "delta" * bool(x.delta)) for x in index.versions]


def newest(folder):
    source = ModelSource(str(folder / "model"))
    source.refresh()
    return source.current.export


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    path = write_clicks(folder / "clicks.parquet", 61 * 40)
    valid = write_clicks(folder / "valid.parquet", 200, seed=1)
    write_config(folder, click_tree(path, data={"valid": valid}, **SETTINGS))
    return train_here(folder, "publish.dir=model", "publish.every_steps=15")


@pytest.fixture
def copied(published, tmp_path):
    return shutil.copytree(published.folder.parent, tmp_path / "copy")


def test_a_run_publishes_at_its_steps_and_its_end_and_learns_the_same(published, tmp_path):
    folder = published.folder.parent
    assert versions(folder) == [(15, "full"), (30, "delta"), (40, "delta")]
    lines = [x for x in published.metrics() if "publish/version" in x]
    assert sorted(x["publish/step"] for x in lines) == [15, 30, 40]

    quiet = train_here(tmp_path, config=folder / "config.yaml")
    rows = clicks(100, seed=2)
    expected = scores(fresh_export(committed(quiet.folder / "checkpoints")[-1]), rows)
    np.testing.assert_array_equal(scores(newest(folder), rows), expected)


def test_a_finished_run_publishes_over_the_same_step_of_an_earlier_run_in_its_folder(copied):
    train_here(copied, "publish.dir=model")
    shutil.rmtree(copied / "run")
    again = train_here(copied, "run.seed=5")
    assert "Published step 40" in train_here(copied, "run.seed=5", "publish.dir=model").output()
    rows = clicks(100, seed=2)
    expected = scores(fresh_export(committed(again.folder / "checkpoints")[-1]), rows)
    np.testing.assert_array_equal(scores(newest(copied), rows), expected)


def test_a_last_model_that_is_saved_despite_a_short_spike_is_published(copied):
    with patch.object(DivergenceWatch, "is_spiking", True):
        done = train_here(copied, "publish.dir=model", "train.epochs=2")
    assert done.summary()["steps"] == newest(copied).step == 80


def test_a_last_version_that_a_lost_delta_cuts_off_is_made_again_as_a_full_export(copied):
    commit_delta = PublishCoordinator.commit_delta

    def losing(self, entry, parts):
        if entry.step == 80:
            shutil.rmtree(copied / "model" / folder_name("delta", entry.number - 1))
        return commit_delta(self, entry, parts)

    with patch.object(PublishCoordinator, "commit_delta", losing):
        done = train_here(copied, "publish.dir=model", "publish.every_steps=25", "train.epochs=2")
    assert "is missing or cut. The next version will be a full export" in done.output()
    assert newest(copied).step == 80


def test_a_run_whose_publishing_folder_is_removed_saves_before_it_ends(copied):
    commit_delta = PublishCoordinator.commit_delta

    def removing(self, entry, parts):
        shutil.rmtree(copied / "model", ignore_errors=True)
        return commit_delta(self, entry, parts)

    with patch.object(PublishCoordinator, "commit_delta", removing):
        done = train_here(copied, "publish.dir=model", "publish.every_steps=5", "train.epochs=9")
    assert done.code == 1
    assert "removed or taken over, so this run ends. The run is saved." in done.stderr
    saved = int(committed(done.folder / "checkpoints")[-1].name[-3:])
    assert 50 <= saved == done.metrics()[-1]["step"] < 360


@pytest.mark.parametrize(
    "trigger",
    [
        ["publish.every_steps=1"],
        ["publish.every_seconds=1e-9", "train.log_every_steps=1"],
        ["train.max_steps=41"],  # no training loss ever shows what its one update has done
    ],
    ids=" ".join,
)
def test_a_model_that_diverged_is_never_published(copied, trigger):
    wrecking = "train.epochs=20", "optimizer.dense.lr=100"
    assert "diverged" in train_here(copied, "publish.dir=model", *wrecking, *trigger).stderr
    assert max(step for step, _ in versions(copied)) == 40


def test_the_clock_does_not_wait_for_a_report(copied, monkeypatch):
    def train(worker, until, stop):
        """Asks whether to stop before each step, as the driver does while it waits for reports."""

        class Polling(StopBarrier):
            def allows(self, batches):
                worker.finish_writing()
                worker._poll()
                time.sleep(0.05)
                if batches > first and stop():
                    self.release(self.hold())
                return super().allows(batches)

        first = worker._trainer.step
        yield from worker._trainer.train(until, Polling())

    monkeypatch.setattr(LoneWorker, "train", train)
    settings = "train.epochs=3", "train.log_every_steps=1000"
    publishing = "publish.dir=model", "publish.every_seconds=0.01", "train.max_steps=70"
    train_here(copied, *settings, *publishing).output()
    assert sum(40 < step < 70 for step, _ in versions(copied)) > 1

    done = train_here(copied, *settings, "checkpoint.every_minutes=1e-9")
    # The epochs end at 80 and 120, where the run pauses anyway.
    assert any(80 < line.get("checkpoint/step", 0) < 120 for line in done.metrics())


def test_early_stopping_publishes_the_best_step_last(tmp_path):
    valid = write_clicks(tmp_path / "unseen.parquet", 500, seed=1)
    tree = click_tree(
        write_clicks(tmp_path / "few.parquet", 244),
        data={"valid": valid},
        train={"epochs": 1000, "early_stopping": {"patience": 3}},
        checkpoint={"best": "logloss"},
        publish={"dir": "model", "every_seconds": 1e-9},
        **SETTINGS | {"optimizer": {"dense": {"name": "adam", "lr": 0.03}}},
    )
    write_config(tmp_path, tree)
    summary = train_here(tmp_path).summary()
    assert versions(tmp_path)[0][0] == 4
    assert newest(tmp_path).step == summary["best_step"] < summary["steps"]


def test_a_version_that_cannot_be_written_ends_no_run_unless_it_is_the_last(copied):
    def blocked(*numbers):
        for name in (f"{kind}-{n:012}" for n in numbers for kind in ("delta", "staging")):
            (copied / "model" / name).touch()

    blocked(4)
    done = train_here(copied, "publish.dir=model", "publish.every_steps=30", "train.epochs=2")
    assert "version 4's full is not published" in done.output()
    assert versions(copied)[-1] == (80, "full")

    blocked(6, 7)
    done = train_here(copied, "publish.dir=model", "train.epochs=3")
    assert (done.code, committed(done.folder / "checkpoints")[-1].name[-3:]) == (1, "120")
    assert "version 7's full is not published" in done.stderr


def test_a_retrieval_model_is_published_whole_with_its_items(tmp_path):
    write_sessions(tmp_path)
    tree = retrieval_tree(tmp_path, wandb={"mode": "disabled"})
    write_config(tmp_path, tree)
    done = train_here(tmp_path, "publish.dir=model", "publish.every_steps=2", "train.max_steps=4")
    assert versions(tmp_path) == [(2, "full"), (4, "full")], done.stderr
    rows = pq.read_table(tree["data"]["train"]).slice(0, 20)
    fresh = fresh_export(committed(done.folder / "checkpoints")[-1])
    assert newest(tmp_path).recommend(rows).equals(fresh.recommend(rows))
