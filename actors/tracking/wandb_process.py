"""Takes the messages of `tracking`'s journal to W&B, through any outage.

It reports to the driver on standard output, a line of JSON for each event. The last one says how
it has ended: "finished", "failed" for good, "died" if another may do better, or "deleted".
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

# For an answer at the start, between two tries, and for the last uploads.
PATIENCE = float(os.environ.get("WANDB_INIT_TIMEOUT") or 20)
LAST_SECONDS = 2 * PATIENCE + 30  # after the run has ended
# The client would wait up to a minute between tries, and so sleep through the last uploads.
RETRY_SECONDS = min(PATIENCE / 4, 5)
FLUSH_SECONDS = 3  # after SIGTERM

# The client raises one class for most failures. It retries what may pass until its time is up, so
# only a timeout is an outage. It also retries HTTP 409, which does not pass.
_OUTAGE = re.compile(r"deadline exceeded|timed out|giving up after", re.IGNORECASE)
_REFUSAL = re.compile(r"HTTP 4(?!08|29)\d\d")
_DELETED = re.compile("previously created and deleted")
_BAD_KEY = re.compile(r"(HTTP|error|upload:) 40[13]|not logged in|permission denied", re.IGNORECASE)
# After this line in its log, the client uploads no more of the run, yet raises nothing.
_UPLOAD_STOPPED = re.compile(r"filestream: fatal error: (?:filestream: )?(.*?)(?: url=|\"})")

_EVENTS = os.dup(1)  # a descriptor that the client's own processes do not inherit


@dataclass(frozen=True)
class Task:
    """What the driver asks of this process."""

    mode: str
    run_id: str
    first_row: int | None  # where the journal begins in W&B's history, if an earlier process knew
    journal: int  # a file descriptor
    lifeline: int  # that of a pipe, which closes when the journal is complete
    key_remedy: str
    in_job: bool


class Artifacts(threading.Thread):
    """Logs the checkpoints. Each waits for the server, so an outage would hold up the rows."""

    def __init__(self, run: wandb.Run) -> None:
        super().__init__(daemon=True)
        self._run = run
        self.waiting = SimpleQueue[dict[str, Any] | None]()

    def run(self) -> None:
        try:
            for saved in iter(self.waiting.get, None):
                while not self._try_to_log(saved):
                    time.sleep(RETRY_SECONDS)
        except Exception as error:
            _tell("warn", f"W&B gets no more references to checkpoints: {_brief(error)}")

    def finish(self) -> None:
        self.waiting.put(None)
        self.join(None if self._run.offline else PATIENCE / 2)
        if self.is_alive():
            _tell("warn", "W&B has not taken the references to the last checkpoints.")

    def _try_to_log(self, saved: dict[str, Any]) -> bool:
        """Only a reference goes up. `add_reference` would need boto3, or the file to be there."""
        artifact = wandb.Artifact(f"checkpoint-{self._run.id}", "checkpoint", metadata=saved)
        entry = ArtifactManifestEntry(path="manifest.json", ref=saved["uri"], digest=saved["uri"])
        artifact.manifest.add_entry(entry)
        try:
            self._run.log_artifact(artifact, aliases=["latest", f"step-{saved['step']}"])
        except CommError:  # an outage, or a key that is refused for now
            return False
        return True


class Tracked:
    """A W&B run, with a method for each kind of message. It skips the rows already `delivered`."""

    def __init__(self, run: wandb.Run, delivered: int) -> None:
        self._run = run
        self._to_skip = delivered
        self.exit_code = 1
        self.artifacts = Artifacts(run)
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

    def checkpoint(self, saved: dict[str, Any]) -> None:
        if not self._to_skip:
            self.artifacts.waiting.put(saved)

    def summary(self, metrics: dict[str, Any]) -> None:
        self._run.summary.update(metrics)

    def succeed(self, _: None) -> None:
        self.exit_code = 0


class UploadWatch:
    """Reads the client's log, to learn whether W&B has refused an upload in mid-run."""

    def __init__(self, run: wandb.Run, task: Task) -> None:
        self._log = Path(run.settings.log_internal)
        self._position = 0
        self._task = task
        self.is_key_refused = False

    def check(self) -> None:
        news = self._read_on()
        _end_if_deleted(news, self._task)
        stopped = _UPLOAD_STOPPED.search(news)
        if not stopped or "context canceled" in stopped[1]:  # by the timeout of `finish`
            return
        if not _BAD_KEY.search(stopped[1]):
            _end("died", f"W&B's client has stopped: {_brief(stopped[1])}.")
        self.is_key_refused = True
        _tell(
            "warn",
            "W&B no longer takes the key, which may have expired. Training goes on, and the rest "
            f"is logged to disk. {self._task.key_remedy}",
        )

    def _read_on(self) -> str:
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(self._position)
            lines, newline, _ = log.read().rpartition(b"\n")
            self._position += len(lines + newline)
            return lines.decode(errors="replace")
        return ""


def main(task: Task) -> None:
    signal.signal(signal.SIGTERM, _on_sigterm)
    ended = threading.Event()
    threading.Thread(target=_keep_deadline, args=(task.lifeline, ended), daemon=True).start()
    messages = _follow(task.journal, ended)
    _, arguments = next(messages)
    run = _start(task, arguments, ended)
    finished = threading.Event()
    threading.Thread(target=_watch_core, args=(finished,), daemon=True).start()

    tracked = Tracked(run, _announce(run, task.first_row))
    uploads = UploadWatch(run, task)
    failed = set()
    for kind, content in messages:
        try:
            getattr(tracked, kind)(content)
        except Exception as error:
            if kind not in failed:
                _tell("warn", f"W&B did not take the {kind}: {_brief(error)}")
            failed.add(kind)
        uploads.check()
    tracked.artifacts.finish()
    _finish(run, tracked.exit_code, uploads)
    finished.set()
    _tell("finished", "")
    wandb.teardown()


