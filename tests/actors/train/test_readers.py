"""Workers that hand each other samples, and readers that decode for them."""

import time
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.command import train, training, wait_until, write_config
from tests.support.nodes import ray_cluster
from tests.support.runs import committed, run
from tests.support.samples import load_splits
from trainer.checkpoint.whole_tensors import read_dense, read_table
from trainer.config import Config

pytestmark = pytest.mark.slow

ROWS = 1_200_000  # more than a window, so that there are several streams
EPOCH_STEPS = 37


def write_log(folder, bad_row=None):
    rng = np.random.default_rng(0)
    user = rng.integers(500, size=ROWS)
    label = (rng.random(ROWS) < 0.2 + user % 2 / 2).astype(np.int8)
    rows = pa.table({"label": label, "user": user, "price": rng.random(ROWS)})
    if bad_row:
        rows = rows.set_column(1, "user", [np.where(np.arange(ROWS) == bad_row, 0.5, user)])
    pq.write_table(rows, folder / "log.parquet", row_group_size=100_000)
    return {
        "data": {"train": str(folder / "log.parquet"), "label": "label", "dense": ["price"]},
        "tables": {"user": {"rows": 1000, "dim": 4, "sharding": "row_wise"}},
        "features": {"user": {"table": "user"}},
        "model": {"name": "dlrm", "bottom": [4], "top": []},
        "train": {"batch_size": 2**15, "epochs": 2, "log_every_steps": 10},
        "cluster": {"device": "cpu"},
        "wandb": {"mode": "disabled"},
    }


@pytest.fixture(scope="module")
def long_run(ranks, tmp_path_factory):
    """A config that trains long enough to lose a reader, and the checkpoint that it ends with."""
    tree = write_log(tmp_path_factory.mktemp("log"))
    tree["train"]["epochs"] = 8
    return tree, run(ranks, 1, Config.model_validate(tree), 8 * EPOCH_STEPS).checkpoint


def model_in(checkpoint):
    return read_table(checkpoint, "user"), read_dense(checkpoint)


def assert_same_model(finished, checkpoint):
    found = model_in(committed(finished.folder / "checkpoints")[-1])
    torch.testing.assert_close(found, model_in(checkpoint), atol=0, rtol=0)


def readers_of(running):
    found = []
    for process in running.descendants():
        with suppress(Exception):
            found += [process] * process.name().startswith("ray::Reader")
    return found


def test_workers_that_hand_samples_over_learn_what_they_would_from_their_own(ranks, tmp_path):
    tree = write_log(tmp_path)
    assert load_splits(Config.model_validate(tree)).sampler("train").streams == 12
    expected = run(ranks, 3, Config.model_validate(tree), 2 * EPOCH_STEPS).checkpoint
    finished = train(tmp_path, write_config(tmp_path, tree), "cluster.workers=3")
    assert finished.summary()["samples"] == 2 * ROWS
    assert_same_model(finished, expected)


def test_a_reader_that_dies_and_one_that_hangs_are_replaced_and_change_no_bit(long_run, tmp_path):
    tree, expected = long_run
    options = "cluster.readers=2", "cluster.heartbeat_seconds=6"
    with training(tmp_path, write_config(tmp_path, tree), *options) as running:
        running.wait_for_training()
        time.sleep(1)  # for the driver to have heard from both
        dying, hanging = readers_of(running)
        dying.kill()
        hanging.suspend()
        finished = running.finish()
    assert finished.summary()["restarts"] == 0
    assert finished.stdout.count("was lost, and another has taken its place") == 2
    assert "Reading the data bounds" not in finished.stdout
    assert_same_model(finished, expected)


def test_a_bad_value_that_a_reader_meets_is_the_users_mistake(tmp_path):
    config = write_config(tmp_path, write_log(tmp_path, bad_row=799_000))
    refusal = train(tmp_path, config, "cluster.readers=1", "data.shuffle=false").refusal()
    assert "log.parquet, row 799001, column 'user': 0.5 is not a whole number" in refusal


def test_readers_go_to_other_nodes_and_outlast_the_loss_of_one(long_run, tmp_path):
    tree, expected = long_run
    with ray_cluster() as cluster:
        nodes = [cluster.add_node() for _ in range(4)]
        for node in nodes:
            node.wait()
        with cluster.submit(tmp_path, write_config(tmp_path, tree), "cluster.readers=2") as job:
            wait_until(
                lambda: any(job.folder.glob("metrics.jsonl")) and "loss" in job.log.read_text()
            )
            reading = [node for node in nodes if node.running("ray::Reader")]
            assert len(reading) == 2
            assert not any(node.running("ray::Worker") for node in reading)
            reading[0].kill()
            finished = job.finish()
    assert finished.summary()["restarts"] == 0
    assert "was lost, and another has taken its place" in finished.stdout
    assert_same_model(finished, expected)
