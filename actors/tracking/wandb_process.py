"""The process that sends a run's messages to W&B, and keeps trying through any outage.

`wandb_client.py` runs this file as a script, and writes the journal of messages that it follows. It
reports back on standard output, with a line of JSON for each event. The last event says how it
ended: "finished"; "failed", for good; "died", if a new process may succeed; or "deleted", if the
run was deleted on the server.
"""

import json
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

import psutil
import wandb
from wandb.errors import AuthenticationError, CommError, UsageError
from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

# How long to wait for an answer at the start, between two tries, and for the last uploads.
TIMEOUT_SECONDS = float(os.environ.get("WANDB_INIT_TIMEOUT") or 20)
DEADLINE_SECONDS = 2 * TIMEOUT_SECONDS + 30  # to exit, once the training run has ended
# The client would wait up to a minute between tries, and so sleep through the last uploads.
RETRY_SECONDS = min(TIMEOUT_SECONDS / 4, 5)
FLUSH_SECONDS = 3  # after SIGTERM

# The client raises one class for most failures. It retries transient ones until its time is up, so
# only a timeout means an outage. But it also retries HTTP 409, which is permanent.
_OUTAGE = re.compile(r"deadline exceeded|timed out|giving up after", re.IGNORECASE)
_REFUSAL = re.compile(r"HTTP 4(?!08|29)\d\d")
_DELETED = re.compile("previously created and deleted")
_BAD_KEY = re.compile(r"(HTTP|error|upload:) 40[13]|not logged in|permission denied", re.IGNORECASE)
# After this line in its log, the client uploads no more of the run, yet raises nothing.
_UPLOAD_STOPPED = re.compile(r"filestream: fatal error: (?:filestream: )?(.*?)(?: url=|\"})")

_EVENTS = os.dup(1)  # a descriptor that the client's own processes do not inherit


@dataclass(frozen=True)
class WandbTask:
    """What the driver asks of this process."""

    mode: str
    run_id: str
    first_row: int | None  # where the journal begins in W&B's history, if an earlier process knew
    journal: int  # a file descriptor
    end_pipe: int  # the descriptor of a pipe, which closes when the journal is complete
    key_remedy: str  # what to tell the user if the API key is missing or refused
    in_job: bool


class ArtifactLogger(threading.Thread):
    """Logs checkpoints as artifacts, on its own thread.

    Each one waits for the server, so during an outage it would otherwise hold up the metrics.
    """

    def __init__(self, run: wandb.Run) -> None:
        super().__init__(daemon=True)
        self._run = run
        self.waiting = SimpleQueue[dict[str, Any] | None]()

    def run(self) -> None:
        try:
            for checkpoint in iter(self.waiting.get, None):
                while not self._try_to_log(checkpoint):
                    time.sleep(RETRY_SECONDS)
        except Exception as error:
            _emit("warn", f"W&B gets no more references to checkpoints: {_brief(error)}")

    def finish(self) -> None:
        self.waiting.put(None)
        self.join(None if self._run.offline else TIMEOUT_SECONDS / 2)
        if self.is_alive():
            _emit("warn", "W&B has not taken the references to the last checkpoints.")

    def _try_to_log(self, checkpoint: dict[str, Any]) -> bool:
        """Log a reference to the checkpoint. Return False if it should be tried again."""
        artifact = wandb.Artifact(f"checkpoint-{self._run.id}", "checkpoint", metadata=checkpoint)
        # `add_reference` would need boto3, or the file itself, which may be pruned by now.
        uri = checkpoint["uri"]
        entry = ArtifactManifestEntry(path="manifest.json", ref=uri, digest=uri)
        artifact.manifest.add_entry(entry)
        try:
            self._run.log_artifact(artifact, aliases=["latest", f"step-{checkpoint['step']}"])
        except CommError:  # an outage, or a key that is refused for now
            return False
        return True


class Tracked:
    """A W&B run, with a method for each kind of message in the journal.

    It skips the first `delivered` rows, which an earlier process has sent.
    """

    def __init__(self, run: wandb.Run, delivered: int) -> None:
        self._run = run
        self._to_skip = delivered
        self.exit_code = 1
        self.artifacts = ArtifactLogger(run)
        self.artifacts.start()
        # W&B's own step cannot take two lines for one step, nor go back.
        run.define_metric("*", step_metric="step")

    def metrics(self, line: dict[str, Any]) -> None:
        if self._to_skip:
            self._to_skip -= 1
        else:
            self._run.log(line)

    def plan(self, tables: dict[str, list[dict[str, str]]]) -> None:
        for name, rows in tables.items():
            table = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
            self.metrics({f"plan/{name}": table})

    def checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self._to_skip:
            self.artifacts.waiting.put(checkpoint)

    def summary(self, metrics: dict[str, Any]) -> None:
        self._run.summary.update(metrics)

    def succeed(self, _: None) -> None:
        self.exit_code = 0


