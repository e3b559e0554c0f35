"""W&B online, against a stand-in server that goes through outages."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest

from actors.run_folder import RunFolder
from actors.tracking import track
from tests.actors.test_driver import wandb_records
from tests.support.command import environment, wait_until
from tests.support.samples import click_config
from tests.support.wandb_server import IMPATIENT, KEY, wandb_server


@pytest.fixture
def server():
    with wandb_server() as started:
        yield started


@contextmanager
def tracked(folder, server):
    """Yield a function that logs some steps, and all that the user is told."""
    env, said = environment(folder / "home", **server.variables, **IMPATIENT), []
    config = click_config("x", run={"dir": str(folder)})
    terminal = SimpleNamespace(say=said.append, warn=said.append)
    with (
        patch.dict(os.environ, env, clear=True),
        track(config, RunFolder(config), terminal) as send,
    ):
        yield lambda steps: [send("metrics", {"step": n, "pad": "x" * 500}) for n in steps], said
    assert not any(
        KEY.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file()
    )
    assert KEY not in "".join(said)


def steps_on_disk(folder, kind):
    *_, path = sorted(folder.glob(f"wandb/{kind}-*/*.wandb"))
    return sum(record.HasField("history") for record in wandb_records(path))


def test_lines_wait_out_an_outage_at_the_start_and_one_at_the_end_is_not_waited_out(
    tmp_path, server
):
    server.status = 503
    with tracked(tmp_path, server) as (log, said):
        log(range(500))  # more than a pipe holds, so this would block if it waited for W&B
        wait_until(lambda: said)
        server.status = 200
        wait_until(lambda: server.steps)
        server.status = 503
        log(range(500, 510))
    assert "training goes on. It is tried again" in said[0]
    assert (said[1].startswith("W&B: http://127.0.0.1"), "wandb sync" in said[-1]) == (True, True)
    assert server.steps == [*range(len(server.steps))]
    assert steps_on_disk(tmp_path, "run") == 510


@pytest.mark.parametrize(("status", "reason"), [(503, "not be reached"), (401, "refused the run")])
def test_a_run_that_never_gets_through_is_logged_offline(tmp_path, server, status, reason):
    server.status = status
    with tracked(tmp_path, server) as (log, said):
        log(range(10))
    assert said[-1].startswith("W&B: offline") and said[-1].endswith(reason)
    assert steps_on_disk(tmp_path, "offline-run") == 10


def test_the_user_is_told_at_once_when_the_process_is_killed(tmp_path, server):
    with tracked(tmp_path, server) as (log, said):
        wait_until(lambda: said)
        children = (x for x in psutil.Process().children() if x.status() != psutil.STATUS_ZOMBIE)
        (process,) = (x for x in children if "wandb_process.py" in " ".join(x.cmdline()))
        process.kill()
        wait_until(lambda: said[1:])
        log(range(500))
    assert said[1:] == ["W&B's process has died. metrics.jsonl has all the metrics."]
