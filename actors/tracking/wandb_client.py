"""The driver's side of W&B logging.

W&B's client runs in a separate process, `wandb_process.py`, so that it cannot hold up training. The
driver appends messages to a temporary file, the journal, which that process follows. If the process
dies, a new one reads the journal again and sends what W&B lacks. Ignoring signals would not be
enough: Slurm sends SIGTERM to all of a job's processes, and `wandb-core` always exits on it.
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
from trainer.io.masking import mask_config
from trainer.io.paths import absolute

# Takes the kind of a message, which is a method of `wandb_process.Tracked`, and its content.
Track = Callable[[str, Any], None]

MAX_RESTARTS = 3  # of W&B's process, in one command

_METRICS_ARE_KEPT = "metrics.jsonl has all the metrics."
_LOCAL_KEY_REMEDY = "Run `wandb login --relogin`, or set WANDB_API_KEY."
_JOB_KEY_REMEDY = (
    "A job does not get your key by itself: set WANDB_API_KEY on the head node from a cluster "
    "secret, or use `shardline submit --credentials`."
)


@contextmanager
def track(config: Config, folder: RunFolder, terminal: Terminal) -> Iterator[Track]:
    """Start or resume the W&B run, and yield a function that sends it a message.

    Leaving the block waits for the last uploads. Leaving it by an exception marks the run as
    failed.
    """
    mode = config.wandb.mode_in(os.environ)
    if mode == "disabled":
        yield lambda kind, content: None
        return
    run_id = folder.wandb_id()
    arguments = config.wandb.model_dump(exclude={"mode"})
    arguments["tags"] = config.wandb.tags or None  # an empty list would override WANDB_TAGS
    arguments["dir"] = absolute(str(config.local_dir))
    arguments["config"] = mask_config(config.model_dump(mode="json"))
    with TemporaryFile() as file:
        journal = MessageJournal(file.fileno(), terminal)
        journal.append("init", arguments)
        # The pipe closes when the run ends, even by a kill. That starts the process's deadline.
        end_pipe, end_pipe_writer = os.pipe()
        supervisor = Supervisor(mode, run_id, file.fileno(), end_pipe, folder, terminal)
        supervisor.start()
        try:
            yield journal.append
            journal.append("succeed", None)
        finally:
            os.close(end_pipe_writer)
            supervisor.join()
            os.close(end_pipe)


class MessageJournal:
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
                # `pwrite` leaves the file's offset alone, which the reading process shares.
                written = os.pwrite(self._descriptor, line, self._size)
                self._size += written
                line = line[written:]
        except OSError as error:
            self._is_broken = True
            self._terminal.warn(
                f"W&B gets no more, as a temporary file cannot be written: {error.strerror}. "
                f"Set TMPDIR to a folder with room. {_METRICS_ARE_KEPT}"
            )


class Supervisor(threading.Thread):
    """Starts W&B's process, prints what it reports, and replaces it if it ends early."""

    def __init__(
        self,
        mode: str,
        run_id: str,
        journal: int,
        end_pipe: int,
        folder: RunFolder,
        terminal: Terminal,
    ) -> None:
        super().__init__(daemon=True)
        self._folder = folder
        self._terminal = terminal
        self._offline_folders: list[str] = []
        # The fields of `wandb_process.WandbTask`.
        self._task: dict[str, Any] = {
            "mode": mode,
            "run_id": run_id,
            "first_row": None,
            "journal": journal,
            "end_pipe": end_pipe,
            "key_remedy": _JOB_KEY_REMEDY if in_job() else _LOCAL_KEY_REMEDY,
            "in_job": in_job(),
        }

    def run(self) -> None:
        try:
            for restarts_left in reversed(range(MAX_RESTARTS + 1)):
                ending, cause = self._run_process()
                if ending == "finished":
                    # The last offline run has replayed everything in the interrupted ones.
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
        self._terminal.warn(f"W&B is given up. {_METRICS_ARE_KEPT} {cause}")

    def _run_process(self) -> tuple[str, str]:
        """Run W&B's process to its end. Return the last event's kind, and its cause."""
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
            pass_fds=(self._task["journal"], self._task["end_pipe"]),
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
