"""Whole runs under `data.follow`. `tests/trainer/data/following` has which files they take."""

import shutil
import signal
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pytest
import torch
from pydantic import ValidationError

from actors.tracking import run_folder
from actors.train.publisher import Publisher
from tests.support.command import shardline, training, wait_until, write_config
from tests.support.following import arrive, follow_here, following_tree, lines_of, outcome_of
from tests.support.plain import Plain
from tests.support.plain_retrieval import PlainRetrieval
from tests.support.retrieval import retrieval_tree, sessions, write_sessions
from tests.support.runs import ALONE, assert_identical, assert_matches_plain, committed
from tests.support.samples import (
    MIXED,
    SMOOTH,
    clicks,
    keyed,
    load_splits,
    merged,
    sharded,
    write_clicks,
)
from tests.support.without_ray import train_here
from trainer.checkpoint.reader import CheckpointReader
from trainer.checkpoint.whole_tensors import read_manifest
from trainer.config import Config
from trainer.core.errors import WorkerLostError
from trainer.tasks.metrics import EVALUATION_SCORES, AucState

STOPPED = 128 + signal.SIGTERM


def ordinary(tree, files):
    return Config.model_validate(merged(tree, {"data": {"train": files, "follow": None}}))


def plain_model(tree, groups):
    """Train the oracle on the batches that ordinary runs make of each group's files, in order."""
    scaling, batches = None, []
    for files in groups:
        config = ordinary(tree, files)
        splits = load_splits(config, scaling=scaling)
        scaling = splits.scaling
        loader = splits.loader("train", ALONE)
        loader.first_step = len(batches)  # by which negatives are drawn
        batches += loader.epoch(0)
    return (PlainRetrieval if config.retrieval else Plain)(config, splits, batches), len(batches)


def assert_learnt(run, tree, groups, tolerance=1e-5):
    plain, steps = plain_model(tree, groups)
    outcome = outcome_of(run, tree)
    assert read_manifest(outcome.checkpoint).step == steps
    assert_matches_plain(outcome, plain.config, plain=plain.train(steps), tolerance=tolerance)


def lose_worker():
    raise WorkerLostError("Worker 0 was lost.")


def stop():
    signal.raise_signal(signal.SIGTERM)


def test_run_learns_what_the_plain_model_does_and_reports_and_publishes_as_it_goes(tmp_path):
    inbox = tmp_path / "inbox"
    first = [arrive(inbox / "a.parquet", 100), arrive(inbox / "b.parquet", 50)]
    valid = write_clicks(inbox / "valid.parquet", 40)
    tree = following_tree(
        inbox,
        data={"shuffle": False, "valid": valid},
        train={"eval_every_steps": 4},
        publish={"dir": "inbox/published"},
    )
    write_config(tmp_path, tree)

    def bad_and_good():
        arrive(inbox / "bad.parquet", clicks(9).drop_columns("user"))
        arrive(inbox / "c.parquet", 130)

    finished = follow_here(tmp_path, bad_and_good)
    assert finished.code == STOPPED, finished.stderr
    assert "bad.parquet has no column 'user'" in finished.stdout
    groups = [first, [str(inbox / "c.parquet")]]
    assert_learnt(finished.folder, tree, groups)

    lines = finished.metrics()
    assert [x["step"] for x in lines if "valid/auc" in x] == [4]
    assert [x["publish/step"] for x in lines if "publish/step" in x] == [3, 6]
    last = [x for x in lines if "loss" in x][-1]
    assert (last["follow/taken_files"], last["follow/bad_files"]) == (3, 1)
    assert (last["follow/lag_seconds"], last["progressive/rows"]) == (0, 280)
    # Each batch, as the model of the steps before it scores it.
    scores = []
    for step in range(6):
        plain, _ = plain_model(tree, groups)
        dense, bags, labels, _ = [*zip(range(6), plain.batches("train"), strict=False)][step][1]
        scores.append((plain.train(step).logits(dense, bags).detach(), labels))
    logits, labels = (torch.cat(x).flatten().numpy() for x in zip(*scores, strict=True))
    expected = AucState.of(logits, labels, EVALUATION_SCORES).metrics()["auc"]
    assert last["progressive/auc"] == pytest.approx(expected, abs=2e-4)

    assert "The arrival of new files bounds" in shardline("report", finished.folder).output()
    page = (finished.folder / "report.html").read_text()
    assert all(x in page for x in ("Progressive AUC", "Freshness", "Latest published versions"))


