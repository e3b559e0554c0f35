"""Takes a run's messages from standard input to W&B, through any outage.

The first message has the mode and the arguments of `wandb.init`.
"""

import json
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import wandb
from wandb.errors import CommError
from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

# For an answer at the start, between two tries, and for the last uploads.
PATIENCE = float(os.environ.get("WANDB_INIT_TIMEOUT") or 20)
LAST_SECONDS = 2 * PATIENCE + 30  # after the run has ended

_REFUSAL = re.compile(r"error 40[0-4]")  # W&B raises the same class for these as for an outage


class Tracked:
    """A W&B run, with a method for each kind of message."""

    def __init__(self, run: wandb.Run) -> None:
        self._run, self.exit_code = run, 1
        # W&B's own step cannot take two lines for one step, nor go back.
        run.define_metric("*", step_metric="step")

    def metrics(self, line: dict[str, Any]) -> None:
        self._run.log(line)

    def plan(self, tables: dict[str, list[dict[str, str]]]) -> None:
        for name, rows in tables.items():
            table = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
            self._run.log({f"plan/{name}": table})

    def checkpoint(self, saved: dict[str, Any]) -> None:
        """Only a reference goes up. `add_reference` would need boto3, or the file to be there."""
        artifact = wandb.Artifact(f"checkpoint-{self._run.id}", "checkpoint", metadata=saved)
        entry = ArtifactManifestEntry(path="manifest.json", ref=saved["uri"], digest=saved["uri"])
        artifact.manifest.add_entry(entry)
        self._run.log_artifact(artifact, aliases=["latest", f"step-{saved['step']}"])

    def summary(self, metrics: dict[str, Any]) -> None:
        self._run.summary.update(metrics)

    def succeed(self, _: None) -> None:
        self.exit_code = 0


def main() -> None:
    ended = threading.Event()
    messages = _read_ahead(ended)
    mode, arguments = next(messages)
    run = _start(mode, arguments, ended)
    tracked, failed = Tracked(run), set()
    for kind, content in messages:
        try:
            getattr(tracked, kind)(content)
        except Exception as error:
            if kind not in failed:
                _say(f"Warning: W&B did not take the {kind}: {error!s:.300}")
            failed.add(kind)
    try:
        run.finish(tracked.exit_code)
    except TimeoutError:
        _say(f"Warning: W&B does not answer. For the rest, run: wandb sync {run.settings.sync_dir}")
        _end()
    wandb.teardown()


def _start(mode: str, arguments: dict[str, Any], ended: threading.Event) -> wandb.Run:
    """While W&B cannot be reached, messages wait. If it never can, they go to an offline run."""
    settings = wandb.Settings(
        console="off",
        symlink=False,  # `latest-run` and `debug.log` would replace those of the user's other runs
        init_timeout=PATIENCE,
        finish_timeout=PATIENCE,
        finish_timeout_raises=True,
    )
    # A resumed run may have more epochs, or other workers.
    arguments |= {"settings": settings, "allow_val_change": True}
    reason = ""
    while mode == "online":
        try:
            if not wandb.login(prompt=False, verify=False):
                reason = ", as there is no key"
                break
            run = wandb.init(mode="online", resume="allow", **arguments)
            _say(f"W&B: {run.url}")
            return run
        except (wandb.Error, ValueError) as error:
            is_outage = isinstance(error, CommError) and not _REFUSAL.search(str(error))
            if not reason:
                plan = "It is tried again." if is_outage else "The run is logged offline."
                _say(f"Warning: W&B has failed, and training goes on. {plan} {error!s:.300}")
            reason = ", as it could not be reached" if is_outage else ", as it has refused the run"
            wandb.teardown()
            if not is_outage or ended.wait(PATIENCE):
                break
    run = wandb.init(mode="offline", **arguments)
    _say(f"W&B: offline{reason}")
    return run


def _read_ahead(ended: threading.Event) -> Iterator[list[Any]]:
    """The input also ends when the driver is killed. From then on, there is a deadline."""
    waiting = SimpleQueue[bytes]()

    def read() -> None:
        for line in sys.stdin.buffer:
            waiting.put(line if line.endswith(b"\n") else b"")
        waiting.put(b"")
        ended.set()
        threading.Event().wait(LAST_SECONDS)
        _say("Warning: W&B does not answer, and is given up. metrics.jsonl has all the metrics.")
        _end()

    threading.Thread(target=read, daemon=True).start()
    return map(json.loads, iter(waiting.get, b""))


def _say(text: str) -> None:
    with suppress(BrokenPipeError):
        os.write(1, (" ".join(text.split()) + "\n").encode())


def _end() -> None:
    """W&B's own exit would wait for its uploads. The empty line tells this from a kill."""
    _say("")
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        _say(f"Warning: W&B has failed. metrics.jsonl has all the metrics. {error!s:.300}")
        _end()
