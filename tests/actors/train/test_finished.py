"""A finished run's result is never passed off as that of other settings."""

import shutil
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import shardline, write_config
from tests.support.samples import click_tree, merged, write_clicks
from tests.support.wandb_server import IMPATIENT, wandb_server
from tests.support.without_ray import contents, train_here

STOPPING = {
    "train": {"epochs": 500, "early_stopping": {"patience": 3}},
    "optimizer": {"dense": {"name": "adam", "lr": 0.01}},
    "checkpoint": {"best": "logloss"},
}
KINDS = {
    "plain": {},
    "decaying": {
        "train": {"max_steps": 6},
        "optimizer": {"dense": {"schedule": {"decay": "linear"}}},
    },
    "semi_sync": {"train": {"pipeline": "semi_sync"}},
    "stopping": STOPPING,
}


def write_run(folder, kind):
    """An epoch has 4 steps."""
    tree = click_tree(
        write_clicks(folder / "few.parquet", 244),
        data={"valid": write_clicks(folder / "unseen.parquet", 300, seed=1)},
        train={"epochs": 2},
        cluster={"device": "cpu"},
        wandb={"mode": "disabled"},
    )
    write_config(folder, merged(tree, KINDS[kind]))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        write_run(folder, kind)
        train_here(folder).output()
    return folders


@pytest.fixture
def finished(originals, tmp_path):
    return lambda kind: shutil.copytree(originals[kind], tmp_path / kind)


@pytest.mark.parametrize(
    ("kind", "override"),
    [
        ("plain", "optimizer.dense.lr=0.2"),
        ("plain", "optimizer.sparse.schedule.warmup_steps=3"),
        ("plain", "optimizer.dense.clip_norm=1"),
        ("plain", "model.dropout=0.1"),
        ("plain", "data.label_weights.label=2"),
        ("plain", "train.pipeline=semi_sync"),
        ("plain", "train.precision=bf16"),
        ("plain", "train.exchange=bf16"),
        ("plain", "train.epochs=1"),
        ("plain", "train.max_steps=5"),
        ("plain", "train.early_stopping=true"),
        ("decaying", "train.epochs=3"),
        ("semi_sync", "checkpoint.every_steps=3"),
        ("stopping", "optimizer.dense.lr=0.2"),
        ("stopping", "train.early_stopping.patience=1"),
        ("stopping", "train.eval_every_steps=3"),
    ],
)
def test_a_key_that_would_change_a_finished_result_is_refused_by_name(finished, kind, override):
    folder = finished(kind)
    before = contents(folder)
    message = train_here(folder, override).refusal()
    assert f"  {override.partition('=')[0]}: the checkpoint has" in message
    assert "Choose another run.dir" in message
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("kind", "override"),
    [
        ("plain", "train.log_every_steps=3"),
        ("plain", "train.max_steps=1000"),
        ("plain", "checkpoint.every_steps=3"),
        ("plain", "cluster.workers=2"),
        ("stopping", "train.epochs=400"),
    ],
)
def test_a_key_that_changes_no_result_finds_the_run_finished(finished, kind, override):
    assert "already finished" in train_here(finished(kind), override).output()


def test_another_learning_rate_is_refused_even_with_something_left_to_evaluate(finished):
    folder = finished("plain")
    rate = "optimizer.dense.lr=0.2"
    assert "optimizer.dense.lr" in train_here(folder, rate, "data.test=unseen.parquet").refusal()
    (folder / "run/summary.json").unlink()
    assert "optimizer.dense.lr" in train_here(folder, rate).refusal()


def test_a_finished_run_is_extended_with_another_learning_rate(finished):
    folder = finished("plain")
    further = "optimizer.dense.lr=0.2", "train.epochs=3"
    done = train_here(folder, *further)
    assert (done.summary()["resumed_from"], done.summary()["steps"]) == (8, 12)
    assert "Note: optimizer.dense.lr" in done.stdout
    assert "already finished" in train_here(folder, *further).output()


