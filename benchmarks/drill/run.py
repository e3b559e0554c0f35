"""One run of the drill, with all that belongs to it: its cluster, store, files and server."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar
from unittest.mock import patch

import psutil
import yaml

from benchmarks.drill import checks, stream, traps
from benchmarks.drill.checks import DrillError, Failure, Outcome
from benchmarks.drill.scenarios import WORKERS, Scenario
from benchmarks.drill.versions import Audit
from benchmarks.harness import command, nodes
from benchmarks.harness.proxy import proxy_to
from benchmarks.harness.s3 import minio_bucket
from benchmarks.serving.days import deliver
from benchmarks.serving.process import serving
from trainer.io.folder import Folder

POLL_SECONDS = 0.1
STUCK_SECONDS = 400
LINGER_SECONDS = 60  # that a process may take to end
PROJECT_ROOT = Path(__file__).parents[2]
RESTART = "Restarting the workers"
SLOW_START = "The current node timed out during startup"

T = TypeVar("T")


class DrillRun(ExitStack):
    """One run folder, in which the same command is started again whenever a fault has ended it.

    The run trains only as far as it is allowed, so it never outruns a fault or a check, however
    busy the machine is. All that the drill does for it happens while a caller waits.

    Attributes:
        allowed: The step up to which it may train.
        damaged: The checkpoints' files that the drill has damaged.
        restarts: How often the faults must have made it restart its workers.
        is_held: Whether the stream's next file is kept back.
    """

    def __init__(
        self,
        scenario: Scenario,
        steps: int,
        home: Path,
        overrides: Iterable[str],
        expected: Outcome | None,
    ) -> None:
        """`home` is an empty folder with a short path. `expected` is as for `Audit`."""
        super().__init__()
        self.scenario = scenario
        self.steps = steps
        self.home = home
        self.inbox = home / "inbox"
        self.shared = home / "hooks"  # with the run's processes
        self.allowed = 0
        self.damaged: set[str] = set()
        self.restarts = 0
        self.is_held = False
        self.files = 0  # that have been delivered
        self.driver: subprocess.Popen[bytes] | None = None
        self.nodes: list[subprocess.Popen[bytes]] = []  # those with a worker
        self._overrides = list(overrides)
        self._expected = expected
        self._logged = 0  # bytes, at the last audit
        self._gate = -1
        self._furthest = 0  # that the gate has been
        self._has_server = scenario.is_followed and expected is not None

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.push(self)
            self._set_up()
            undo.pop_all()
        return self

    @property
    def step(self) -> int:
        """The step that the run was last at, which a restart sets back."""
        return traps.load(self.shared / traps.STEP) or 0

    @property
    def steps_left(self) -> int:
        """How many more steps may be allowed, short of the run's end."""
        return self.steps - self.scenario.save_steps - self.allowed

    def log(self, of: str = "driver") -> str:
        return (self.home / f"{of}.log").read_text(errors="replace")

    def allow(self, saves: int) -> None:
        """Let the run train for so many more intervals between saves."""
        self.allowed += min(saves * self.scenario.save_steps, self.steps_left)

    def hold(self) -> None:
        """Take back the steps that the run has not been told of yet."""
        self.allowed = self._furthest

    def train(self, saves: int) -> None:
        self.allow(saves)
        self.wait("training", lambda: self.step >= self.allowed)

    def wait(self, what: str, condition: Callable[[], T | None]) -> T:
        """Keep the run going until the condition gives a true value, and return that."""
        deadline = time.monotonic() + STUCK_SECONDS
        while True:
            self._tend()
            assert self.driver
            code = self.driver.poll()  # asked first, as the condition may be the driver's last act
            if found := condition():
                return found
            if code == 1 and self._is_slow_start():
                self.driver = None
                continue
            if code is not None or time.monotonic() > deadline:
                state = "is stuck" if code is None else f"has ended with {code}"
                text = f"waiting for {what}, the run {state}:\n{self.log()[-2000:]}"
                raise DrillError(Failure.UNRECOVERED, text)
            time.sleep(POLL_SECONDS)

    def sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        self.wait("time to pass", lambda: time.monotonic() > until)

    def watch(self, text: str, of: str = "driver") -> Callable[[], bool]:
        """Return a function that tells whether a log has gained this text since now."""
        start = len(self.log(of))
        return lambda: text in self.log(of)[start:]

    def actors(self, kind: str) -> list[psutil.Process]:
        """Return the processes of the `Worker`s or the `Reader`s, oldest first."""
        found = [x for x in _descendants() if _name(x).startswith(f"ray::{kind}") and is_alive(x)]
        return sorted(found, key=psutil.Process.create_time)

    def await_exit(self, code: int) -> None:
        """Wait for the driver's end, and check what it leaves. The next wait starts it again."""
        driver = self.driver
        assert driver
        self.wait("the driver's end", lambda: driver.poll() is not None)
        if driver.returncode != code:
            text = f"the run has ended with {driver.returncode}:\n{self.log()[-2000:]}"
            raise DrillError(Failure.UNRECOVERED, text)
        self.driver = None
        self._check_processes_end()
        checks.check_checkpoints(self.folder, self.damaged)

    def start_server(self) -> None:
        options = {"env": self._environment, "stderr": self._server_log}
        self.server = self.enter_context(serving(str(self.published), **options))
        self.client.server = self.server
        self._services.append(self.server.process)

    def add_node(self) -> None:
        self.nodes.append(self.enter_context(nodes.joined_node(self._environment, self._head)))
        self._services.append(self.nodes[-1])

    def finish(self) -> Outcome:
        """Train to the end, make all checks that need no other run, and return the outcome."""
        while self.steps_left:
            self.train(8)
        self.allowed = self.steps
        self.await_exit(0)
        self._check_log()
        if self.scenario.is_followed:
            self.audit.poll()
            self.audit.check_coverage(self.log())
        if self._has_server:
            self._check_server()
        checks.check_nothing_left(self.folder, self.published, self._temporary)
        return checks.outcome(self.folder)

    def _set_up(self) -> None:
        home = self.home
        self._temporary = home / "t"
        self._temporary.mkdir()
        self.shared.mkdir()
        self._services: list[subprocess.Popen[bytes]] = []  # the processes that outlast a driver
        self._driver_log = self.enter_context((home / "driver.log").open("ab"))
        self._server_log = self.enter_context((home / "server.log").open("ab"))
        self.callback(_kill, _descendants)
        (home / "recipe.yaml").write_text(yaml.safe_dump(self.scenario.recipe(self.steps)))
        hook = f"from benchmarks.drill import hooks\nhooks.install({str(self.shared)!r})\n"
        (self.shared / "sitecustomize.py").write_text(hook)
        paths = [str(self.shared), str(PROJECT_ROOT), os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {
            "TMPDIR": str(self._temporary),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "RAY_worker_niceness": "0",  # or any other work on the machine would starve them
        }
        root = str(home)
        if self.scenario is Scenario.S3:
            root, direct, minio = self.enter_context(minio_bucket())
            self._services.append(minio)
            self.enter_context(patch.dict(os.environ, direct))  # no outage touches the checks
            self.proxy = self.enter_context(proxy_to(direct))
            self._environment |= self.proxy.variables
        self.folder = Folder(f"{root}/run")
        self.published = Folder(f"{root}/model")
        if self.scenario is Scenario.NODES:
            self._start_cluster()
        if self.scenario.is_followed:
            self._overrides += [f"data.train={self.inbox}", f"publish.dir={self.published}"]
            self._probe = stream.probe(self.steps // stream.FILE_STEPS)
            self.audit = Audit(self.published, self._probe, self._expected)
        if self._has_server:
            request = self._probe.slice(0, stream.REQUEST_ROWS).to_pydict()
            self.client = stream.Client(request)
            self.start_server()
            self.enter_context(self.client)
        self.callback(_kill, _descendants)  # first, as nothing else ends a frozen process

    def _start_cluster(self) -> None:
        self._environment |= nodes.loopback_variables(self.home)
        (port,) = nodes.free_ports(1)
        self._head = f"127.0.0.1:{port}"
        head = ["--head", f"--port={port}", "--num-cpus=0"]
        head += ["--include-dashboard=false", "--no-monitor"]
        self._services.append(self.enter_context(nodes.ray_node(self._environment, *head)))
        self._overrides.append(f"cluster.address={self._head}")
        for _ in range(WORKERS):
            self.add_node()

    def _tend(self) -> None:
        """Check new versions, move the gate, deliver a file that is due, and start the driver."""
        step = self.step
        gate = min(self.allowed, (step // self.scenario.save_steps + 2) * self.scenario.save_steps)
        if self.scenario.is_followed:
            # The log tells of each step and version, and is cheaper to look at.
            if (logged := os.fstat(self._driver_log.fileno()).st_size) != self._logged:
                self._logged = logged
                self.audit.poll()
            # Each file comes once the last is trained on, so that it is a group of its own.
            if self.files * stream.FILE_STEPS <= step < gate and not self.is_held:
                deliver(stream.file_rows(self.files), self.inbox, self.files)
                self.files += 1
        if gate != self._gate:
            traps.store(self.shared / traps.GATE, gate)
            self._gate = gate
            self._furthest = max(gate, self._furthest)
        if not self.driver:
            log = self._driver_log
            self.driver = command.start(
                str(self.home / "recipe.yaml"),
                str(self.folder),
                self._overrides,
                env=self._environment,
                stdout=log,
                stderr=log,
            )

    def _is_slow_start(self) -> bool:
        """Return whether Ray's fixed 30 s for its start have run out, as on a very busy machine."""
        log = self.log()
        return SLOW_START in log.rpartition("Run folder:")[2] and log.count(SLOW_START) <= 10

    def _check_log(self) -> None:
        """Raise on damage or restarts that no fault explains."""
        log = self.log()
        for line in log.splitlines():
            if "cannot be used" in line and not any(name in line for name in self.damaged):
                raise DrillError(Failure.UNREADABLE, line)
        # On a busy machine, a worker may also miss the short heartbeat by itself.
        silences = len(re.findall(rf"has not answered for .*\n{RESTART}", log))
        if not self.restarts <= log.count(RESTART) <= self.restarts + silences:
            text = f"{log.count(RESTART)} restarts for {self.restarts} lost workers"
            raise DrillError(Failure.UNRECOVERED, text)

    def _check_server(self) -> None:
        """Check all replies so far, and the last version's scores for the whole probe."""
        server = self.server
        deadline = time.monotonic() + STUCK_SECONDS
        while server.step() != self.steps:
            if time.monotonic() > deadline:
                text = f"the server stays behind:\n{self.log('server')[-2000:]}"
                raise DrillError(Failure.UNRECOVERED, text)
            time.sleep(POLL_SECONDS)
        last = stream.Reply.of(server.predict(self._probe.to_pydict()))
        self.client.server = None
        server.process.terminate()
        server.process.wait()
        if self.client.failures:
            raise DrillError(Failure.REQUEST, "; ".join(self.client.failures[:3]))
        self.audit.check_replies([*self.client.replies, last])
        self._check_processes_end()

    def _check_processes_end(self) -> None:
        """Wait for all that a driver or a killed service has started, which has become ours."""

        def left() -> list[psutil.Process]:
            own = {x.pid for x in self._services if x.poll() is None}
            found = []
            for process in _descendants():
                with suppress(psutil.NoSuchProcess):
                    is_service = own & {x.pid for x in [process, *process.parents()]}
                    found += [process] * (not is_service)
            return found + self.actors("Worker") + self.actors("Reader")

        deadline = time.monotonic() + LINGER_SECONDS
        while processes := left():
            if time.monotonic() > deadline:
                raise DrillError(Failure.PROCESS, ", ".join(map(_name, processes)))
            psutil.wait_procs(processes, timeout=0.5)


def is_alive(process: psutil.Process | int) -> bool:
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _name(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        return process.name()
    return ""


def _kill(find: Callable[[], list[psutil.Process]]) -> None:
    while processes := find():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=LINGER_SECONDS)
