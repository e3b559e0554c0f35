"""`Intake`: turns a source's arrivals into recorded groups, or replays the recorded ones.

    arrived --check--> ready --take--> in a group --release--> forgotten

Files are checked while the group before them is trained on. What is ready is taken only when the
workers need a group, so that a short batch comes only where the data has run out.
"""

import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

from pyarrow import fs

from trainer.core.errors import UserError
from trainer.data.dataset import Dataset
from trainer.data.following.checking import Bad, Checker, Sound, Unfinished, Unreachable, Verdict
from trainer.data.following.journal import (
    DELETABLE,
    THREADS,
    Journal,
    State,
    TakenFile,
    TakenGroup,
    lost_record,
)
from trainer.data.following.source import Arrival, Trouble
from trainer.data.following.sources import Sources
from trainer.data.jobs import Runner
from trainer.data.loader.groups import Group
from trainer.data.preparation.popularity import item_counts
from trainer.io.folder import Folder
from trainer.io.outage import storage_threads
from trainer.io.paths import kind_of

MAX_GROUP_FILES = 1000
UNFINISHED_SECONDS = 600  # after which a file that has not grown is set aside, until it does
RETRY_SECONDS = 5  # for a file that could not be reached
KEPT_ALERTS = 100
MAX_DELETABLE = 10_000


class _Ready(NamedTuple):
    """A file that has been checked and converted."""

    arrival: Arrival
    sound: Sound


class _Waiting(NamedTuple):
    """A file that is to be tried again. Both times are monotonic."""

    since: float
    retry_at: float


@dataclass(frozen=True)
class IntakeStatus:
    """The figures for the metrics. Times are the files' own, in seconds since 1970."""

    counts: dict[str, int]  # by the metric's name
    oldest_untaken: float | None
    oldest_needed: float | None  # by a resume from any kept checkpoint
    newest: float | None