def test_a_finished_warm_start_is_not_passed_off_as_a_run_from_scratch(finished):
    folder = finished("plain")
    train_here(folder, "run.dir=warm", "run.init_from=run").output()
    assert "  run.init_from: the checkpoint has" in train_here(folder, "run.dir=warm").refusal()
    assert "already finished" in train_here(folder, "run.dir=warm", "run.init_from=run").output()
    further = "run.dir=warm", "train.epochs=3"
    assert "Resumed from step 8" in train_here(folder, *further).output()
    assert "already finished" in train_here(folder, *further).output()


def test_a_finished_run_on_pretrained_rows_is_not_passed_off_as_one_without(tmp_path):
    write_run(tmp_path, "plain")
    dim = click_tree("x")["tables"]["user"]["dim"]
    pq.write_table(pa.table({"id": [1], "embedding": [[0.5] * dim]}), tmp_path / "users.parquet")
    train_here(tmp_path, "tables.user.init_from=users.parquet").output()
    assert "  tables.user.init_from: the checkpoint has" in train_here(tmp_path).refusal()


def test_a_finished_run_is_validated_again_for_another_cutoff_of_ndcg(finished):
    folder = finished("plain")
    assert "ndcg@10" in train_here(folder, "data.group=user").summary()["valid"]
    other = "data.group=user", "tasks.label.ndcg_at=3"
    assert "ndcg@3" in train_here(folder, *other).summary()["valid"]
    assert "already finished" in train_here(folder, *other).output()


def test_an_interrupted_warm_start_resumes_without_init_from(finished):
    def stop(step):
        signal.raise_signal(signal.SIGTERM)

    folder = finished("plain")
    assert train_here(folder, "run.dir=warm", "run.init_from=run", after_report=stop).code == 143
    assert "Resumed from step 4" in train_here(folder, "run.dir=warm").output()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("pattern", ["*-dense.*", "*-rows0.*", "manifest.json"])
def test_the_remedy_for_a_damaged_last_checkpoint_repairs_the_run(tmp_path, pattern):
    write_run(tmp_path, "plain")
    expected = train_here(tmp_path, "checkpoint.every_steps=4").summary()["valid"]
    (damaged,) = (tmp_path / "run/checkpoints/step-000000000008").glob(pattern)
    flip_a_bit(damaged)
    message = shardline("export", tmp_path / "run", "--output", tmp_path / "refused").refusal()
    assert str(damaged) in message
    assert "run its `train` command again, which resumes from step 4" in message
    if "remove that file" in message:
        damaged.unlink()
    summary = train_here(tmp_path, "checkpoint.every_steps=4").summary()
    assert (summary["resumed_from"], summary["valid"]) == (4, expected)
    assert shardline("export", tmp_path / "run", "--output", tmp_path / "model").code == 0


def test_no_repair_is_promised_for_a_runs_only_checkpoint(tmp_path):
    write_run(tmp_path, "plain")
    train_here(tmp_path, "train.epochs=1").output()
    (damaged,) = tmp_path.glob("run/checkpoints/*/*-dense.*")
    flip_a_bit(damaged)
    message = shardline("export", tmp_path / "run", "--output", tmp_path / "model").refusal()
    assert "train again in another run.dir" in message
    assert "remove that file" not in message


def test_an_interrupted_run_is_finished_where_it_is_by_lowering_its_length(tmp_path):
    def stop(step):
        signal.raise_signal(signal.SIGTERM)

    write_run(tmp_path, "plain")
    assert train_here(tmp_path, after_report=stop).code == 143
    assert train_here(tmp_path, "train.max_steps=1").summary()["steps"] == 4
    assert "already finished" in train_here(tmp_path, "train.max_steps=1").output()


def test_the_wandb_summary_of_a_run_that_stopped_early_is_that_of_its_best_step(tmp_path):
    write_run(tmp_path, "stopping")
    with wandb_server() as server:
        options = "wandb.mode=online", "data.test=unseen.parquet"
        done = train_here(tmp_path, *options, env=server.variables | IMPATIENT)
    summary = done.summary()
    *_, last = (line for line in done.metrics() if "valid/logloss" in line)
    assert server.summary["best_step"] == summary["best_step"] < summary["steps"]
    assert server.summary["valid/logloss"] == summary["valid"]["logloss"] < last["valid/logloss"]
    assert server.summary["test/auc"] == summary["test"]["auc"]
