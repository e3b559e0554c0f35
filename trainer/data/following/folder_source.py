"""The `Source` of a folder, a glob or an S3 prefix.

A file is known by its path. To keep that memory bounded, files are forgotten once they are older
than the **cutoff**, which trails the newest file that was taken by the horizon. A file that appears
with an older time is too late. Only the files' own times are compared, and never the clock, so a
backlog of any age is taken.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic import BaseModel

from trainer.core.errors import UserError
from trainer.data.discovery.listing import natural_key, some_of, table_root
from trainer.data.following.source import Alert, Arrival
from trainer.data.following.tree import SECOND, Change, Stat, Tree

HOUR = 3600 * SECOND
TABLE_CHECK_SECONDS = 60


class BecameTable(Exception):
    """The folder now has a Delta Lake log. A new table's first files are written before that.

    `args` are the table's folder, and then the files that were taken.
    """


class _Settled(NamedTuple):
    bytes: int
    modified: int
    is_taken: bool


class _Position(BaseModel):
    cutoff: int = 0
    newest: int = 0  # the time of the newest file that was taken
    # The files that were taken since the cutoff, and those that were set aside and are still there.
    settled: dict[str, _Settled] = {}
    # How many other files before the cutoff there are, by their day. That is enough to notice a
    # file that came too late while the run was stopped.
    older: dict[str, int] = {}


class FolderSource:
    """Offers the files below a folder. One that was set aside is offered again if it changes."""

    def __init__(
        self,
        entry: str,
        position: dict[str, Any] | None,
        late_hours: float,
        ignored: Container[str],
        alert: Alert,
        warn: Callable[[str], None],
    ) -> None:
        self._tree = Tree(entry, ignored, self._check_table, warn)
        self._state = _Position.model_validate(position or {})
        self._late_hours = late_hours
        self._alert = alert
        self._pending: dict[str, Arrival] = {}
        self._ordered: list[Arrival] | None = None  # None: they have to be sorted again
        self._has_looked = False
        self._checked_at = -math.inf

    def arrivals(self) -> Sequence[Arrival]:
        state = self._state
        # A table's log may also appear above the folder, where no look sees it.
        if time.monotonic() - self._checked_at > TABLE_CHECK_SECONDS:
            self._check_table(self._tree.root)
            self._checked_at = time.monotonic()
        changes = self._tree.look()
        if not self._has_looked:
            changes = self._without_forgotten(changes)
            self._has_looked = True
        late = []
        changed = []
        for path, (before, now) in changes.items():
            was_pending = bool(self._pending.pop(path, None))
            settled = state.settled.get(path)
            if not now or (settled and settled[:2] == now):
                continue
            if settled.is_taken if settled else before and not was_pending:
                state.settled[path] = _Settled(*now, is_taken=True)
                changed.append(path)
            elif now.modified < state.cutoff:
                state.settled[path] = _Settled(*now, is_taken=False)
                late.append(path)
            else:
                state.settled.pop(path, None)
                self._pending[path] = Arrival(path, *now)
        if changed:
            text = "has changed since it was taken. What it now holds is not trained on."
            self._alert("changed", changed, f"{some_of(changed)} {text}")
        if late:
            remedy = "To have it trained on, give it a new time, as `touch` does."
            self._alert("late", late, f"{some_of(late)} is {self._too_old}. {remedy}")
        if changes or self._ordered is None:
            self._ordered = _in_order(list(self._pending.values()))
            times = (arrival.modified for arrival in self._ordered)
            trailing = state.newest - round(self._late_hours * HOUR)
            state.cutoff = max(state.cutoff, min([trailing, *times]))
        return self._ordered

    def settle(self, arrival: Arrival, *, is_taken: bool) -> None:
        state = self._state
        state.settled[arrival.path] = _Settled(arrival.bytes, arrival.modified, is_taken)
        if is_taken:  # one file with a wrong clock must not make all others late
            state.newest = max(state.newest, min(arrival.modified, time.time_ns()))
        self._pending.pop(arrival.path, None)
        self._ordered = None

    def position(self) -> dict[str, Any]:
        state = self._state
        if self._has_looked:
            files = dict(self._tree.files())
            state.settled = {
                path: file
                for path, file in state.settled.items()
                if (file.modified >= state.cutoff if file.is_taken else path in files)
            }
            days = (_day(stat) for path, stat in files.items() if self._is_forgotten(path, stat))
            state.older = dict(Counter(days))
        return state.model_dump(mode="json")

    def taken(self) -> Iterator[str]:
        for path, stat in sorted(self._tree.files(), key=lambda file: file[1].modified):
            settled = self._state.settled.get(path)
            if settled.is_taken if settled else self._is_forgotten(path, stat):
                yield path

    @property
    def _too_old(self) -> str:
        hours = f"data.follow.late_hours={self._late_hours:g}"
        return f"older than the newest file by more than {hours}, and is not trained on"

    def _is_forgotten(self, path: str, stat: Stat) -> bool:
        return stat.modified < self._state.cutoff and path not in self._state.settled

    def _without_forgotten(self, first_look: dict[str, Change]) -> dict[str, Change]:
        """Leave out the files before the cutoff, and alert if there are more than there were."""
        by_day = defaultdict(list)
        others = {}
        for path, change in first_look.items():
            if change.now and self._is_forgotten(path, change.now):
                by_day[_day(change.now)].append(path)
            else:
                others[path] = change
        for day, paths in by_day.items():
            if (more := len(paths) - self._state.older.get(day, 0)) > 0:
                text = (
                    f"{more:,} of the {len(paths):,} files dated {day} ({some_of(paths)}) appeared "
                    f"while the run was stopped. Each such file is {self._too_old}."
                )
                self._alert("late", paths[:more], text)
        return others

    def _check_table(self, folder: str) -> None:
        """Refuse a table, whose folder also holds rewritten rows, unless it can be followed."""
        if not (root := table_root(folder)):
            return
        if folder != self._tree.root:
            raise UserError(
                f"data.train: {folder} is a Delta Lake table. To follow it, name its own folder."
            )
        if self._state.older:
            raise UserError(
                f"data.train: {folder} has become a Delta Lake table, whose log lists files that "
                "were trained on. Follow it in a new run, with run.init_from set to this one."
            )
        taken = (path for path, file in self._state.settled.items() if file.is_taken)
        raise BecameTable(root, *taken)


def _in_order(arrivals: list[Arrival]) -> list[Arrival]:
    """Sort by the hour and then by name, as a copy gives files of any order about one time."""
    oldest = min((arrival.modified for arrival in arrivals), default=0)
    return sorted(arrivals, key=lambda x: ((x.modified - oldest) // HOUR, natural_key(x.path)))


def _day(stat: Stat) -> str:
    return datetime.fromtimestamp(stat.modified // SECOND, UTC).date().isoformat()
