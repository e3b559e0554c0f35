"""Runs cases in a child process, so that a crash or a hang is reported with its case."""

import faulthandler
import multiprocessing
import re
import resource
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.fuzz.cases import FAILED, Fuzzed, Outcome, make_case, run_case


@dataclass(frozen=True)
class Limits:
    """What the cases may take."""

    memory: int  # bytes, beyond what the imports have taken
    case_seconds: float
    seconds: float  # for all cases, from the first one on


def supervise(
    prepare: Callable[[], Fuzzed], seed: int, numbers: Iterator[int], limits: Limits
) -> Iterator[Outcome]:
    """Yield the outcome of each case until the time is up. A lost child is replaced."""
    child: _Child | None = _Child(prepare, seed, limits.memory)
    deadline = time.monotonic() + limits.seconds
    try:
        for number in numbers:
            child = child or _Child(prepare, seed, limits.memory)
            yield child.run(number, limits.case_seconds)
            if not child.process.is_alive():
                child = None
            if time.monotonic() >= deadline:
                return
    finally:
        if child:
            child.end()


class _Child:
    """A process that has prepared the target, and waits for the numbers of cases."""

    def __init__(self, prepare: Callable[[], Fuzzed], seed: int, memory: int) -> None:
        context = multiprocessing.get_context("fork")  # which spares it the imports
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(prepare, seed, memory, theirs))
        self.process.start()
        theirs.close()
        self._pipe.recv()

    def run(self, number: int, seconds: float) -> Outcome:
        self._pipe.send(number)
        description = self._pipe.recv()
        cause = f"no answer within {seconds:g} s"
        try:
            if self._pipe.poll(seconds):
                outcome: Outcome = self._pipe.recv()
                return outcome
        except EOFError:
            self.process.join()
            code = self.process.exitcode or 0
            cause = f"the process died of {signal.Signals(-code).name if code < 0 else code}"
        self.end()
        return Outcome(number, description, FAILED, cause, cause)

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()


def _serve(prepare: Callable[[], Fuzzed], seed: int, memory: int, pipe: Connection) -> None:
    faulthandler.enable(2, all_threads=False)
    # This limit counts all writable private memory, and neither libraries nor mapped files.
    (used_kb,) = re.findall(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())
    cap = 1024 * int(used_kb) + memory
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    target = prepare()  # under the cap, which shows that good input stays within it
    pipe.send("ready")
    while True:
        number = pipe.recv()
        case = make_case(target, seed, number)
        pipe.send(case.description)
        pipe.send(run_case(case, number))