def test_interrupted_run_equals_an_undisturbed_one_though_its_first_files_are_gone(tmp_path):
    def run_in(name, is_disturbed):
        folder = tmp_path / name
        inbox = folder / "inbox"
        changes = {
            "data": {"derive": {"double": "2 * price"}},
            "tables": {"price": {"rows": 8, "dim": 4}},
            "features": {"price": {"table": "price", "column": "double", "buckets": 4}},
            "checkpoint": {"every_steps": 5, "keep": 1},
        }
        tree = following_tree(inbox, **merged(keyed("device"), changes))
        days = [partial(arrive, inbox / f"{n}.parquet", clicks(23 + n, n, 5)) for n in range(5)]
        days[0]()
        write_config(folder, tree)
        if not is_disturbed:
            assert follow_here(folder, *days[1:]).code == STOPPED
            return outcome_of(folder / "run", tree)

        def delete():
            deletable = folder / "run/following/deletable.txt"
            wait_until(lambda: len(deletable.read_text().split()) == 2)
            for path in deletable.read_text().split():
                Path(path).unlink()
            lose_worker()

        # The first loss comes before any checkpoint, and the second goes back into a group.
        stopped = follow_here(folder, lose_worker, *days[1:3], delete, days[3])
        assert stopped.stdout.count("Restarting the workers") == 2, stopped.stderr
        assert "Resumed from step 10" in stopped.stdout
        assert follow_here(folder, days[4]).code == STOPPED
        return outcome_of(folder / "run", tree)

    assert_identical(run_in("disturbed", True), run_in("calm", False))


def test_retrieval_corrects_by_each_groups_own_counts_and_draws_by_the_runs_step(tmp_path):
    write_sessions(tmp_path)
    inbox = tmp_path / "inbox"
    tree = retrieval_tree(
        tmp_path,
        "two_tower",
        data={"train": str(inbox), "test": None, "shuffle": False, "follow": True},
        train={"eval_every_steps": 7},
        wandb={"mode": "disabled"},
    )
    write_config(tmp_path, tree)
    first = arrive(inbox / "a.parquet", sessions(50))
    assert follow_here(tmp_path).code == STOPPED
    groups = [[first], [arrive(inbox / "b.parquet", sessions(80, seed=3))]]
    finished = follow_here(tmp_path)
    assert_learnt(finished.folder, tree, groups)
    (valid,) = (line for line in finished.metrics() if "valid/rows" in line)
    baseline = load_splits(ordinary(tree, [first])).catalogue.popularity
    saved = CheckpointReader.open(str(finished.folder)).catalogue()
    assert saved.popularity.tolist() == baseline.tolist()
    assert valid["valid/popularity/hr@10"] > 0
    assert "progressive/loss" in finished.metrics()[0]
    tree["tasks"]["item"]["items"] = None
    with pytest.raises(ValidationError, match=r"tasks\.item\.items: under data\.follow"):
        Config.model_validate(tree)


def test_max_steps_ends_the_run_and_a_warm_start_follows_on_from_it(tmp_path):
    arrive(tmp_path / "inbox/a.parquet", 200)
    test = write_clicks(tmp_path / "test.parquet", 40)
    tree = following_tree(tmp_path / "inbox", data={"test": test}, train={"max_steps": 2})
    write_config(tmp_path, tree)
    assert follow_here(tmp_path).summary()["test"]["rows"] == 40
    assert not (tmp_path / "run/cache").exists()
    assert "already finished" in follow_here(tmp_path).output()
    assert follow_here(tmp_path, overrides=["train.max_steps=4"]).summary()["samples"] == 200

    for change in ("data.follow=false", "data.train=test.parquet"):
        refusal = follow_here(tmp_path, overrides=[change, "data.test=null"]).refusal()
        assert f"{change.partition('=')[0]}: the checkpoint has" in refusal
    shutil.rmtree(tmp_path / "run/following")
    assert "has no start.json, so the run cannot tell" in follow_here(tmp_path).refusal()
    warm = follow_here(tmp_path, overrides=["run.dir=warm", "run.init_from=run"])
    assert "Warm start from" in warm.output()
    assert read_manifest(committed(tmp_path / "warm/checkpoints")[-1]).earlier_steps == 4


