"""Files that arrive, and runs that follow them."""

import json
import os
import signal
from unittest.mock import patch

import pyarrow.parquet as pq

from actors.train.following import Following
from tests.support import without_ray
from tests.support.runs import Outcome, committed, plan_for
from tests.support.samples import click_tree, clicks, merged
from trainer.config import Config

HOUR = 3600
NOON = 1_700_049_600  # of some day in the past


def arrive(path, rows, at=None):
    """Rename a file into place. `rows` is a table, bytes, or a number of clicks to draw."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = path.with_name(".arriving")
    if isinstance(rows, bytes):
        hidden.write_bytes(rows)
    else:
        pq.write_table(clicks(rows, seed=rows) if isinstance(rows, int) else rows, hidden)
    if at is not None:
        os.utime(hidden, (at, at))
    hidden.rename(path)
    return str(path)


def following_tree(inbox, **changes):
    tree = click_tree(
        inbox,
        data={"valid": None, "follow": {"poll_seconds": 0.01}},
        cluster={"device": "cpu"},
        wandb={"mode": "disabled"},
    )
    return merged(tree, changes)


def lines_of(run):
    """The metrics of a run that may still be writing them."""
    path = run / "metrics.jsonl"
    return [json.loads(x) for x in path.read_text().split("\n")[:-1]] if path.exists() else []


def outcome_of(run, tree):
    last = committed(run / "checkpoints")[-1]
    return Outcome(plan_for(Config.model_validate(tree), 1), last, [], None, [])


class _CommittingWorker(without_ray.LoneWorker):
    """As Ray's workers do, it hands in what it has written while the driver waits."""

    def wait_until(self, condition):
        self.finish_writing()
        super().wait_until(condition)


def follow_here(folder, *events, overrides=(), after_report=lambda step: None):
    """Run `train_here`. Each time the data has run out, call the next event, and at last stop it.

    An event must bring new rows, or raise.
    """
    script = iter(events)
    last_step = Following.last_step
    seen = set()

    def scripted(self, step, on_idle, wakes):
        def idle():
            on_idle()
            if (self._feed, step) not in seen:
                seen.add((self._feed, step))
                publisher = on_idle.__self__
                self._workers.wait_until(lambda: not publisher._versions or publisher._is_idle())
                next(script, lambda: signal.raise_signal(signal.SIGTERM))()

        return last_step(self, step, idle, wakes)

    with (
        patch.object(Following, "last_step", scripted),
        patch.object(without_ray, "LoneWorker", _CommittingWorker),
    ):
        return without_ray.train_here(folder, *overrides, after_report=after_report)
