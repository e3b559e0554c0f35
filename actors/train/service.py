"""The driver as a process of its own, which trains one run after another for `shardline.train`.

A driver takes over its process's Ray session, signal handlers and environment, so it cannot live in
a user's. This one also keeps its cluster from run to run. `shardline/driver_process.py` starts it,
and is the other end of its socket.
"""

import importlib
import os
import signal
import site
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from actors.cluster import connection
from actors.tracking.run_folder import RunFolder, with_absolute_paths
from actors.tracking.terminal import Terminal, already_finished
from actors.train import driver
from trainer.config import Config
from trainer.core.errors import DivergedError, RunError, UserError
from trainer.core.sections.cluster import ClusterConfig
from trainer.io.channel import Channel
from trainer.io.masking import mask_credentials
from trainer.io.outage import warning_of_outages

IDLE_SECONDS = 600  # without a request, after which the process and its cluster end


class RelayedTerminal(Terminal):
    """Sends what would be printed to the caller, who knows whether it is in a notebook."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._line = threading.local()  # `step` is set while a line of progress is worded

    def say(self, text: str) -> None:
        if step := getattr(self._line, "step", None):
            self._channel.send("progress", {"share": step / self._steps, "text": text})
        else:
            self._channel.send("say", text)

    def warn(self, text: str) -> None:
        self._channel.send("warn", text)

    def finished(self, step: int) -> None:
        """Warn, so that even a quiet caller learns that it gets an earlier call's model."""
        self.warn(already_finished(step))

    @contextmanager
    def progress(self, step: int, steps: int) -> Iterator[None]:
        self._steps = steps
        yield

    def training(self, line: dict[str, Any], *more: Any, **options: Any) -> None:
        self._line.step = line["step"]
        try:
            super().training(line, *more, **options)
        finally:
            self._line.step = None


class Service(ExitStack):
    """Answers the caller's requests, with a method for each. Leaving it ends the cluster."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._is_connected = False
        self._embedded: connection.Embedded | None = None

    def locate(self, config: dict[str, Any]) -> dict[str, str]:
        """Return the folder that a run of this config would have, and that of its cache."""
        folder = RunFolder(with_absolute_paths(Config.model_validate(config)))
        return {"dir": str(folder.root), "cache": folder.cache}

    def train(self, config: dict[str, Any], wandb: dict[str, str]) -> dict[str, Any] | None:
        """Train under the caller's present `wandb` variables, and return the run's summary."""
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            del os.environ[name]
        os.environ.update(wandb)
        checked = Config.model_validate(config)
        terminal = RelayedTerminal(self._channel)
        on_metrics = partial(self._channel.send, "metrics")
        with warning_of_outages(terminal.warn), _forgetting_users_modules():
            driver.train(checked, terminal, self._connect, on_metrics)
        _reap_orphans()
        return RunFolder(checked).summary()

    def _connect(self, config: ClusterConfig) -> nullcontext[connection.Embedded | None]:
        """Connect only once. For another cluster, the caller starts another process."""
        if not self._is_connected:
            self._embedded = self.enter_context(connection.connect(config))
            self._is_connected = True
        return nullcontext(self._embedded)


def main(descriptor: int) -> None:
    """Serve the socket until it closes, is idle for too long, or a run is stopped or fails."""
    # The caller may be ignoring these two, and that is inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor))
    requests = SimpleQueue[tuple[str, Any] | None]()
    is_busy = threading.Event()
    threading.Thread(target=_listen, args=(channel, requests, is_busy), daemon=True).start()
    with Service(channel) as service, suppress(Empty):
        while request := requests.get(timeout=IDLE_SECONDS):
            method, arguments = request
            channel.send("accepted", None)
            try:
                answer = "result", getattr(service, method)(**arguments)
                goes_on = True
            except Exception as error:
                # Any other failure may have been the cluster's.
                goes_on = isinstance(error, UserError | DivergedError)
                answer = "error", _described(error) | {"goes_on": goes_on}
            is_busy.clear()
            channel.send(*answer)
            if not goes_on:
                break


def _listen(
    channel: Channel, requests: SimpleQueue[tuple[str, Any] | None], is_busy: threading.Event
) -> None:
    """Queue the requests. If the caller dies during one, save and stop, as on a hang-up."""
    while request := channel.receive():
        is_busy.set()
        requests.put(request)
    requests.put(None)
    if is_busy.is_set():
        os.kill(os.getpid(), signal.SIGHUP)


def _described(error: Exception) -> dict[str, Any]:
    """Return what the caller needs to raise the error again."""
    if not isinstance(error, UserError | RunError):
        trace = mask_credentials("".join(traceback.format_exception(error)))
        error = RunError(f"The driver failed:\n{trace}")
    return {
        "type": type(error).__name__,
        "arguments": list(map(str, error.args)),
        "notes": getattr(error, "__notes__", []),
    }


@contextmanager
def _forgetting_users_modules() -> Iterator[None]:
    """Have the next run import the user's own model anew, as it may have been edited."""
    before = set(sys.modules)
    installed = (sys.base_prefix + "/lib", site.getusersitepackages(), *site.getsitepackages())
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            is_ours = name.partition(".")[0] in ("actors", "trainer", "shardline")
            if file.endswith(".py") and not (is_ours or file.startswith(installed)):
                del sys.modules[name]


def _reap_orphans() -> None:
    """Collect the ended processes that an embedded cluster's driver has adopted, such as W&B's."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.status() == psutil.STATUS_ZOMBIE:
                child.wait(0)
