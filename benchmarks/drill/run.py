"""Takes one run of the drill to its end, and proves each kill that strikes it on the way."""

import os
import signal
import subprocess
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.drill import kills
from benchmarks.drill.checks import DrillError, Fault, check_checkpoints
from benchmarks.drill.kills import Kill, KillKind, Strike
from benchmarks.harness import command
from benchmarks.harness.report import progress

STUCK_SECONDS = 300  # with no kill and no end
LINGER_SECONDS = 30  # that a process may take to end
REFUSED = 2  # the exit code with which `train` refuses its folder
PROJECT_ROOT = Path(__file__).parents[2]


class DrillRun:
    """One run folder, in which the same command is started again after each kill of the driver.

    It lies in the folder `name` beside the recipe, with the log and the kills' files.
    """

    def __init__(self, recipe: Path, name: str, planned: list[Kill]) -> None:
        self._recipe = recipe
        self._home = recipe.with_name(name)
        self._log = self._home / "log"
        self._waiting = deque(planned)
        self.folder = self._home / "run"
        self.proven: list[KillKind] = []  # the kills that have struck where they should
        self._home.mkdir()
        # A killed driver cannot remove its temporary files.
        self._environment = os.environ | {"TMPDIR": str(recipe.parent)}
        if planned:
            kills.store(self._home / kills.PLANNED, planned)
            hook = f"from benchmarks.drill import hooks\nhooks.install({str(self._home)!r})\n"
            (self._home / "sitecustomize.py").write_text(hook)
            paths = [str(self._home), str(PROJECT_ROOT), os.environ.get("PYTHONPATH")]
            self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def finish(self) -> None:
        """Train to the end, or raise a `DrillError`."""
        driver_was_killed = True
        while driver_was_killed:
            earlier_kills = len(self.proven)
            code = self._train()
            driver_was_killed = any(kind.of_driver for kind in self.proven[earlier_kills:])
            log = self._log.read_text()
            if damage := [line for line in log.splitlines() if "cannot be used" in line]:
                raise DrillError(Fault.UNREADABLE, damage[0])
            if code != (-signal.SIGKILL if driver_was_killed else 0):
                fault = Fault.UNREADABLE if code == REFUSED else Fault.UNRECOVERED
                raise DrillError(fault, f"the command ended with {code}:\n{log[-2000:]}")
            check_checkpoints(self.folder)
        lost = sum(not kind.of_driver for kind in self.proven)
        restarts = log.count("Restarting the workers")
        if restarts != lost:
            raise DrillError(Fault.UNRECOVERED, f"{restarts} restarts for {lost} killed workers")

    def _train(self) -> int:
        """Run the command once, and return its exit code."""
        with self._log.open("ab") as log:
            options = {"env": self._environment, "stdout": log, "stderr": log}
            driver = command.start(str(self._recipe), self.folder, [], **options)
        try:
            self._watch(driver)
        finally:
            driver.kill()
            driver.wait()
            lingering = ", ".join(_end_orphans())
        if lingering:
            raise DrillError(Fault.LINGERING, f"{LINGER_SECONDS} s after the driver: {lingering}")
        return driver.returncode

    def _watch(self, driver: subprocess.Popen[bytes]) -> None:
        """Prove each kill as it strikes, until the driver has ended."""
        deadline = time.monotonic() + STUCK_SECONDS
        while time.monotonic() < deadline:
            has_ended = driver.poll() is not None  # asked first, or its own strike could be missed
            if self._waiting and (strike := kills.strike_of(self._home, self._waiting[0])):
                self._prove(self._waiting.popleft().kind, strike, driver.pid)
                deadline = time.monotonic() + STUCK_SECONDS
            elif has_ended:
                return
            time.sleep(0.05)
        raise DrillError(Fault.UNRECOVERED, f"it is stuck after:\n{self._log.read_text()[-2000:]}")

    def _prove(self, kind: KillKind, strike: Strike, driver_pid: int) -> None:
        """Check that the right process has died, and that the files are as it said.

        They stay so for seconds, until new workers are ready.
        """
        deadline = time.monotonic() + LINGER_SECONDS
        while _is_alive(strike.pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        died = not _is_alive(strike.pid) and (strike.pid == driver_pid) == kind.of_driver
        present = map(Path.exists, strike.present)
        absent = map(Path.exists, strike.absent)
        if not died or not all(present) or any(absent):
            raise DrillError(Fault.UNPROVEN, f"{kind.value}: {strike}")
        self.proven.append(kind)
        progress(f"{self._home.name}: killed the {kind.value} ({strike.where})")


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _end_orphans() -> list[str]:
    """Wait for all that a driver has started. Kill what lives on, and return its names."""
    drill = psutil.Process()
    deadline = time.monotonic() + LINGER_SECONDS
    names = []
    while (left := drill.children(recursive=True)) and time.monotonic() < deadline:
        psutil.wait_procs(left, timeout=0.2)
    for process in left:
        with suppress(psutil.NoSuchProcess):
            names.append(process.name())
            process.kill()
    psutil.wait_procs(left, timeout=LINGER_SECONDS)
    return names
