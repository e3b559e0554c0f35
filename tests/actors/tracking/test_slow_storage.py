"""A run whose folder is in a store that is slow or stuck. The driver's loop goes on."""

import json
import signal
import threading
from unittest.mock import patch

import pytest

from launch.report.history import History
from tests.support.runs import catalog_of
from tests.support.without_ray import train_here
from trainer.io import metrics_log

pytestmark = pytest.mark.slow


@pytest.fixture
def run(store, tmp_path, config):
    return store[0] / tmp_path.name


def is_pruning(request):
    return request.method == "DELETE" and request.path.endswith(".safetensors")


def unneeded(run):
    kept = catalog_of(run / "checkpoints").intact
    needed = {m.name for m in kept} | {file.file for m in kept for file in m.files}
    return (run / "checkpoints").sizes().keys() - needed


def test_a_run_trains_commits_and_saves_on_a_signal_while_its_pruning_is_stuck(
    tmp_path, run, proxy
):
    over = threading.Event()
    proxy.before = lambda request: is_pruning(request) and over.wait() and None
    options = f"run.dir={run}", "checkpoint.every_steps=2", "checkpoint.max_deltas=0"
    options += "train.log_every_steps=1", "data.valid=null"

    def stop(step):
        if step == 13:
            signal.raise_signal(signal.SIGTERM)

    try:
        stopped = train_here(tmp_path, *options, after_report=stop)
        assert stopped.code == 143, stopped.stderr
        assert catalog_of(run / "checkpoints").intact[-1].step >= 13
        removals = list(filter(is_pruning, proxy.requests))
        assert len(removals) > 1  # at once
        assert not any(request.status for request in removals)
        assert unneeded(run)
    finally:
        over.set()
    train_here(tmp_path, *options).output()
    assert not unneeded(run)


def test_the_driver_takes_reports_while_a_commit_and_the_metrics_are_stuck(tmp_path, run, proxy):
    training, last_step = threading.Event(), threading.Event()
    held = []

    def hold(request):
        if training.is_set() and "x-amz-copy-source" in request.headers:
            held.append(last_step.wait(60))

    def after_report(step):
        training.set()
        if step == 17:
            last_step.set()

    proxy.before = hold
    options = f"run.dir={run}", "checkpoint.every_steps=8", "train.log_every_steps=1"
    with patch.object(metrics_log, "UPLOAD_SECONDS", 0):
        done = train_here(tmp_path, *options, "train.eval_every_steps=8", after_report=after_report)
    assert "Saved step 8" in done.output()
    assert held
    assert all(held)
    lines = map(json.loads, bytes(run.read("metrics.jsonl")).splitlines())
    assert [line["step"] for line in lines if "loss" in line] == list(range(1, 18))
    assert all(manifest.valid for manifest in catalog_of(run / "checkpoints").intact)


def test_a_report_has_the_lines_that_are_not_yet_in_the_metrics_file(tmp_path, run):
    with (
        patch.multiple(metrics_log, UPLOAD_SECONDS=0, MIN_PART_BYTES=0),
        patch.object(metrics_log._RemoteLog, "close", lambda log: log._lines.close()),  # a kill
    ):
        train_here(tmp_path, f"run.dir={run}", "train.log_every_steps=1").output()
    assert b"checkpoint/step" not in bytes(run.read("metrics.jsonl"))
    assert History.read(run).last("checkpoint/step") == 17

    train_here(tmp_path, f"run.dir={run}", "train.log_every_steps=1", "train.epochs=2").output()
    lines = map(json.loads, bytes(run.read("metrics.jsonl")).splitlines())
    assert [line["step"] for line in lines if "loss" in line] == list(range(1, 35))
    assert not any("metrics-" in name for name in run.names())