class Intake:
    """Takes a run's groups, from a step on. It is not safe for several threads.

    Its calls wait for storage, whose failures are `OSError`s, after which they may be repeated.
    """

    def __init__(
        self,
        checker: Checker,
        journal: Journal,
        step: int,
        ignored: Container[str],
        run: Runner,
        warn: Callable[[str], None],
    ) -> None:
        """`step` is where training starts or resumes, and `ignored` is as for `Sources`."""
        assert checker.spec.data.follow
        self._checker = checker
        self._journal = journal
        self._run = run
        self._warn = warn
        self._batch_size = checker.spec.batch_size
        self._most_bytes = 1e9 * checker.spec.data.follow.group_gb
        self._state = journal.state() or State()
        self._groups = deque(journal.groups())  # all that are recorded
        self._replays = deque(group for group in self._groups if group.is_needed_from(step))
        self._check_record(step)
        self._source = Sources(checker.spec, self._state.position, ignored, self._alert, warn)
        for group in self._groups:
            if group.first_step >= self._state.step:
                self._settle(group)
        self._is_state_stale = self._state.position is None
        self._resumes = step > 0  # from a checkpoint
        self._step = step  # up to which groups have been handed out
        self._left: list[_Ready] = []  # the files with the rows that the last group has left over
        self._left_from = 0  # the first such row, counted over those files
        self._replayed: list[_Ready] | None = None  # the files of the next replay, once converted
        self._ready: dict[Arrival, Sound] = {}
        self._waiting: dict[Arrival, _Waiting] = {}
        self._offered: Sequence[Arrival] = ()
        self._in_training: list[_Ready] = []
        self._cache = Folder(checker.cache)
        self._is_cache_stale = True  # what an earlier start has left may be damaged

    def prepare(self) -> bool:
        """Look for new files, and check up to a group of them. Return whether there were any."""
        self._offered = self._source.arrivals()
        if self._is_cache_stale:
            self._clean_cache()
        has_worked = self._prepare_replay() if self._replays else self._check(self._unchecked())
        if self._is_state_stale:
            self._write_state()
        return has_worked

    def take(self) -> Group | None:
        """Record and return the next group, once the last is trained on. None: nothing is ready."""
        if self._in_training:
            self._in_training = []
            self._is_cache_stale = True
        while self._replays:
            if self._replayed is None:
                return None
            group = self._group_of(self._replays[0], self._replayed)
            self._hand_out(self._replays.popleft(), self._replayed)
            self._replayed = None
            if group.last_step > self._step:  # or else only the rows that it left over are needed
                self._step = group.last_step
                return group
            self.prepare()
        new = [_Ready(x, self._ready[x]) for x in self._offered if x in self._ready]
        files = [*self._left, *new]
        rows = sum(file.sound.rows for file in files) - self._left_from
        has_more = next(self._candidates(), None) is not None
        if not rows or (has_more and not new):
            return None
        if has_more and rows > self._batch_size:
            rows -= rows % self._batch_size
        recorded = TakenGroup(
            first_step=self._step,
            steps=-(-rows // self._batch_size),
            files=[TakenFile(arrival=x, checksum=y.checksum, rows=y.rows) for x, y in files],
            first_row=self._left_from,
            rows=rows,
            taken_files=self._state.taken_files + len(new),
        )
        group = self._group_of(recorded, files)
        self._journal.write_group(recorded)
        self._groups.append(recorded)
        self._settle(recorded)
        self._offered = [arrival for arrival in self._offered if arrival not in self._ready]
        self._ready = {}
        self._step = recorded.last_step
        self._hand_out(recorded, files)
        return group

    @property
    def has_run_out(self) -> bool:
        """Whether nothing that has arrived is left to take, apart from files that must wait."""
        return not (self._replays or self._ready or self._left or next(self._candidates(), None))

    def release(self, step: int) -> None:
        """Forget the groups that no resume from `step` on needs, and list their files for users."""
        self._write_state()
        while self._groups and not self._groups[0].is_needed_from(step):
            self._journal.remove(self._groups[0].name)
            self._groups.popleft()
        needed = {file.arrival.path for group in self._groups for file in group.files}
        deletable = (path for path in self._source.taken() if path not in needed)
        self._journal.write_deletable(islice(deletable, MAX_DELETABLE))

    def status(self) -> IntakeStatus:
        replayed = [file.arrival for group in self._replays for file in group.files]
        untaken = [*replayed, *(x for x in self._offered if x not in self._waiting)]
        troubles: tuple[Trouble, ...] = ("bad", "late", "changed")
        counts = {
            "taken_files": self._state.taken_files,
            "backlog_files": len(untaken),
            "waiting_files": len(self._waiting),
        } | {f"{kind}_files": self._state.troubled_files.get(kind, 0) for kind in troubles}
        ends = [self._groups[n].files for n in (0, -1)] if self._groups else [[], []]
        first, last = ([file.arrival for file in files] for files in ends)
        return IntakeStatus(
            counts,
            oldest_untaken=min(_times([*untaken, *(x.arrival for x in self._left)]), default=None),
            oldest_needed=min(_times(first), default=None),
            newest=max(_times([*untaken, *last]), default=None),
        )

    def _check_record(self, step: int) -> None:
        """Refuse a record that lacks any group from `step` on."""
        folder = self._journal.folder
        if self._state.position is None and (step or self._groups):
            raise lost_record(f"{folder} has no state.json")
        reached = step
        for group in self._replays:
            if group.first_step > reached:
                break
            reached = group.last_step
        ends = [self._state.step, *(group.last_step for group in self._groups)]
        if reached != max(ends):
            raise lost_record(f"{folder} has no group with step {min(reached, max(ends)) + 1}")

    def _settle(self, group: TakenGroup) -> None:
        # The files that it has from the group before were settled with that one.
        count = group.taken_files - self._state.taken_files
        for file in group.files[len(group.files) - count :]:
            self._source.settle(file.arrival, is_taken=True)
        self._state.step = group.last_step
        self._state.taken_files = group.taken_files

    def _group_of(self, recorded: TakenGroup, files: list[_Ready]) -> Group:
        spec = self._checker.spec
        whole = Dataset(part for file in files for part in file.sound.parts)
        dataset = Dataset(whole.between(recorded.first_row, recorded.first_row + recorded.rows))
        oldest = min(_times(file.arrival for file in files))
        labels = item_counts(spec, dataset, self._run)[0] if spec.retrieval else None
        return Group(recorded.first_step, recorded.last_step, dataset, oldest, labels)

    def _hand_out(self, recorded: TakenGroup, files: list[_Ready]) -> None:
        """Keep a group's files while it is trained on, and those of the rows that it leaves."""
        stop = recorded.first_row + recorded.rows
        left = deque(files)
        while left and left[0].sound.rows <= stop:
            stop -= left.popleft().sound.rows
        self._left = list(left)
        self._left_from = stop
        self._in_training = files

    def _candidates(self) -> Iterator[Arrival]:
        """Yield the arrivals that are due for a check."""
        now = time.monotonic()
        for arrival in self._offered:
            waiting = self._waiting.get(arrival)
            if arrival not in self._ready and not (waiting and waiting.retry_at > now):
                yield arrival

    def _unchecked(self) -> list[Arrival]:
        """Return the next arrivals to check, as far as the next group has room for them."""
        if self._ready or self._waiting:  # some may have changed or gone since their check
            offered = set(self._offered)
            self._ready = {x: sound for x, sound in self._ready.items() if x in offered}
            self._waiting = {x: times for x, times in self._waiting.items() if x in offered}
        return first_within(self._candidates(), self._most_bytes, list(self._ready))

    def _check(self, arrivals: list[Arrival]) -> bool:
        verdicts: list[Verdict] = self._run(self._checker.jobs(arrivals)) if arrivals else []
        now = time.monotonic()
        settled = set()
        for arrival, verdict in zip(arrivals, verdicts, strict=True):
            waiting = self._waiting.pop(arrival, None)
            since = waiting.since if waiting else now
            is_given_up = now - since >= UNFINISHED_SECONDS
            # A table's log goes on offering a file that was vacuumed before it could be read.
            if isinstance(verdict, Unreachable) and not (is_given_up and _is_missing(arrival)):
                self._waiting[arrival] = _Waiting(since, now + RETRY_SECONDS)
                if waiting:  # the first time, it has most likely just been renamed
                    self._warn(f"{verdict.reason} It is tried again until it can be read.")
            elif isinstance(verdict, Unfinished) and not is_given_up:
                self._waiting[arrival] = _Waiting(since, since + UNFINISHED_SECONDS)
            elif isinstance(verdict, Sound) and verdict.rows:
                self._ready[arrival] = verdict
            else:
                self._source.settle(arrival, is_taken=False)
                self._is_state_stale = True
                settled.add(arrival)
                if not isinstance(verdict, Sound):
                    text = f"{verdict.reason} The file is set aside, until it changes."
                    self._alert("bad", [arrival.path], text)
            if isinstance(verdict, Sound) and (skipped := sum(x.skipped for x in verdict.parts)):
                self._warn(f"{arrival.path}: skipping {skipped:,} rows with the wrong fields.")
        if settled:
            self._offered = [arrival for arrival in self._offered if arrival not in settled]
            self._is_cache_stale = True
        return bool(arrivals)

    def _prepare_replay(self) -> bool:
        """Convert the next recorded group's files again, which must be as they were."""
        if self._replayed is not None:
            return False
        group = self._replays[0]
        verdicts: list[Verdict] = self._run(self._checker.jobs([x.arrival for x in group.files]))
        files = []
        for file, verdict in zip(group.files, verdicts, strict=True):
            if fault := _replay_fault(file, verdict):
                folder = self._journal.folder
                remedy = "start a new run with run.init_from set to this one"
                raise UserError(
                    f"data.train: {file.arrival.path} {fault}, and the run has yet to train on it "
                    f"again, after step {max(group.first_step, self._step)}. Put it back as it was "
                    f"or, to do without it, {remedy if self._resumes else f'remove {folder}'}. "
                    f"Only the files that {folder.path(DELETABLE)} lists may go."
                )
            assert isinstance(verdict, Sound)
            files.append(_Ready(file.arrival, verdict))
        self._replayed = files
        return True

    def _alert(self, trouble: Trouble, paths: Sequence[str], text: str) -> None:
        state = self._state
        state.troubled_files[trouble] = state.troubled_files.get(trouble, 0) + len(paths)
        when = datetime.now(UTC).isoformat(timespec="seconds")
        state.alerts = [*state.alerts, f"{when} {text}"][-KEPT_ALERTS:]
        self._is_state_stale = True
        self._warn(text)

    def _write_state(self) -> None:
        self._state.position = self._source.position()
        self._journal.write_state(self._state)
        self._is_state_stale = False

    def _clean_cache(self) -> None:
        """Remove the converted files that neither this group nor the next one has."""
        held = (*self._in_training, *self._left, *(self._replayed or ()))
        sounds = (*self._ready.values(), *(file.sound for file in held))
        in_use = {part.path for sound in sounds for part in sound.parts}
        with self._journal.while_open(), storage_threads(THREADS, "cache") as pool:
            unused = (name for name in self._cache.names() if self._cache.path(name) not in in_use)
            list(pool.map(self._cache.remove, unused))
        self._is_cache_stale = False


def first_within(
    arrivals: Iterable[Arrival], most_bytes: float, earlier: Sequence[Arrival] = ()
) -> list[Arrival]:
    """Return the first arrivals that fit in a group with the `earlier` ones. One always fits."""
    size = sum(arrival.bytes for arrival in earlier)
    chosen: list[Arrival] = []
    for arrival in islice(arrivals, MAX_GROUP_FILES - len(earlier)):
        size += arrival.bytes
        if size > most_bytes and (chosen or earlier):
            break
        chosen.append(arrival)
    return chosen


def _replay_fault(file: TakenFile, verdict: Verdict) -> str | None:
    """Say why a file cannot be replayed, if so. Raise an `OSError` if its storage is at fault."""
    if isinstance(verdict, Sound) and verdict.checksum == file.checksum:
        return None if verdict.rows == file.rows else "now gives other rows"
    if isinstance(verdict, Unreachable):
        if _is_missing(file.arrival):
            return "is missing"
        if not verdict.has_changed:
            raise OSError(verdict.reason)
    if isinstance(verdict, Bad):
        return f"can no longer be read ({verdict.reason})"
    return "has changed"


def _is_missing(arrival: Arrival) -> bool:
    return bool(kind_of(arrival.path) == fs.FileType.NotFound)


def _times(arrivals: Iterable[Arrival]) -> Iterator[float]:
    return (arrival.modified / 1e9 for arrival in arrivals)
