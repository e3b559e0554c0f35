"""Proves a program free of races, given that its stages do what they declare.

It trusts nothing of how the compiler derived the program. It replays the instructions, and keeps
for each lane the set of tasks that are sure to be done before the lane's next work starts.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product, starmap
from typing import NamedTuple

from trainer.pipeline.compiler import Item, Program, Segment
from trainer.pipeline.schedule import GRAPHS, HOST, LaneKind, LaneSpec, Schedule
from trainer.pipeline.stage import Declarations, Memory, ScheduleError


def check_names(schedule: Schedule, declarations: Declarations) -> None:
    """Refuse any name that refers to nothing. The compiler relies on this."""
    _check_buffers(declarations)
    lanes = {HOST.name: HOST, GRAPHS.name: GRAPHS}
    for stage, _, lane in schedule:
        if stage not in declarations.stages:
            raise ScheduleError(f"The schedule has a row for {stage}, which is not a stage.")
        if not (isinstance(lane, LaneSpec) and isinstance(lane.kind, LaneKind)):
            raise ScheduleError(f"{stage} is on {lane!r}, which is not a LaneSpec with a LaneKind.")
        if lanes.setdefault(lane.name, lane) != lane:
            raise ScheduleError(f"Two different lanes are called {lane}.")
        if lane.kind is LaneKind.HOST and lane != HOST:
            raise ScheduleError(f"{stage} is on {lane}, but there is only one host lane.")
    scheduled = {row.stage for row in schedule}
    for stage in declarations.stages:
        if stage not in scheduled:
            raise ScheduleError(f"The schedule has no row for {stage}.")


def _check_buffers(declarations: Declarations) -> None:
    for stage in declarations.stages.values():
        for name in stage.reads:
            if name not in declarations.writers:
                raise ScheduleError(f"`{name}` is read by {stage.name}, but no stage writes it.")
        for pool in stage.holds:
            if pool not in declarations.takers:
                raise ScheduleError(f"`{pool}` is held by {stage.name}, but no stage takes it.")
    for name in declarations.results:
        if name not in declarations.writers:
            raise ScheduleError(f"`{name}` is a result, but no stage writes it.")


def check(program: Program) -> None:
    """Check every run too short for a steady state, and one that stands for all longer ones."""
    for batches in (*range(1, program.settled + 2), 2 * program.settled):
        check_run(program.instructions(batches), program.declarations, batches)


def check_run(instructions: Iterable[Item], declarations: Declarations, batches: int) -> None:
    """Raise a `ScheduleError` at the first fault in the instructions for so many batches."""
    replay = _Replay(declarations)
    for item in instructions:
        if isinstance(item, Segment):
            replay.segment(item)
        else:
            getattr(replay, item.action)(item.lane, item.name, item.batch)
    replay.finish(batches)


class _Task(NamedTuple):
    stage: str
    batch: int

    def __str__(self) -> str:
        return f"{self.stage} of batch {self.batch}"


class _Replay:
    """Has a method for a segment, and for each action of an instruction."""

    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._done: dict[LaneSpec, set[_Task]] = defaultdict(set)  # before a lane's next work
        self._done_with: dict[_Task, set[_Task]] = {}  # once a task is done
        self._lanes: dict[_Task, LaneSpec] = {}
        self._last: dict[LaneSpec, _Task] = {}
        # Each task that has touched the memory, with whether it changed it.
        self._touched: dict[Memory, list[tuple[_Task, bool]]] = defaultdict(list)
        self._released: dict[Memory, str] = {}  # and when, in words
        self._delivered: list[int] = []
        # The stream lanes that run anything in segments, and those that do outside them.
        self._in_segments: dict[bool, set[LaneSpec]] = {True: set(), False: set()}
        self._is_in_segment = False

    def segment(self, segment: Segment) -> None:
        """A replay repeats only the streams' work, and has no waits but those among its stages."""
        inside: list[_Task] = []
        for lane in segment.lanes:
            self._done[lane] |= self._done[GRAPHS]
        self._is_in_segment = True
        for action, lane, name, batch in segment.instructions():
            task = _Task(name, batch)
            if action != "release" and lane not in segment.lanes:
                raise ScheduleError(f"A graph cannot hold the {lane} lane's {action} of {task}.")
            if action == "wait" and task not in inside:
                raise ScheduleError(f"A graph cannot wait for {task}, which is outside it.")
            if action == "run":
                if self._declarations.stages[name].eager or lane.kind is not LaneKind.STREAM:
                    raise ScheduleError(f"{task} needs the host, but is in a graph.")
                inside.append(task)
            getattr(self, action)(lane, name, batch)
        self._is_in_segment = False
        done = self._done[GRAPHS].union(*(self._done[lane] for lane in segment.lanes))
        self._done.update({lane: set(done) for lane in (*segment.lanes, GRAPHS)})
        self._done_with.update(dict.fromkeys(inside, done))

    def wait(self, lane: LaneSpec, stage: str, batch: int) -> None:
        task = _Task(stage, batch)
        if task not in self._done_with:
            raise ScheduleError(f"The {lane} lane waits for {task}, which has not been issued.")
        self._done[lane] |= self._done_with[task]

    def run(self, lane: LaneSpec, stage: str, batch: int) -> None:
        task = _Task(stage, batch)
        declared = self._declarations.stages[stage]
        if task in self._lanes:
            raise ScheduleError(f"{task} runs twice.")
        if declared.collective and lane.is_thread:
            raise ScheduleError(f"{stage} is a collective, which only the host may issue.")
        if lane in self._in_segments[not self._is_in_segment]:  # a replay bypasses its stream
            raise ScheduleError(f"The {lane} lane runs stages both in graphs and outside them.")
        self._in_segments[self._is_in_segment].add(lane)
        done = self._done[lane] | self._done[HOST]
        for name in declared.reads:
            writer = _Task(self._declarations.writers[name], batch)
            if writer not in (self._done[HOST] if name in declared.on_host else done):
                raise ScheduleError(f"`{name}` may be read by {task} before {writer} writes it.")
        self._check_pools(task, done)
        for memory, changes in self._declarations.touches(stage, batch).items():
            if memory in self._released:
                when = self._released[memory]
                raise ScheduleError(f"`{memory.name}` is released {when}, but {task} reads it.")
            for other, changed in self._touched[memory]:
                if (changes or changed) and other not in done:
                    raise ScheduleError(
                        f"`{memory.name}` may be touched at once by {other} and {task}, "
                        "and one of them changes it."
                    )
            self._touched[memory].append((task, changes))
        self._done[lane] = done | {task}
        self._done_with[task] = done | {task}
        self._lanes[task] = lane
        self._last[lane] = task

    def _check_pools(self, task: _Task, done: set[_Task]) -> None:
        declared = self._declarations.stages[task.stage]
        for pool in declared.holds:
            taker = _Task(self._declarations.takers[pool], task.batch)
            if taker not in done:
                raise ScheduleError(f"`{pool}` may be used by {task} before {taker} fills it.")
        for pool, distance in declared.takes:
            batches = range(task.batch - distance + 1)
            for holder in starmap(_Task, product(self._declarations.holders(pool), batches)):
                if holder not in done:
                    raise ScheduleError(
                        f"`{pool}` may be evicted by {task} before {holder} is done with it."
                    )

    def release(self, lane: LaneSpec, name: str, batch: int) -> None:
        buffer = Memory(name, batch)
        writer = _Task(self._declarations.writers[name], batch)
        made_on = self._lanes.get(writer)
        owner = HOST if made_on and made_on.is_thread else made_on
        if lane != owner or buffer in self._released:
            raise ScheduleError(f"`{name}`, from {writer}, is not the {lane} lane's to release.")
        when = f"after {self._last[lane]}" if lane in self._last else f"by the {lane}"
        for task, _ in self._touched[buffer]:
            if task not in self._done[lane] and task not in self._done[HOST]:
                raise ScheduleError(
                    f"`{name}`, written by {writer}, is released {when} while {task} may still "
                    f"read it on the {self._lanes[task]} lane."
                )
        self._released[buffer] = when

    def deliver(self, lane: LaneSpec, _: str, batch: int) -> None:
        for stage in self._declarations.stages.values():
            task = _Task(stage.name, batch)
            if task not in self._done[HOST]:
                raise ScheduleError(f"Batch {batch} is delivered while {task} may not be done.")
            for name in stage.writes:
                released = Memory(name, batch) in self._released
                if released == (name in self._declarations.results):
                    fault = "is released before its delivery" if released else "is never released"
                    raise ScheduleError(f"`{name}`, written by {task}, {fault}.")
        self._delivered.append(batch)

    def finish(self, batches: int) -> None:
        if self._delivered != list(range(batches)):
            raise ScheduleError(f"A run of {batches} batches delivers {self._delivered}.")
