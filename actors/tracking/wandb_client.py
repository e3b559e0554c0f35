"""The run's one W&B run. It has a process of its own, so that it cannot hold training up.

Messages go to a temporary file, the journal, which that process follows. If it dies, another
reads the journal again and sends what W&B lacks. Ignoring signals would not do: Slurm sends
SIGTERM to all of a job's processes, and the client's `wandb-core` always ends on it.
"""

import json
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryFile
from typing import Any

from actors.cluster.connection import in_job
from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from trainer.config import Config
from trainer.core.errors import RunError
from trainer.io.paths import absolute

# Takes the kind of a message, which is a method of `wandb_process.Tracked`, and its content.
Track = Callable[[str, Any], None]

MAX_RESTARTS = 3  # of W&B's process, in one command

_STILL_KEPT = "metrics.jsonl has all the metrics."
_LOCAL_KEY = "Run `wandb login --relogin`, or set WANDB_API_KEY."
_JOB_KEY = (
    "A job does not get your key by itself: set WANDB_API_KEY on the head node from a cluster "
    "secret, or use `shardline submit --credentials`."
)


@contextmanager
def track(config: Config, folder: RunFolder, terminal: Terminal) -> Iterator[Track]:
    mode = config.wandb.mode_in(os.environ)
    if mode == "disabled":
        yield lambda kind, content: None
        return
    run_id = folder.wandb_id()
    arguments = config.wandb.model_dump(exclude={"mode"})
    arguments["dir"] = absolute(str(config.local_dir))
    arguments["config"] = config.model_dump(mode="json")
    with TemporaryFile() as file:
        journal = Journal(file.fileno(), terminal)
        journal.append("init", arguments)
        # The pipe closes when the run ends, even by a kill. That starts the process's deadline.
        lifeline, held = os.pipe()
        supervisor = Supervisor(mode, run_id, file.fileno(), lifeline, folder, terminal)
        supervisor.start()
        try:
            yield journal.append
            journal.append("succeed", None)
        finally:
            os.close(held)
            supervisor.join()
            os.close(lifeline)


class Journal:
    """All of this command's messages to W&B, as lines of JSON."""

    def __init__(self, descriptor: int, terminal: Terminal) -> None:
        self._descriptor = descriptor
        self._terminal = terminal
        self._size = 0
        self._is_broken = False

    def append(self, kind: str, content: Any) -> None:
        line = json.dumps([kind, content]).encode() + b"\n"
        try:
            while line and not self._is_broken:
                # The file's own offset is the reader's.
                written = os.pwrite(self._descriptor, line, self._size)
                self._size += written
                line = line[written:]
        except OSError as error:
            self._is_broken = True
            self._terminal.warn(
                f"W&B gets no more, as a temporary file cannot be written: {error.strerror}. "
                f"Set TMPDIR to a folder with room. {_STILL_KEPT}"
            )


class Supervisor(threading.Thread):
    """Starts W&B's process, passes on what it says, and replaces it if it ends early."""

    def __init__(
        self,
        mode: str,
        run_id: str,
        journal: int,
        lifeline: int,
        folder: RunFolder,
        terminal: Terminal,
    ) -> None:
        super().__init__(daemon=True)
        self._folder = folder
        self._terminal = terminal
        self._offline_folders: list[str] = []
        # The fields of `wandb_process.Task`.
        self._task: dict[str, Any] = {
            "mode": mode,
            "run_id": run_id,
            "first_row": None,
            "journal": journal,
            "lifeline": lifeline,
            "key_remedy": _JOB_KEY if in_job() else _LOCAL_KEY,
            "in_job": in_job(),
        }

    def run(self) -> None:
        try:
            for restarts_left in reversed(range(MAX_RESTARTS + 1)):
                ending, cause = self._run_process()
                if ending == "finished":
                    # The last offline run has all that the cut ones have.
                    for path in self._offline_folders[:-1]:
                        shutil.rmtree(path, ignore_errors=True)
                    return
                if ending == "failed" or not restarts_left:
                    break
                if ending == "deleted":
                    self._terminal.warn(f"{cause} Logging goes on in a new one.")
                    self._task |= {"run_id": self._folder.new_wandb_id(), "first_row": None}
                else:
                    self._terminal.warn(f"{cause} It is started again, and catches up.")
        except (OSError, RunError) as error:
            cause = str(error)
        self._terminal.warn(f"W&B is given up. {_STILL_KEPT} {cause}")

    def _run_process(self) -> tuple[str, str]:
        """Return how it ended, and why."""
        # An offline run must not call out, even to report an error.
        env = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", **os.environ}
        # Run by its path, it imports neither torch nor Ray. In its own session, it gets no Ctrl-C.
        # The shell leaves it an orphan, as `ray job stop` kills all of the driver's descendants.
        script = str(Path(__file__).with_name("wandb_process.py"))
        command = ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-P", script]
        ending = "died", "W&B's process has died."
        with Popen(
            [*command, json.dumps(self._task)],
            stdout=PIPE,
            stderr=DEVNULL,
            env=env,
            pass_fds=(self._task["journal"], self._task["lifeline"]),
            start_new_session=True,
        ) as shell:
            shell.wait()
            assert shell.stdout
            for kind, content in map(json.loads, shell.stdout):
                if kind == "say":
                    self._terminal.say(content)
                elif kind == "warn":
                    self._terminal.warn(content)
                elif kind == "online":
                    self._task["first_row"] = content
                elif kind == "offline":
                    self._task["mode"] = "offline"
                    self._offline_folders.append(content)
                else:
                    ending = kind, content
        return ending
