"""Proves a program free of races, given that its stages do what they declare.

It trusts nothing of how the program was derived: it replays the instructions, and keeps for each
lane the set of tasks that are sure to be over before the lane's next work starts.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product, starmap
from typing import NamedTuple

from trainer.pipeline.compiler import Instruction, Program
from trainer.pipeline.schedule import HOST, THREAD_LANES
from trainer.pipeline.stage import Declarations, Memory


class ScheduleError(Exception):
    """A fault in a schedule or in the program made from it, never in what a user gave."""


def check(program: Program) -> None:
    """Check every run too short to settle, and one long enough to stand for all longer ones."""
    for batches in (*range(1, program.settled + 2), 2 * program.settled):
        check_run(program.instructions(batches), program.declarations, batches)


def check_run(
    instructions: Iterable[Instruction], declarations: Declarations, batches: int
) -> None:
    replay = _Replay(declarations)
    for action, lane, name, batch in instructions:
        getattr(replay, action)(lane, name, batch)
    replay.finish(batches)


class _Task(NamedTuple):
    stage: str
    batch: int

    def __str__(self) -> str:
        return f"{self.stage} of batch {self.batch}"


class _Replay:
    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._over: dict[str, set[_Task]] = defaultdict(set)  # by lane
        self._over_with: dict[_Task, set[_Task]] = {}
        self._lanes: dict[_Task, str] = {}
        self._last: dict[str, _Task] = {}  # by lane
        self._touched: dict[Memory, list[tuple[_Task, bool]]] = defaultdict(list)
        self._released: dict[Memory, str] = {}  # and when, in words
        self._delivered: list[int] = []

    def wait(self, lane: str, stage: str, batch: int) -> None:
        task = _Task(stage, batch)
        if task not in self._over_with:
            raise ScheduleError(f"The {lane} lane waits for {task}, which has not been issued.")
        self._over[lane] |= self._over_with[task]

    def run(self, lane: str, stage: str, batch: int) -> None:
        task = _Task(stage, batch)
        declared = self._declarations.stages[stage]
        if task in self._lanes:
            raise ScheduleError(f"{task} runs twice.")
        if declared.collective and lane in THREAD_LANES:
            raise ScheduleError(f"{stage} is a collective, which only the host may issue.")
        over = self._over[lane] | self._over[HOST]
        for name in declared.reads:
            if name not in self._declarations.writers:
                raise ScheduleError(f"`{name}` is read by {stage}, but no stage writes it.")
            writer = _Task(self._declarations.writers[name], batch)
            if writer not in (self._over[HOST] if name in declared.on_host else over):
                raise ScheduleError(f"`{name}` may be read by {task} before {writer} writes it.")
        self._check_turns(task, over)
        for memory, changes in self._declarations.touches(stage, batch).items():
            if memory in self._released:
                when = self._released[memory]
                raise ScheduleError(f"`{memory.name}` is released {when}, but {task} reads it.")
            for other, changed in self._touched[memory]:
                if (changes or changed) and other not in over:
                    raise ScheduleError(
                        f"`{memory.name}` may be touched at once by {other} and {task}, "
                        "and one of them changes it."
                    )
            self._touched[memory].append((task, changes))
        self._over[lane] = over | {task}
        self._over_with[task] = over | {task}
        self._lanes[task], self._last[lane] = lane, task

    def _check_turns(self, task: _Task, over: set[_Task]) -> None:
        declared = self._declarations.stages[task.stage]
        for name in declared.holds:
            if (taker := _Task(self._declarations.takers[name], task.batch)) not in over:
                raise ScheduleError(f"`{name}` may be used by {task} before {taker} fills it.")
        for name, distance in declared.takes:
            batches = range(task.batch - distance + 1)
            for holder in starmap(_Task, product(self._declarations.holders(name), batches)):
                if holder not in over:
                    raise ScheduleError(
                        f"`{name}` may be evicted by {task} before {holder} is done with it."
                    )

    def release(self, lane: str, name: str, batch: int) -> None:
        buffer = Memory(name, batch)
        writer = _Task(self._declarations.writers[name], batch)
        made_on = self._lanes.get(writer)
        if lane != (HOST if made_on in THREAD_LANES else made_on) or buffer in self._released:
            raise ScheduleError(f"`{name}`, from {writer}, is not the {lane} lane's to release.")
        when = f"after {self._last[lane]}" if lane in self._last else f"by the {lane}"
        for task, _ in self._touched[buffer]:
            if task not in self._over[lane] and task not in self._over[HOST]:
                raise ScheduleError(
                    f"`{name}`, written by {writer}, is released {when} while {task} may still "
                    f"read it on the {self._lanes[task]} lane."
                )
        self._released[buffer] = when

    def deliver(self, lane: str, _: str, batch: int) -> None:
        for stage in self._declarations.stages.values():
            if (task := _Task(stage.name, batch)) not in self._over[HOST]:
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
