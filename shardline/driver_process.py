"""The caller's handle on the process that drives its runs, which is `actors/train/service.py`.

After a run, the process waits with its cluster for the next one. Its workers inherit its folder,
environment and import path, so it is replaced when one of the caller's has changed.
"""

import atexit
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, Popen
from tempfile import TemporaryFile
from typing import Any, Self

from trainer.core import errors
from trainer.core.environment import ARROW, unless_set
from trainer.core.sections.cluster import ClusterConfig
from trainer.io.channel import Channel
from trainer.io.masking import mask_credentials

LOG_LINES = 20  # of a process that has died, in the error

# These tie a process to the caller's own W&B run, sweep or service.
_WANDB_SESSION = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_")
# These tie a process to the Ray worker that it is in, such as a trial of Tune.
_RAY_SESSION = ("RAY_JOB_ID", "RAY_RAYLET_PID")
_PROGRAM = "import sys; from actors.train.service import main; main(int(sys.argv[1]))"

# Takes the kind and the content of each message that comes before a request's answer.
OnEvent = Callable[[str, Any], None]


@dataclass(frozen=True)
class Setting:
    """All that is fixed when a driver's process and its cluster start."""

    folder: Path
    environment: dict[str, str]
    cluster: dict[str, Any]

    @classmethod
    def now(cls, cluster: ClusterConfig) -> Self:
        dropped = ("WANDB_", *_RAY_SESSION)  # each run is sent its own `wandb_variables`
        environment = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        # The working directory is left out, as loading a user's own model adds it to the path.
        ours = Path(__file__).parents[1]
        path = [Path(entry).absolute() for entry in [*sys.path, str(ours)]]
        folders = dict.fromkeys(str(x) for x in path if x == ours or x != Path.cwd())
        environment["PYTHONPATH"] = os.pathsep.join(folders)
        sizes = {"address", "device", "workers", "min_workers", "readers"}
        return cls(Path.cwd(), environment | unless_set(ARROW), cluster.model_dump(include=sizes))


def wandb_variables() -> dict[str, str]:
    """Return the caller's settings for W&B, without those of its own session."""
    names = [name for name in os.environ if name.startswith("WANDB_")]
    return {name: os.environ[name] for name in names if not name.startswith(_WANDB_SESSION)}


class DriverProcess:
    """A driver in a process of its own, which takes one request at a time."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self._start()
        _all.add(self)

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def request(self, method: str, on_event: OnEvent, **arguments: Any) -> Any:
        """Call a method of `Service`, and return its result or raise its error.

        If Ctrl-C or `on_event` raises meanwhile, the run saves and stops before that is passed on.
        """
        try:
            answer = self._exchange(method, arguments, on_event)
        except BaseException:
            self._interrupt(on_event)
            raise
        if not answer:
            self._process.wait()
            log = self._log_tail()
            self.close()
            raise errors.RunError(
                f"The driver's process has ended with code {self._process.returncode}. Any "
                f"checkpoints are unharmed.\n{log}".strip()
            )
        kind, content = answer
        if kind == "result":
            return content
        if not content["goes_on"]:
            self.close()
        fallback = errors.UserError if content["goes_on"] else errors.RunError
        error = getattr(errors, content["type"], fallback)(*content["arguments"])
        for note in content["notes"]:
            error.add_note(note)
        raise error

    def close(self) -> None:
        """Wait for the process to end, as it does once its socket is closed."""
        self.let_go()
        self._process.wait()

    def let_go(self) -> None:
        self._channel.close()
        self._log.close()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._log = TemporaryFile()  # noqa: SIM115
        self._is_new = True
        with theirs:
            # In a session of its own, it gets no Ctrl-C but the one that is passed on.
            self._process = Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=self.setting.environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _exchange(
        self, method: str, arguments: dict[str, Any], on_event: OnEvent
    ) -> tuple[str, Any] | None:
        """Return the answer to a request, or None if the process has died."""
        self._channel.send(method, arguments)
        is_accepted = self._channel.receive()
        if not (is_accepted or self._is_new):  # it has ended while it was idle
            self.close()
            self._start()
            return self._exchange(method, arguments, on_event)
        self._is_new = False
        while (message := self._channel.receive()) and message[0] not in ("result", "error"):
            on_event(*message)
        return message

    def _interrupt(self, on_event: OnEvent) -> None:
        """Pass on Ctrl-C, and show what the run says as it saves. A second one ends it at once."""
        try:
            self._process.send_signal(signal.SIGINT)
            while (message := self._channel.receive()) and message[0] not in ("result", "error"):
                if message[0] in ("say", "warn"):
                    on_event(*message)
        except KeyboardInterrupt:
            self._process.send_signal(signal.SIGINT)
        finally:
            self.close()

    def _log_tail(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return mask_credentials("\n".join(lines[-LOG_LINES:]))


@contextmanager
def borrowed(cluster: ClusterConfig) -> Iterator[DriverProcess]:
    """Yield the waiting process if it suits, or else a new one. It then waits for the next run."""
    setting = Setting.now(cluster)
    process = _swap_waiting(None)
    if process and process.setting != setting:
        process.close()
        process = None
    process = process or DriverProcess(setting)
    try:
        yield process
    finally:
        # Threads that train at the same time have one each, of which the last to finish is kept.
        if process.is_open and (other := _swap_waiting(process)):
            other.close()


def shutdown() -> None:
    """End the cluster that `train` has kept for the next run, or leave the one that it joined."""
    if process := _swap_waiting(None):
        process.close()


def _swap_waiting(process: DriverProcess | None) -> DriverProcess | None:
    global _waiting
    with _lock:
        earlier, _waiting = _waiting, process
    return earlier


def _after_fork() -> None:
    """Close a child's copies of the sockets, which would keep its parent's drivers alive."""
    global _lock, _waiting
    _lock = threading.Lock()
    _waiting = None
    for process in _all:
        process.let_go()


_waiting: DriverProcess | None = None
_lock = threading.Lock()
_all = weakref.WeakSet[DriverProcess]()
atexit.register(shutdown)
os.register_at_fork(after_in_child=_after_fork)
