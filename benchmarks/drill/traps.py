"""Traps: faults that a run's own processes bring about, at moments that only they can see.

The drill arms one trap at a time, by a file. The process that springs it notes a `Strike` in
another. Every process of a run imports this as it starts, so it imports nothing of the product.
"""

import os
import pickle
import random
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

# The files that the drill and a run's processes share.
ARMED = "armed"  # a `Trap`
STRIKE = "strike"  # its `Strike`
GATE = "gate"  # the step up to which the run may train
STEP = "step"  # the step that the run is at


class Moment(Enum):
    """When a trap springs. All but the last two kill the process."""

    # In a worker.
    SAVE = auto()
    MERGED_SAVE = auto()
    FULL_SAVE = auto()
    PUBLISHING = auto()
    RESTORE = auto()
    GRAPH = auto()
    # In the driver.
    BEFORE_MANIFEST = auto()
    AFTER_MANIFEST = auto()
    REMOVAL = auto()
    OLD_CHAIN = auto()
    BEFORE_INDEX = auto()
    AFTER_INDEX = auto()
    EXPORT = auto()
    BEFORE_GROUP = auto()
    AFTER_GROUP = auto()
    # In any process, as it writes a file in the trap's folder.
    NO_SPACE = auto()
    BIT_FLIP = auto()


@dataclass(frozen=True)
class Trap:
    """A fault that waits for its moment."""

    moment: Moment
    seed: int  # of its exact moment
    rank: int  # of the victim, if that is a worker
    folder: str


@dataclass(frozen=True)
class Strike:
    """What a process notes as it springs a trap, with the files that prove where it was."""

    pid: int
    where: str
    present: Sequence[Path] = ()
    absent: Sequence[Path] = ()


def store(path: Path, value: object) -> None:
    """Write a file that no other process can see half written."""
    partial = path.with_suffix(f".{threading.get_native_id()}")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def load(path: Path) -> Any:
    """Return what was stored, or None."""
    try:
        return pickle.loads(path.read_bytes())
    except FileNotFoundError:
        return None


def disarm(folder: Path) -> bool:
    """Return whether the trap was still armed. Of all who race for it, only one is told so."""
    try:
        (folder / ARMED).unlink()
    except FileNotFoundError:
        return False
    return True


class Trigger:
    """Springs traps in its own process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rank: int | None = None  # if this is a worker
        self._chances: dict[Trap, int] = {}  # that have passed

    def armed(self, moment: Moment) -> Trap | None:
        """Return the trap, if it is armed for this moment and, among workers, for this one."""
        trap: Trap | None = load(self.folder / ARMED)
        is_mine = trap and (trap.folder or self.rank in (None, trap.rank))
        return trap if trap and is_mine and trap.moment is moment else None

    def chance(
        self,
        moment: Moment,
        where: str,
        present: Sequence[Path] = (),
        absent: Sequence[Path] = (),
        among: int = 3,
    ) -> None:
        """Die by SIGKILL at one of the trap's first chances, so that its kills meet other files."""
        if not (trap := self.armed(moment)):
            return
        self._chances[trap] = self._chances.get(trap, 0) + 1
        if self._chances[trap] > random.Random(trap.seed).randrange(among) and disarm(self.folder):
            self.note(where, present, absent)
            os.kill(os.getpid(), signal.SIGKILL)

    def note(self, where: str, present: Sequence[Path] = (), absent: Sequence[Path] = ()) -> None:
        store(self.folder / STRIKE, Strike(os.getpid(), where, present, absent))
