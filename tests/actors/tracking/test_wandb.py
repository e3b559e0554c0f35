"""W&B's real client, against a stand-in server that goes through outages and refuses things."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from actors.tracking import wandb_client
from actors.tracking.run_folder import RunFolder
from tests.actors.train.test_driver import wandb_records
from tests.support.command import environment, started, wait_until
from tests.support.samples import click_config
from tests.support.wandb_server import HISTORY, IMPATIENT, KEY, wandb_server
from trainer.models.config import OwnModelConfig

IN_JOB = {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}
# Only the tests of an outage need the client to give up soon.
PATIENT = {"WANDB_INIT_TIMEOUT": "60"}


@pytest.fixture
def server():
    with wandb_server() as started:
        yield started


class Session:
    """One command's use of W&B. It stands in for the terminal, and keeps what is `said`."""

    def __init__(self):
        self.said = []
        self.send = None

    def say(self, text):
        self.said.append(text)

    def warn(self, text):
        self.say(f"Warning: {text}")

    def log(self, steps):
        for step in steps:
            self.send("metrics", {"step": step, "pad": "x" * 500})

    def count(self, words):
        return sum(words in text for text in self.said)


def client_environment(folder, server):
    quiet = {"WANDB_ERROR_REPORTING": "false"}
    return environment(folder / "home", **server.variables, **IMPATIENT, **quiet)


