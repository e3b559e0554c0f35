"""The drill's kills, and the files through which the drill and a run's processes share them.

Every process of a run imports this as it starts, so it imports nothing of the product.
"""

import os
import pickle
import random
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

PLANNED = "planned"  # the file with all of a run's kills
ARMED = "armed"  # the file with the one that is next


class KillKind(Enum):
    """Which process is killed, and in the middle of what. A run with few kills gets the first."""

    SAVE = "worker, in a save"
    BEFORE_MANIFEST = "driver, in a commit: before the manifest has its name"
    RESTORE = "worker, in a restore"
    TRAINING = "worker, at a random moment of training"
    RUNNING = "driver, at a random moment of training"
    MERGED = "worker, in a compaction to a merged delta"
    FULL = "worker, in a compaction to a full save"
    AFTER_MANIFEST = "driver, in a commit: after the manifest has its name"
    REMOVAL = "driver, in a commit: removing old files"
    OLD_CHAIN = "driver, in a compaction: removing the old chain"
    STARTING = "driver, at a random moment of a start"

    @property
    def of_driver(self) -> bool:
        return self.value.startswith("driver")


@dataclass(frozen=True)
class Kill:
    """A kill as it is planned."""

    number: int  # among its run's kills
    kind: KillKind
    step: int  # the earliest at which it strikes, unless that is in a start or a restore
    rank: int  # of the victim, if that is a worker
    seed: int  # of its exact moment


@dataclass(frozen=True)
class Strike:
    """What a process notes just before it kills itself, with the files that prove where it was."""

    pid: int
    where: str
    present: Sequence[Path]
    absent: Sequence[Path]


def store(path: Path, value: object) -> None:
    """Write a file that no other process can see half written."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def strike_of(folder: Path, kill: Kill) -> Strike | None:
    """Return the kill's strike, or None if it has not struck yet."""
    path = _strike_path(folder, kill)
    return load(path) if path.exists() else None


class Killer:
    """Kills its own process, at the moment of the kill that it is armed with."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        self.arm(None)

    def arm(self, kill: Kill | None) -> None:
        self._kill = kill
        self.step = 0  # which the hooks keep up to date
        self.random = random.Random(kill.seed if kill else 0)
        self._chances_to_skip = self.random.randrange(3)

    def is_armed_for(self, kind: KillKind) -> bool:
        return self._kill is not None and self._kill.kind is kind

    def is_due(self, kind: KillKind) -> bool:
        """Whether it is armed for this kind, and the run has reached the kill's step."""
        return self._kill is not None and self.is_armed_for(kind) and self.step >= self._kill.step

    def maybe_strike(
        self, where: str, present: Sequence[Path], absent: Sequence[Path] = ()
    ) -> None:
        """Strike, but skip up to two calls, so that kills of one kind meet different files."""
        self._chances_to_skip -= 1
        if self._chances_to_skip < 0:
            self.strike(where, present, absent)

    def strike_within(self, seconds: float, where: str) -> threading.Timer:
        """Start a timer that strikes after a random delay of up to so many seconds."""
        delay = self.random.uniform(0, seconds)
        timer = threading.Timer(delay, self.strike, [f"{delay:.2f} s {where}"])
        timer.daemon = True
        timer.start()
        return timer

    def strike(self, where: str, present: Sequence[Path] = (), absent: Sequence[Path] = ()) -> None:
        """Note the strike for the drill, and die by SIGKILL."""
        assert self._kill
        with self._lock:
            strike = Strike(os.getpid(), where, present, absent)
            store(_strike_path(self.folder, self._kill), strike)
            os.kill(os.getpid(), signal.SIGKILL)


def _strike_path(folder: Path, kill: Kill) -> Path:
    return folder / f"strike-{kill.number}"
