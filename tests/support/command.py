"""Runs the real command, in an environment that does nothing to keep it on this machine."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import yaml

from actors.cluster.signals import ENDINGS
from launch import cli

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("SHARDLINE_DATA", ROOT / "data")).absolute()  # before a test's chdir


def environment(home, **extra):
    """A fresh home, so no W&B key, and none of the caller's Ray, W&B or network settings."""
    home.mkdir(exist_ok=True)
    dropped = ("RAY_", "WANDB_", "GLOO_", "NCCL_", "NETRC")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    modules = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return kept | {"HOME": str(home), "PATH": path, "PYTHONPATH": modules} | extra


def write_config(folder, tree):
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(tree, sort_keys=False))
    return path


def readme_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return [line.partition("#")[0].strip() for block in blocks for line in block.splitlines()]


def real_data(name):
    folder = DATA / name
    if not folder.is_dir():
        pytest.skip(f"no {name} data: set SHARDLINE_DATA to a folder that holds {name}/")
    return folder


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str
    folder: Path

    def summary(self):
        assert self.code == 0, self.stderr
        return json.loads((self.folder / "summary.json").read_text())

    def metrics(self):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def output(self):
        assert self.code == 0, self.stderr
        return self.stdout

    def refusal(self):
        """The message of a user's mistake."""
        assert self.code == 2, self.stderr
        assert "Traceback" not in self.stderr
        return self.stderr


class Running:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def wait_for_training(self):
        metrics = self.folder / "metrics.jsonl"
        wait_until(
            lambda: self.process.poll() is not None or (metrics.exists() and metrics.stat().st_size)
        )
        assert self.process.poll() is None, self.process.stderr.read()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def interrupt(self):
        """Ctrl-C goes to the whole foreground process group."""
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self):
        stdout, stderr = self.process.communicate(timeout=300)
        return Finished(self.process.returncode, stdout, stderr, self.folder)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def _hear_signals():
    """Under a shell's `&` or nohup, the tests would otherwise pass on their own deafness."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def started(command, **options):
    """Start a process in a group of its own, and end it and its descendants afterwards."""
    options["preexec_fn"] = _hear_signals
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                family = psutil.Process(process.pid).children(recursive=True)
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                for member in [process, *family]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


@contextmanager
def training(folder, config, *overrides, env=None, program=(sys.executable, "-m", "launch")):
    command = [*program, "train", str(config), "run.dir=run", *overrides]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(command, cwd=folder, env=env or environment(folder / "home"), **pipes) as process:
        yield Running(process, folder / "run")


def shardline(*arguments):
    """Run a command that starts no Ray in this process, which spares it the imports."""
    out, err, code = StringIO(), StringIO(), 0
    handlers = {number: signal.getsignal(number) for number in ENDINGS}
    argv = patch.object(sys, "argv", ["shardline", *map(str, arguments)])
    try:
        with argv, redirect_stdout(out), redirect_stderr(err), patch.dict(os.environ):
            os.environ.pop("RAY_ADDRESS", None)
            cli.main()
    except SystemExit as stop:
        code = stop.code
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return Finished(code, out.getvalue(), err.getvalue(), None)


def by_process(folder, env, *arguments):
    """Run any command to its end, in a process of its own."""
    command = [sys.executable, "-m", "launch", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(command, cwd=folder, env=env, **pipes) as process:
        streams = process.communicate(timeout=300)
    return Finished(process.returncode, *streams, None)


def train(*arguments, **options):
    with training(*arguments, **options) as running:
        return running.finish()