def _finish(run: wandb.Run, exit_code: int, uploads: UploadWatch) -> None:
    sync = f"wandb sync --no-skip-online {shlex.quote(run.settings.sync_dir)}"
    try:
        run.finish(exit_code)
    except TimeoutError:
        uploads.check()
        _tell("warn", f"W&B does not answer. For the rest, run: {sync}")
        _end("finished", "")
    uploads.check()
    if uploads.is_key_refused:
        _tell("warn", f"W&B lacks the rest. With a valid key, run: {sync}")


def _start(task: Task, arguments: dict[str, Any], ended: threading.Event) -> wandb.Run:
    """While W&B cannot be reached, messages wait. If it never can, they go to an offline run."""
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
                _tell("say", f"W&B: {run.url}")
                return run
            if task.in_job:
                _tell("warn", f"This job has no key for W&B. {task.key_remedy}")
            reason = ", as there is no key"
            break
        except (CommError, AuthenticationError) as error:
            cause = _brief(error)
            _end_if_deleted(cause, task)
            wandb.teardown()
            if _REFUSAL.search(cause) or not _OUTAGE.search(cause):
                _tell("warn", _refusal(error, task.key_remedy))
                reason = ", as it has refused the run"
                break
            if not reason:
                _tell("warn", f"W&B has failed, and training goes on. It is tried again. {cause}")
            reason = ", as it could not be reached"
            if ended.wait(PATIENCE):
                break
    run = wandb.init(mode="offline", **arguments)
    _tell("say", f"W&B: offline{reason}")
    return run


def _settings() -> wandb.Settings:
    tries = int(7 * 24 * 3600 / RETRY_SECONDS)
    return wandb.Settings(
        console="off",
        symlink=False,  # `latest-run` and `debug.log` would replace those of the user's other runs
        init_timeout=PATIENCE,
        finish_timeout=PATIENCE,
        finish_timeout_raises=True,
        stop_fn=lambda: _tell("warn", "W&B's stop button does not stop training."),
        x_file_stream_retry_wait_max_seconds=RETRY_SECONDS,
        x_file_stream_retry_max=tries,
        x_graphql_retry_wait_max_seconds=RETRY_SECONDS,
        x_graphql_retry_max=tries,
    )


def _refusal(error: Exception, key_remedy: str) -> str:
    if isinstance(error, AuthenticationError) or _BAD_KEY.search(str(error)):
        return (
            "W&B refuses the key. It may be wrong, have expired, or give no access to wandb.entity "
            f"and wandb.project. {key_remedy} W&B says: {_brief(error)}"
        )
    return (
        "W&B refuses the run. Check wandb.entity, wandb.project and the WANDB_ variables. "
        f"W&B says: {_brief(error)}"
    )


def _announce(run: wandb.Run, first_row: int | None) -> int:
    """Tell the driver where the rows go. Return how many of the journal's are already there."""
    if run.offline:
        _tell("offline", run.settings.sync_dir)
        return 0
    # `run.step` is 0 in a resumed run, until something has been logged.
    rows = json.loads(Path(f"{run.settings.sync_file}.syncstate").read_text())["starting_step"]
    if first_row is None:
        _tell("online", rows)
        return 0
    return max(rows - first_row, 0)


def _follow(descriptor: int, ended: threading.Event) -> Iterator[list[Any]]:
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


def _keep_deadline(lifeline: int, ended: threading.Event) -> None:
    os.read(lifeline, 1)
    ended.set()
    time.sleep(LAST_SECONDS)
    _end("failed", "It does not answer.")


def _watch_core(finished: threading.Event) -> None:
    """Without its `wandb-core`, the client drops all that it is given."""
    with suppress(StopIteration, ChildProcessError):  # it is gone, and has been waited for
        core = next(child for child in psutil.Process().children() if child.name() == "wandb-core")
        os.waitid(os.P_PID, core.pid, os.WEXITED | os.WNOWAIT)
        if not finished.is_set():
            _end("died", "W&B's process has died.")


def _on_sigterm(number: int, frame: object) -> None:
    """`wandb-core` has likely got it too. In an outage, it would then outlive this process."""
    _, left = psutil.wait_procs(psutil.Process().children(), timeout=FLUSH_SECONDS)
    for child in left:
        child.kill()
    _end("died", "W&B's process has got SIGTERM.")


def _end_if_deleted(errors: str, task: Task) -> None:
    if _DELETED.search(errors):
        _end("deleted", f"W&B's run {task.run_id} has been deleted.")


def _brief(error: Exception | str) -> str:
    return " ".join(str(error).partition("Consider increasing")[0].split())[:300]


def _tell(kind: str, content: Any) -> None:
    with suppress(BrokenPipeError):  # the driver has been killed
        os.write(_EVENTS, json.dumps([kind, content]).encode() + b"\n")


def _end(ending: str, cause: str) -> NoReturn:
    """W&B's own exit would wait for its uploads. `wandb-core` ends when its parent has."""
    _tell(ending, cause)
    os._exit(1)


if __name__ == "__main__":
    os.dup2(2, 1)
    try:
        main(Task(**json.loads(sys.argv[1])))
    except (UsageError, ValueError) as error:
        _end("failed", f"Check the WANDB_ variables. {_brief(error)}")
    except Exception as error:
        _end("died", f"W&B's process has failed: {_brief(error)}.")