def test_run_without_a_checkpoint_starts_afresh_under_other_settings(tmp_path):
    arrive(tmp_path / "inbox/a.parquet", 100)
    write_config(tmp_path, following_tree(tmp_path / "inbox", cluster={"max_restarts": 0}))
    assert follow_here(tmp_path, lose_worker).code == 1
    again = follow_here(tmp_path, overrides=["train.batch_size=20"])
    assert "starts afresh" in again.stdout
    assert "Stopped at step 5" in again.stdout
    assert (again.folder / "following/deletable.txt").read_text().endswith("a.parquet\n")


def test_idle_run_saves_by_the_clock_once_and_records_its_freshness(tmp_path):
    arrive(tmp_path / "inbox/a.parquet", 100)
    write_config(tmp_path, following_tree(tmp_path / "inbox", checkpoint={"every_minutes": 0.01}))
    idle_lines = []

    def record(folder, line):
        if "checkpoint/step" in line or idle_lines:
            idle_lines.append(line)
        if len(idle_lines) == 4:
            stop()

    with (
        patch.object(run_folder.RunFolder, "append_metrics", record),
        patch.multiple("actors.tracking.reporter", IDLE_SECONDS=0.3, LEAST_IDLE_SECONDS=0),
    ):
        assert follow_here(tmp_path, lambda: None).stdout.count("Saved step") == 1
    assert [x["follow/lag_seconds"] for x in idle_lines[1:]] == [0, 0, 0]


def test_run_that_idles_after_its_loss_has_blown_up_says_so_and_publishes_nothing(tmp_path):
    arrive(tmp_path / "inbox/a.parquet", 61 * 8)
    wrecking = {"sparse": {"name": "adagrad", "lr": 0.1}, "dense": {"name": "adam", "lr": 10}}
    tree = following_tree(tmp_path / "inbox", optimizer=wrecking, publish={"dir": "model"})
    write_config(tmp_path, tree)
    said = follow_here(tmp_path).stdout
    assert said.count("Step 8 is not published, as the loss has blown up.") == 1
    assert not (tmp_path / "model/versions.json").exists()


@pytest.mark.parametrize(("every_steps", "saved"), [(100, 6), (4, 4)], ids=["idle", "planned"])
def test_slow_export_holds_up_neither_new_files_nor_a_signals_save(tmp_path, every_steps, saved):
    inbox = tmp_path / "inbox"
    arrive(inbox / "a.parquet", 100)
    publish = {"dir": "model", "every_steps": every_steps, "max_deltas": 0}
    write_config(tmp_path, following_tree(inbox, publish=publish))
    idle = Publisher.publish_if_ready
    waited = Publisher._wait_until
    events = {2: partial(arrive, inbox / "b.parquet", 101)}
    events |= {4: partial(arrive, inbox / "c.parquet", 102), 6: stop}

    def idling(self):
        idle(self)
        events.pop(self._step, lambda: None)()

    def waiting(self, condition):
        stop()
        waited(self, condition)

    with (
        patch.multiple(Publisher, publish_if_ready=idling, _wait_until=waiting),
        patch.object(Publisher, "_commit"),  # so the first export never ends
    ):
        stopped = train_here(tmp_path)
    assert stopped.code == STOPPED
    assert read_manifest(committed(stopped.folder / "checkpoints")[-1]).step == saved


def test_plan_passes_over_the_files_that_a_run_does_and_waits_for_none(tmp_path):
    inbox = tmp_path / "inbox"
    config = tmp_path / write_config(tmp_path, following_tree(inbox))
    arrive(inbox / "a.parquet", b"PAR1 and no footer yet")
    assert "there is no file yet" in shardline("plan", config).stderr
    arrive(inbox / "b.parquet", clicks(9).drop_columns("user"))
    arrive(inbox / "c.parquet", 100)
    planned = shardline("plan", config)
    assert (planned.code, planned.stderr) == (0, "")


def test_run_folder_stays_bounded_and_no_kept_checkpoint_pins_old_files(tmp_path):
    inbox = tmp_path / "inbox"
    # The later labels are the reverse of the validation's, so the best checkpoint is an early one.
    rows = clicks(61)
    flipped = rows.set_column(0, "label", pa.array(1 - rows["label"].to_numpy()))
    days = [partial(arrive, inbox / f"{n}.parquet", flipped) for n in range(30)]
    days[0]()
    tree = following_tree(
        inbox,
        data={"valid": arrive(tmp_path / "valid.parquet", rows)},
        train={"eval_every_steps": 1},
        checkpoint={"every_steps": 1, "max_deltas": 2, "best": "logloss"},
    )
    write_config(tmp_path, tree)
    with patch.object(run_folder, "MAX_FOLLOWED_METRICS_BYTES", 30_000):
        finished = follow_here(tmp_path, *days[1:])
    run = finished.folder
    assert read_manifest(committed(run / "checkpoints")[0]).step < 5
    assert len(list(run.glob("following/group-*"))) <= 6
    assert len((run / "following/deletable.txt").read_text().split()) >= 24
    assert len(list(run.glob("cache/following-*/*"))) <= 1
    assert (run / "metrics.jsonl").stat().st_size <= 30_000
    steps = [line["step"] for line in finished.metrics() if "loss" in line]
    assert steps[0] == 1
    assert steps[-3:] == [28, 29, 30]


