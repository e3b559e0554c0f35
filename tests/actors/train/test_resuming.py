"""One run, through the command: stopped, damaged, resumed, finished, and taken to new data."""

import os
import shutil
import signal
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from tests.actors.train.test_driver import assert_saved_plain_tables, wandb_records
from tests.support.command import train, training, wait_until, write_config
from tests.support.in_process import in_this_process
from tests.support.runs import catalog_of, committed
from tests.support.samples import SMOOTH, click_tree, clicks, write_clicks
from trainer.checkpoint.whole_tensors import read_manifest, read_table
from trainer.core.errors import UserError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder, told = tmp_path_factory.mktemp("resuming"), SimpleNamespace()
    tree = click_tree(
        write_clicks(folder / "clicks.parquet", 20_000, spread=5),
        data={"valid": write_clicks(folder / "valid.parquet", 100)},
        tables={"tag": {"rows": 150}},
        train={"epochs": 1000, "log_every_steps": 5},
        model=SMOOTH,
        optimizer={"dense": {"lr": 0.01}},
        cluster={"workers": 2, "device": "cpu"},
        checkpoint={"every_minutes": 0.005, "keep": 3, "best": "none"},
    )
    config, root = write_config(folder, tree), folder / "run" / "checkpoints"
    with training(folder, config) as running:
        running.wait_for_training()
        wait_until(lambda: len(list(root.glob("*/manifest.json"))) >= 2)
        with pytest.raises(UserError) as told.second_run:
            in_this_process(folder)
        os.killpg(running.process.pid, signal.SIGTERM)  # as `timeout`, systemd and Slurm do
        told.stopped = running.finish()
    told.trained = [line["step"] for line in told.stopped.metrics() if "loss" in line][-1]
    *_, told.previous, told.newest = catalog_of(root).intact

    told.damaged = root / told.newest.layers[-1][0].file
    told.damaged.write_bytes(told.damaged.read_bytes()[:-4] + b"oops")
    told.last = told.newest.step + 7
    told.further = f"train.max_steps={told.last}", "cluster.workers=1"
    told.resumed, told.folder = train(folder, config, *told.further), folder
    return told


def test_a_second_run_on_a_live_folder_is_refused(story):
    assert story.second_run.match("run.dir: another run is using")


def test_sigterm_saves_the_very_last_step(story):
    assert (story.stopped.code, story.stopped.stderr) == (143, "")
    assert story.newest.step == story.trained
    assert f"Stopped at step {story.trained}." in story.stopped.stdout


def test_a_damaged_chunk_is_named_and_the_checkpoint_before_it_resumes(story):
    summary = story.resumed.summary()
    assert f"Warning: {story.damaged} does not match its checksum" in story.resumed.stdout
    assert (summary["resumed_from"], summary["restarts"]) == (story.previous.step, 0)
    epochs, steps = divmod(summary["steps"], 328)
    assert (summary["steps"], summary["samples"]) == (story.last, 20_000 * epochs + 61 * steps)
    assert_saved_plain_tables(story.resumed, story.last)


def test_a_resumed_runs_metrics_and_wandb_history_are_those_of_one_run(story):
    steps = [line["step"] for line in story.resumed.metrics() if "loss" in line]
    assert steps == sorted(set(steps))
    assert steps[0] <= 5
    files = list(story.resumed.folder.glob("wandb/offline-run-*/*.wandb"))
    ids = {r.run.run_id for path in files for r in wandb_records(path) if r.HasField("run")}
    assert (len(files), len(ids)) == (2, 1)


def test_a_finished_run_says_so_wherever_its_data_has_moved(story, capsys, tmp_path):
    before, moved = contents(story.resumed.folder), tmp_path / "moved.parquet"
    shutil.copy(story.folder / "clicks.parquet", moved)
    in_this_process(story.folder, *story.further, f"data.train={moved}")
    assert f"already finished, at step {story.last}" in capsys.readouterr().out
    assert contents(story.resumed.folder) == before


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("tables.user.rows=102", "tables.user.rows: the checkpoint has 101; the config has 102"),
        ("tables.user.dim=8", "tables.user.dim: the checkpoint has 24"),
        ("tables.tag.ids=hash", 'tables.tag.ids: the checkpoint has "direct"'),
        ("features.history=null", "features: the checkpoint has history, user, tags"),
        ("features.history.max_length=2", "max_length: the checkpoint has null"),
        ("model.name=dlrm", "model.name: "),
        ("run.init_from=elsewhere", "run.init_from: the checkpoint has null"),
        ("train.batch_size=60", "train.batch_size: "),
        ("optimizer.sparse.name=adagrad", "optimizer.sparse.name: "),
        ("data.train={other}", r"data.train: it has .*other.parquet \(.*\) in place of .*clicks"),
        ("data.train=[{same}, {other}]", r"other.parquet \(.*\) in place of no file"),
    ],
)
def test_an_incompatible_resume_is_refused_with_the_difference(
    story, tmp_path, override, difference
):
    before, other = contents(story.resumed.folder), tmp_path / "other.parquet"
    pq.write_table(clicks(20_000, spread=5).sort_by("label"), other)
    with pytest.raises(UserError, match=difference):
        in_this_process(
            story.folder, override.format(other=other, same=story.folder / "clicks.parquet")
        )
    assert contents(story.resumed.folder) == before


def test_a_run_with_no_whole_checkpoint_does_not_start_over(story, tmp_path):
    shutil.copytree(story.resumed.folder / "checkpoints", tmp_path / "checkpoints")
    for dense in tmp_path.rglob("*dense*"):
        dense.unlink()
    with pytest.raises(UserError, match=r"no checkpoint is whole, as .*dense.* is missing"):
        in_this_process(story.folder, f"run.dir={tmp_path}")


def test_a_run_folder_among_a_runs_checkpoints_is_refused(story, tmp_path):
    shutil.copytree(story.resumed.folder, run := tmp_path / "run", symlinks=True)
    for folder in (run / "checkpoints", committed(run / "checkpoints")[-1]):
        with pytest.raises(UserError, match=f"part of a run. To resume that, name {run}\\."):
            in_this_process(story.folder, f"run.dir={folder}")


def test_a_warm_start_needs_a_checkpoint(story, tmp_path):
    new = f"run.dir={tmp_path}/new"
    (oldest := tmp_path / "link").symlink_to(committed(story.resumed.folder / "checkpoints")[0])
    for wrong in (tmp_path, oldest / "manifest.json"):
        with pytest.raises(UserError, match=r"run\.init_from: there is no checkpoint in"):
            in_this_process(story.folder, new, f"run.init_from={wrong}")


@pytest.mark.slow
def test_a_warm_start_trains_the_model_on_new_data(story, tmp_path):
    today = write_clicks(tmp_path / "today.parquet", 100, seed=1)
    overrides = [f"run.init_from={story.resumed.folder}", f"data.train={today}", "run.seed=5"]
    overrides += ["train.epochs=1", "cluster.workers=1", "wandb.mode=disabled"]
    warm = train(tmp_path, story.folder / "config.yaml", *overrides)
    assert [warm.summary()[key] for key in ("steps", "samples", "resumed_from")] == [2, 100, 0]

    old, new = (committed(run.folder / "checkpoints")[-1] for run in (story.resumed, warm))
    assert read_manifest(new).scaling == read_manifest(old).scaling
    changed = (read_table(old, "tag")["weights"] != read_table(new, "tag")["weights"]).any(1)
    assert changed[:30].all()  # today's tags
    assert not changed[30:].any()