class UploadWatch:
    """Reads the client's log, to learn whether W&B has refused an upload in mid-run."""

    def __init__(self, run: wandb.Run, task: WandbTask) -> None:
        self._log = Path(run.settings.log_internal)
        self._position = 0
        self._task = task
        self.is_key_refused = False

    def check(self) -> None:
        new_lines = self._read_new_lines()
        _exit_if_deleted(new_lines, self._task)
        stopped = _UPLOAD_STOPPED.search(new_lines)
        if not stopped or "context canceled" in stopped[1]:  # by the timeout of `finish`
            return
        if not _BAD_KEY.search(stopped[1]):
            _exit("died", f"W&B's client has stopped: {_brief(stopped[1])}.")
        self.is_key_refused = True
        _emit(
            "warn",
            "W&B no longer takes the key, which may have expired. Training goes on, and the rest "
            f"is logged to disk. {self._task.key_remedy}",
        )

    def _read_new_lines(self) -> str:
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(self._position)
            lines, newline, _ = log.read().rpartition(b"\n")
            self._position += len(lines + newline)
            return lines.decode(errors="replace")
        return ""


def main(task: WandbTask) -> None:
    signal.signal(signal.SIGTERM, _on_sigterm)
    ended = threading.Event()
    threading.Thread(target=_enforce_deadline, args=(task.end_pipe, ended), daemon=True).start()
    messages = _follow_journal(task.journal, ended)
    _, arguments = next(messages)
    run = _start_run(task, arguments, ended)
    finished = threading.Event()
    threading.Thread(target=_watch_core, args=(finished,), daemon=True).start()

    tracked = Tracked(run, _report_destination(run, task.first_row))
    uploads = UploadWatch(run, task)
    failed = set()
    for kind, content in messages:
        try:
            getattr(tracked, kind)(content)
        except Exception as error:
            if kind not in failed:
                _emit("warn", f"W&B did not take the {kind}: {_brief(error)}")
            failed.add(kind)
        uploads.check()
    tracked.artifacts.finish()
    _finish_run(run, tracked.exit_code, uploads)
    finished.set()
    _emit("finished", "")
    wandb.teardown()


def _finish_run(run: wandb.Run, exit_code: int, uploads: UploadWatch) -> None:
    sync = f"wandb sync --no-skip-online {shlex.quote(run.settings.sync_dir)}"
    try:
        run.finish(exit_code)
    except TimeoutError:
        uploads.check()
        _emit("warn", f"W&B does not answer. For the rest, run: {sync}")
        _exit("finished", "")
    uploads.check()
    if uploads.is_key_refused:
        _emit("warn", f"W&B lacks the rest. With a valid key, run: {sync}")


def _start_run(task: WandbTask, arguments: dict[str, Any], ended: threading.Event) -> wandb.Run:
    """Start the run online, retrying while W&B is unreachable and the messages wait.

    Fall back to an offline run if there is no key, if W&B refuses, or if training ends first.
    """
    arguments |= {
        "id": task.run_id,
        "settings": _settings(),
        "resume": "allow",  # offline, this makes a later sync append to the history
        "allow_val_change": True,  # a resumed run may have more epochs, or other workers
    }
    reason = ""
    while task.mode == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                run = wandb.init(mode="online", **arguments)
                _emit("say", f"W&B: {run.url}")
                return run
            if task.in_job:
                _emit("warn", f"This job has no key for W&B. {task.key_remedy}")
            reason = ", as there is no key"
            break
        except (CommError, AuthenticationError) as error:
            cause = _brief(error)
            _exit_if_deleted(cause, task)
            wandb.teardown()
            if _REFUSAL.search(cause) or not _OUTAGE.search(cause):
                _emit("warn", _explain_refusal(error, task.key_remedy))
                reason = ", as it has refused the run"
                break
            if not reason:
                _emit("warn", f"W&B has failed, and training goes on. It is tried again. {cause}")
            reason = ", as it could not be reached"
            if ended.wait(TIMEOUT_SECONDS):
                break
    run = wandb.init(mode="offline", **arguments)
    _emit("say", f"W&B: offline{reason}")
    return run