def test_only_the_latest_logs_of_failed_workers_are_kept(tmp_path):
    config = Config.model_validate(following_tree("inbox", run={"dir": str(tmp_path)}))
    folder = run_folder.RunFolder(config)
    with folder.locked(), patch.object(run_folder, "MAX_FOLLOWED_WORKER_LOGS", 2):
        arrive(tmp_path / "worker_logs/notes.txt", b"mine")
        for step in (8, 9, 10, 11):
            folder.write_worker_log(step, 0, str(step))
        folder.background.finish()
    assert {x.read_text() for x in (tmp_path / "worker_logs").iterdir()} == {"10", "11", "mine"}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"train": {"epochs": 2}}, "train.epochs"),
        ({"data": {"valid": "x"}, "train": {"eval_every_epochs": 2}}, "train.eval_every_epochs"),
        ({"data": {"valid": "x"}, "train": {"early_stopping": True}}, "train.early_stopping"),
        ({"optimizer": {"dense": {"schedule": {"decay": "linear"}}}}, "schedule.decay"),
        ({"data": {"valid_share": 0.1}}, "data.valid_share"),
        ({"data": {"in_memory": True}}, "data.in_memory"),
        ({"data": {"valid": "x"}}, "data.valid"),
        ({"data": {"test": "x"}}, "data.test"),
    ],
)
def test_setting_that_needs_an_end_is_refused(changes, key):
    with pytest.raises(ValidationError, match=f"{key}: under data.follow"):
        Config.model_validate(following_tree("inbox", **changes))


def trained_to(running, step):
    def is_reached():
        assert running.process.poll() is None, running.process.stderr.read()
        return any(line["step"] >= step for line in lines_of(running.folder))

    wait_until(is_reached)


@pytest.mark.slow
def test_workers_and_a_reader_follow_the_data_and_a_lone_worker_resumes(tmp_path):
    inbox = tmp_path / "inbox"
    groups = [[arrive(inbox / "a.parquet", 200)]]
    cluster = {"workers": 2, "readers": 1}
    tree = following_tree(inbox, data={"shuffle": False}, tables=sharded(*MIXED), cluster=cluster)
    with training(tmp_path, write_config(tmp_path, tree)) as running:
        trained_to(running, 4)
        groups.append([arrive(inbox / "b.parquet", 100)])
        trained_to(running, 6)
        (reader,) = (x for x in running.descendants() if x.name().startswith("ray::Reader"))
        reader.kill()
        groups.append([arrive(inbox / "c.parquet", 70)])
        trained_to(running, 8)
        running.process.send_signal(signal.SIGTERM)
        stopped = running.finish()
    assert stopped.code == STOPPED, stopped.stderr
    assert "Restarting" not in stopped.stdout
    # It goes on with one worker, and no reader.
    groups.append([arrive(inbox / "d.parquet", 80)])
    assert follow_here(tmp_path).code == STOPPED
    assert_learnt(running.folder, tree, groups)


@pytest.mark.gpu
def test_graphed_run_gives_the_plain_model_over_groups_of_any_size(tmp_path):
    inbox = tmp_path / "inbox"
    rows = clicks(61 * 100 + 7)
    groups = [[arrive(inbox / "0.parquet", rows)]]
    tree = following_tree(
        inbox,
        data={"shuffle": False},
        model=SMOOTH,
        train={"compile": True, "log_every_steps": 5},
        cluster={"device": "cuda", "workers": 1},
    )
    with training(tmp_path, write_config(tmp_path, tree)) as running:
        step = 101
        for number, batches in enumerate((30, 0, 70), 1):
            trained_to(running, step)
            groups.append([arrive(inbox / f"{number}.parquet", rows[: 61 * batches + 9])])
            step += batches + 1
        trained_to(running, step)
        running.process.send_signal(signal.SIGTERM)
        assert running.finish().code == STOPPED
    assert_learnt(running.folder, tree, groups)
