"""Runs the whole `train` command in this process, with one Trainer in place of Ray's workers."""

import os
import time
from collections import deque
from contextlib import chdir, nullcontext
from dataclasses import replace
from unittest.mock import patch

from actors.cluster import connection, placement
from actors.train import job
from tests.support.command import environment, shardline
from tests.support.runs import ALONE
from trainer.data.jobs import run_here
from trainer.data.loader.loaders import Loaders
from trainer.embeddings.plan import Machine
from trainer.io.run_files import probe_name
from trainer.training.stop_barrier import StopBarrier
from trainer.training.trainer import Trainer


class LoneWorker:
    """Stands in for `Workers`. Each save stays pending for as long as it may."""

    decoding_cores = 2

    def __init__(self, after_report):
        self._after_report = after_report
        self._snapshots = deque()
        self._commits = deque()
        self._chores = []

    def describe(self, storage_dir):
        return [Machine("node", "cpu", 2**32, 2**32, 2**40, "ext4")]

    def check_shared(self, folder, token):
        assert folder.read(probe_name(token)) == token.encode()

    def run_jobs(self, jobs):
        return run_here(jobs)

    run_aside = run_jobs

    def open_data(self, splits, warn):
        self._loaders = Loaders(splits)

    def open_group(self, group):
        self._loaders.open_group(group)

    def build(self, config, plan, start):
        self._trainer = Trainer(config, plan, self._loaders, ALONE, start=start)

    def train(self, until, stop):
        barrier = StopBarrier()
        for report in self._trainer.train(until, barrier):
            yield report
            self._poll()
            self._after_report(report.step)
            if stop():
                barrier.release(barrier.hold())

    def evaluate(self, split, stop):
        return self._trainer.evaluate(split)

    def rescore(self):
        return self._trainer.rescore()

    def save_sizes(self):
        return [self._trainer.save_sizes()]

    def snapshot(self, save):
        self._snapshots.append(self._trainer.snapshot(save))

    def when_written(self, then):
        self._commits.append(then)

    def finish_writing(self, leave=0):
        while len(self._commits) > leave:
            commit, *later = self._commits
            self._commits.clear()  # after a failure, later saves are dropped
            commit([self._snapshots.popleft().written()])
            self._commits.extend(later)

    def on_every_poll(self, chore):
        self._chores.append(chore)

    def wait_until(self, condition):
        while not condition():
            self._poll()
            time.sleep(0.001)

    def failure_logs(self):
        return {}

    def _poll(self):
        for chore in self._chores:
            chore()


def _one_cpu(config, warn):
    return config.model_copy(update={"device": "cpu", "workers": 1})


def train_here(folder, *overrides, config="config.yaml", env=None, after_report=lambda step: None):
    """Train in the folder's `run`, unless an override names another place."""
    with (
        chdir(folder),
        patch.dict(os.environ, environment(folder / "home", **env or {}), clear=True),
        patch.object(connection, "connect", lambda config: nullcontext()),
        patch.object(placement, "resolve_on_cluster", _one_cpu),
        patch.object(job, "start_workers", lambda *_: nullcontext(LoneWorker(after_report))),
    ):
        finished = shardline("train", config, "run.dir=run", *overrides)
    return replace(finished, folder=folder / "run")


def contents(folder):
    """Return the bytes of each file under a folder, by its relative name."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
