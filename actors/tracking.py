"""The run's one W&B run. It has a process of its own, so that it cannot hold training up."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from actors.run_folder import RunFolder, wandb_mode
from actors.terminal import Terminal
from trainer.config import Config
from trainer.data.files import absolute

# Takes the kind of a message, which is a method of `wandb_process.Tracked`, and its content.
Track = Callable[[str, Any], None]


@contextmanager
def track(config: Config, folder: RunFolder, terminal: Terminal) -> Iterator[Track]:
    mode = wandb_mode(config)
    if mode == "disabled":
        yield lambda kind, content: None
        return
    # An offline run must not call out, even to report an error.
    env = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", **os.environ}
    # Run by its path, it imports neither torch nor Ray. In its own session, it gets no Ctrl-C.
    command = [sys.executable, "-P", str(Path(__file__).with_name("wandb_process.py"))]
    process = Popen(
        command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, start_new_session=True
    )
    waiting = SimpleQueue[bytes]()

    def write() -> None:
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            for message in iter(waiting.get, b""):
                process.stdin.write(message)
                process.stdin.flush()

    def relay() -> None:
        assert process.stdout
        for line in process.stdout:
            if line == b"\n":  # it gives up, and has said why
                return
            terminal.say(line.decode(errors="replace").rstrip())
        if process.wait():
            terminal.warn("W&B's process has died. metrics.jsonl has all the metrics.")

    def send(kind: str, content: Any) -> None:
        if process.poll() is None:
            waiting.put(json.dumps([kind, content]).encode() + b"\n")

    threads = [threading.Thread(target=work, daemon=True) for work in (write, relay)]
    for thread in threads:
        thread.start()
    where = {"id": folder.wandb_id(), "dir": absolute(str(config.local_dir))}
    send(
        mode,
        config.wandb.model_dump(exclude={"mode"})
        | where
        | {"config": config.model_dump(mode="json")},
    )
    try:
        yield send
        send("succeed", None)
    finally:
        waiting.put(b"")
        process.wait()  # it keeps a deadline of its own
        threads[1].join(1)