@contextmanager
def tracked(folder, server, **variables):
    config = click_config("x", run={"dir": str(folder)})
    own = OwnModelConfig(name="mine:Model", api_key="hunter22")
    config = config.model_copy(update={"model": own})
    session = Session()
    with (
        patch.dict(os.environ, client_environment(folder, server) | variables, clear=True),
        (run_folder := RunFolder(config)).locked(),
        wandb_client.track(config, run_folder, session) as session.send,
    ):
        yield session
    written = (path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not any(KEY.encode() in data or b"hunter22" in data for data in written)
    assert not session.count(KEY)


def steps_on_disk(folder, kind):
    *_, path = sorted(folder.glob(f"wandb/{kind}-*/*.wandb"))
    return sum(record.HasField("history") for record in wandb_records(path))


def sync(folder, server, *arguments):
    command = [sys.executable, "-m", "wandb", "sync", *arguments]
    env = client_environment(folder, server)
    subprocess.run(command, cwd=folder, env=env, check=True, timeout=300)


def sync_as_advised(folder, server, advice):
    """Return the steps that W&B then has. A line that it had comes again, with the same `_step`."""
    sync(folder, server, *shlex.split(advice.partition("run: wandb sync")[2]))
    (run,) = server.runs.values()
    return [*{line["_step"]: line["step"] for line in map(json.loads, run.lines(HISTORY))}.values()]


def client_processes(folder):
    """Return W&B's process for the run in `folder`, and then its descendants."""
    run_id = (folder / "wandb_id").read_text().strip()
    for process in psutil.process_iter(["cmdline"]):
        command = " ".join(process.info["cmdline"] or [])
        if "wandb_process.py" in command and run_id in command:
            return [process, *process.children(recursive=True)]
    return []


def send_signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_no_line_is_lost_to_wandb_outages_at_the_start_middle_or_end(tmp_path, server):
    server.status = 503
    with tracked(tmp_path, server) as session:
        session.log(range(500))  # more than a pipe holds, so this would block if it waited for W&B
        wait_until(lambda: session.said)
        server.status = 200
        wait_until(lambda: len(server.steps) == 500)
        for status, steps in ((None, range(500, 505)), (429, range(505, 510))):
            server.status = status
            session.log(steps)
            time.sleep(1)
            server.status = 200
            wait_until(lambda last=steps[-1]: last in server.steps)
        server.status = 503
        session.log(range(510, 520))
    assert "training goes on. It is tried again" in session.said[0]
    assert session.said[1].startswith("W&B: http://127.0.0.1")
    assert server.steps == [*range(510)]
    server.status = 200
    assert sync_as_advised(tmp_path, server, session.said[-1]) == [*range(520)]


@pytest.mark.slow
def test_a_checkpoint_saved_during_a_wandb_outage_is_logged_after_it(tmp_path, server):
    with tracked(tmp_path, server, WANDB_HTTP_TIMEOUT="1") as session:
        session.log([0])
        wait_until(lambda: server.steps)
        server.status = 503
        session.send("checkpoint", {"step": 1, "uri": "s3://runs/manifest.json"})
        time.sleep(4)  # longer than the client waits for an answer
        server.status = 200
        wait_until(lambda: server.checkpoints)
    assert server.checkpoints == [1]


@pytest.mark.slow
def test_a_run_that_never_reaches_wandb_is_logged_offline(tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses connections
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with wandb_server() as server, tracked(tmp_path, server, WANDB_BASE_URL=url) as session:
            session.log(range(10))
    assert session.said[-1] == "W&B: offline, as it could not be reached"
    assert steps_on_disk(tmp_path, "offline-run") == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refusal", "variables", "words"),
    [
        (None, {"WANDB_API_KEY": "a" * 40}, ["refuses the key", "wandb login"]),
        (None, {"WANDB_API_KEY": "short"} | IN_JOB, ["refuses the key", "submit --credentials"]),
        (None, {"WANDB_API_KEY": ""} | IN_JOB, ["no key", "secret", "submit --credentials"]),
        ((403, "permission denied"), {}, ["no access to wandb.entity"]),
        ((404, "entity ads not found"), {}, ["Check wandb.entity", "entity ads not found"]),
        ((409, "duplicate entry"), IMPATIENT, ["refuses the run", "duplicate entry"]),
    ],
)
def test_a_refusal_by_wandb_is_explained_and_not_retried(
    tmp_path, server, refusal, variables, words
):
    server.refusal = refusal
    with tracked(tmp_path, server, **PATIENT | variables) as session:
        session.log(range(10))
    warning, outcome = session.said
    assert all(word in warning for word in words), warning
    assert outcome.startswith("W&B: offline") and "reached" not in outcome
    assert steps_on_disk(tmp_path, "offline-run") == 10


def test_a_setting_that_wandb_rejects_is_not_reported_as_offline(tmp_path, server):
    with tracked(tmp_path, server, WANDB_RUN_ID="a/b") as session:
        session.log(range(10))
    (warning,) = session.said
    assert "W&B is given up" in warning and "Run ID" in warning and "offline" not in warning


@pytest.mark.slow
def test_a_wandb_key_that_expires_in_mid_run_is_reported_at_once_and_loses_no_line(
    tmp_path, server
):
    with tracked(tmp_path, server, **IN_JOB, **PATIENT) as session:
        session.log([0])
        wait_until(lambda: server.steps)
        server.key = "another"
        steps = 1
        while not session.count("may have expired"):
            assert steps < 3000
            session.log([steps])
            steps += 1
            time.sleep(0.1)
    assert session.count("submit --credentials") == 1
    server.key = KEY
    assert sync_as_advised(tmp_path, server, session.said[-1]) == [*range(steps)]


@pytest.mark.slow
def test_each_resume_appends_to_the_wandb_history_whether_offline_or_online(tmp_path, server):
    def command(mode, steps):
        with tracked(tmp_path, server, WANDB_MODE=mode, **PATIENT) as session:
            session.log(steps)

    command("offline", [0, 1, 2])
    command("offline", [3, 4])
    sync(tmp_path, server, *tmp_path.glob("wandb/offline-run-*"))
    assert server.steps == [*range(5)]
    command("online", [5, 6])
    command("offline", [7])
    command("online", [8])
    sync(tmp_path, server, tmp_path / "wandb")
    assert server.steps == [*range(7), 8, 7]
    assert len(server.runs) == 1


@pytest.mark.slow
def test_a_deleted_wandb_run_is_replaced_and_resumes_log_to_the_new_one(tmp_path, server):
    with tracked(tmp_path, server) as session:
        session.log([0, 1])
        wait_until(lambda: len(server.steps) == 2)
        (first,) = server.runs
        server.deleted.add(first)
        session.log([2])
    assert session.count(f"run {first} has been deleted. Logging goes on in a new one.") == 1
    with tracked(tmp_path, server, **PATIENT) as session:
        session.log([3])
    assert not session.count("Warning")
    assert server.steps == [0, 1, 2, 3]
    assert [*server.runs] == [first, (tmp_path / "wandb_id").read_text().strip()]

    server.deleted.update(server.runs)  # this time between two commands
    with tracked(tmp_path, server) as session:
        session.log([4])
    assert session.count("Warning") == session.count("has been deleted") == 1
    assert server.steps == [4]


@pytest.mark.slow
def test_each_line_arrives_once_though_wandbs_processes_are_killed(tmp_path, server):
    with tracked(tmp_path, server, **PATIENT) as session:
        session.log([0, 1])
    with tracked(tmp_path, server, **PATIENT) as session:
        session.send("plan", {"tables": [{"name": "user"}]})
        session.log([2, 3])
        wait_until(lambda: 3 in server.steps)
        server.status = 503
        session.log([4, 5])
        client = client_processes(tmp_path)
        send_signal(client, signal.SIGTERM)  # as Slurm does
        wait_until(lambda: all(map(has_ended, client)))
        server.status = 200
        wait_until(lambda: session.count("W&B: http") == 2 and 5 in server.steps)
        send_signal(client_processes(tmp_path)[1:], signal.SIGKILL)  # only `wandb-core`
        session.log([6])
        session.send("summary", {"best_step": 3})
    assert session.count("It is started again") == 2
    assert server.steps == [0, 1, 0, *range(2, 7)]  # the client gives the plan a step of 0
    assert server.summary["best_step"] == 3
    assert [run.exit_code for run in server.runs.values()] == [0]


@pytest.mark.slow
def test_an_offline_wandb_run_is_complete_after_a_signal(tmp_path, server):
    with tracked(tmp_path, server, WANDB_MODE="offline") as session:
        session.log(range(100))
        wait_until(lambda: session.said)
        send_signal(client_processes(tmp_path), signal.SIGTERM)
        session.log(range(100, 110))
    assert len([*tmp_path.glob("wandb/offline-run-*")]) == 1
    assert steps_on_disk(tmp_path, "offline-run") == 110


def test_a_wandb_process_that_keeps_dying_is_given_up(tmp_path, server, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with tracked(tmp_path, server) as session:
        session.log(range(500))
    assert session.count("It is started again") == wandb_client.MAX_RESTARTS
    assert "W&B is given up. metrics.jsonl has all the metrics." in session.said[-1]


def test_a_full_temporary_folder_does_not_end_training():
    session = Session()
    with Path("/dev/full").open("wb") as full:
        session.send = wandb_client.MessageJournal(full.fileno(), session).append
        session.log(range(2))
    (warning,) = session.said
    assert "No space left on device. Set TMPDIR" in warning


DRIVER = """
import sys
from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.tracking.wandb_client import track
from tests.support.samples import click_config

config = click_config("x", run={"dir": sys.argv[1]})
folder = RunFolder(config)
with folder.locked(), track(config, folder, Terminal()) as send:
    for step in range(10):
        send("metrics", {"step": step})
    sys.stdin.read()
"""


@pytest.mark.slow
def test_the_last_lines_reach_wandb_after_the_driver_and_its_descendants_are_killed(
    tmp_path, server
):
    """That is what `ray job stop` does, 3 s after its SIGTERM."""
    env = client_environment(tmp_path, server) | PATIENT
    env["WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"] = "600"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started([sys.executable, "-uc", DRIVER, tmp_path], env=env, **pipes) as driver:
        assert driver.stdout.readline().startswith("W&B: http")
        client = client_processes(tmp_path)
        family = psutil.Process(driver.pid)
        send_signal([family, *family.children(recursive=True)], signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, client)))
    assert len(client) > 1
    assert server.steps == [*range(10)]
    assert [run.exit_code for run in server.runs.values()] == [1]