def _settings() -> wandb.Settings:
    tries = int(7 * 24 * 3600 / RETRY_SECONDS)
    return wandb.Settings(
        console="off",
        symlink=False,  # `latest-run` and `debug.log` would replace those of the user's other runs
        init_timeout=TIMEOUT_SECONDS,
        finish_timeout=TIMEOUT_SECONDS,
        finish_timeout_raises=True,
        stop_fn=lambda: _emit("warn", "W&B's stop button does not stop training."),
        x_file_stream_retry_wait_max_seconds=RETRY_SECONDS,
        x_file_stream_retry_max=tries,
        x_graphql_retry_wait_max_seconds=RETRY_SECONDS,
        x_graphql_retry_max=tries,
    )


def _explain_refusal(error: Exception, key_remedy: str) -> str:
    if isinstance(error, AuthenticationError) or _BAD_KEY.search(str(error)):
        return (
            "W&B refuses the key. It may be wrong, have expired, or give no access to wandb.entity "
            f"and wandb.project. {key_remedy} W&B says: {_brief(error)}"
        )
    return (
        "W&B refuses the run. Check wandb.entity, wandb.project and the WANDB_ variables. "
        f"W&B says: {_brief(error)}"
    )


def _report_destination(run: wandb.Run, first_row: int | None) -> int:
    """Tell the driver where the rows go. Return how many of the journal's are already there."""
    if run.offline:
        _emit("offline", run.settings.sync_dir)
        return 0
    # `run.step` is 0 in a resumed run, until something has been logged.
    rows = json.loads(Path(f"{run.settings.sync_file}.syncstate").read_text())["starting_step"]
    if first_row is None:
        _emit("online", rows)
        return 0
    return max(rows - first_row, 0)


def _follow_journal(descriptor: int, ended: threading.Event) -> Iterator[list[Any]]:
    """Yield each message as it is appended, until the training run has ended."""
    with open(descriptor, "rb") as journal:
        journal.seek(0)
        line = b""
        while True:
            is_complete = ended.is_set()
            line += journal.readline()
            if line.endswith(b"\n"):
                yield json.loads(line)
                line = b""
            elif is_complete:
                return
            else:
                ended.wait(0.1)


def _enforce_deadline(end_pipe: int, ended: threading.Event) -> None:
    """Set `ended` when the driver closes the pipe, and exit if the uploads then take too long."""
    os.read(end_pipe, 1)
    ended.set()
    time.sleep(DEADLINE_SECONDS)
    _exit("failed", "It does not answer.")


def _watch_core(finished: threading.Event) -> None:
    """Exit if `wandb-core` dies, as the client would then silently drop all that it is given."""
    with suppress(StopIteration, ChildProcessError):  # it is gone, and has been waited for
        core = next(child for child in psutil.Process().children() if child.name() == "wandb-core")
        os.waitid(os.P_PID, core.pid, os.WEXITED | os.WNOWAIT)
        if not finished.is_set():
            _exit("died", "W&B's process has died.")


def _on_sigterm(number: int, frame: object) -> None:
    """Give `wandb-core` a moment to flush, then kill it and exit.

    It has likely got the signal too, but in an outage it would outlive this process.
    """
    _, left = psutil.wait_procs(psutil.Process().children(), timeout=FLUSH_SECONDS)
    for child in left:
        child.kill()
    _exit("died", "W&B's process has got SIGTERM.")


def _exit_if_deleted(errors: str, task: WandbTask) -> None:
    if _DELETED.search(errors):
        _exit("deleted", f"W&B's run {task.run_id} has been deleted.")


def _brief(error: Exception | str) -> str:
    return " ".join(str(error).partition("Consider increasing")[0].split())[:300]


def _emit(kind: str, content: Any) -> None:
    """Send an event to the driver."""
    with suppress(BrokenPipeError):  # the driver has been killed
        os.write(_EVENTS, json.dumps([kind, content]).encode() + b"\n")


def _exit(ending: str, cause: str) -> NoReturn:
    """Report the ending and exit at once, as W&B's exit handler would wait for its uploads.

    `wandb-core` ends when its parent has.
    """
    _emit(ending, cause)
    os._exit(1)


if __name__ == "__main__":
    os.dup2(2, 1)  # keeps whatever the client prints out of the events
    try:
        main(WandbTask(**json.loads(sys.argv[1])))
    except (UsageError, ValueError) as error:
        _exit("failed", f"Check the WANDB_ variables. {_brief(error)}")
    except Exception as error:
        _exit("died", f"W&B's process has failed: {_brief(error)}.")
