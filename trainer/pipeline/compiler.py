"""Turns a schedule into a program: the waits, runs and releases that the host issues, in order.

A lane's allocator gives freed memory to the lane's next work at once. So a buffer is released only
when the lane that made it is known to be past every use of it, on any lane. That needs no wait of
its own, and unlike `record_stream` it does not make memory depend on how far the host runs ahead.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, takewhile
from typing import Literal, NamedTuple

from trainer.pipeline.schedule import HOST, LaneSpec, Schedule
from trainer.pipeline.stage import Declarations, Memory

# How many steps the host may issue beyond the last that it has seen finish. This keeps the device
# busy, and bounds the batches in flight.
RUN_AHEAD = 2


class Instruction(NamedTuple):
    """Make `lane` wait for or run a stage, release a buffer, or deliver a batch's results."""

    action: Literal["wait", "run", "release", "deliver"]
    lane: LaneSpec
    name: str  # of the stage or the buffer
    batch: int


def always(batches: int) -> bool:
    """Allow a run any number of batches."""
    return True


class Program:
    """A schedule's instructions, for a run of any length."""

    def __init__(self, schedule: Schedule, declarations: Declarations) -> None:
        self.declarations = declarations
        leads = [row.lead for row in schedule]
        self._first_tick = -max(leads)
        # With this many batches, the pipeline reaches its steady state before it starts to drain.
        self.settled = max(leads) - min(leads) + RUN_AHEAD + 4
        # Item n has the ticks of a run of n batches.
        self._ticks = [
            list(_Compiler(schedule, declarations).ticks(n)) for n in range(self.settled + 1)
        ]
        instructions = chain.from_iterable(chain.from_iterable(self._ticks))
        # Only these stages need their end marked, which takes an event on a GPU.
        self.awaited = {each.name for each in instructions if each.action == "wait"}

    def instructions(
        self, batches: int, allows: Callable[[int], bool] = always
    ) -> Iterator[Instruction]:
        """Fill, run and drain. A long run repeats the last tick before the drain.

        `allows(n)` is asked before anything commits the run to n batches, and may end it there.
        """
        ticks: Iterable[list[Instruction]]
        if not batches or not allows(min(batches, self.settled)):
            return
        if batches <= self.settled:
            ticks = self._ticks[batches]
        else:
            fill = self._ticks[-1][: self.settled]
            drain = self._ticks[-1][self.settled :]
            more = takewhile(allows, range(self.settled + 1, batches + 1))
            ticks = chain(fill, (fill[-1] for _ in more), drain)
        for tick, instructions in enumerate(ticks, self._first_tick):
            for action, lane, name, lead in instructions:
                yield Instruction(action, lane, name, tick + lead)


# For each lane, the number of its last task that is known to be done.
_Clock = Counter[LaneSpec]


class _Task(NamedTuple):
    number: int  # in the order of issue
    stage: str
    batch: int
    lane: LaneSpec
    clock: _Clock  # what is done once it is


class _Compiler:
    """Writes the instructions of one run, keeping a vector clock for each lane."""

    def __init__(self, rows: Schedule, declarations: Declarations) -> None:
        self._rows = rows
        self._declarations = declarations
        self._clocks: dict[LaneSpec, _Clock] = defaultdict(Counter)
        self._tasks: dict[int, dict[str, _Task]] = defaultdict(dict)  # by batch and stage
        self._count = 0
        # Each task that has touched the memory, with whether it changed it.
        self._touched: dict[Memory, list[tuple[_Task, bool]]] = defaultdict(list)
        # How many stages touch each buffer of a batch, counted for batch 0.
        self._uses = Counter(m for row in rows for m in declarations.touches(row.stage, 0))
        self._owners: dict[Memory, LaneSpec] = {}  # the lane that releases each buffer
        self._spent: list[Memory] = []  # every use of these is issued, but may not be over

    def ticks(self, batches: int) -> Iterator[list[Instruction]]:
        """Yield each tick's instructions, with batches counted from the tick's number."""
        leads = [row.lead for row in self._rows]
        last = batches - min(leads)  # this tick only delivers
        issued = deque[int]()  # batches whose stages are all issued, and that are not delivered
        for tick in range(-max(leads), last + 1):
            instructions: list[Instruction] = []
            for stage, lead, lane in self._rows:
                batch = tick + lead
                if 0 <= batch < batches:
                    instructions += self._run(stage, batch, lane)
                    if len(self._tasks[batch]) == len(self._rows):
                        issued.append(batch)
            while len(issued) > (RUN_AHEAD if tick < last else 0):
                instructions += self._wait(HOST, self._tasks[issued[0]].values())
                instructions.append(Instruction("deliver", HOST, "", issued.popleft()))
            yield [i._replace(batch=i.batch - tick) for i in instructions]

    def _run(self, stage: str, batch: int, lane: LaneSpec) -> Iterator[Instruction]:
        """A task follows each earlier one that touches the same memory, if either changes it."""
        declared = self._declarations.stages[stage]
        touches = self._declarations.touches(stage, batch)
        earlier = [
            task
            for memory, changes in touches.items()
            for task, changed in self._touched[memory]
            if changes or changed
        ]
        for pool, distance in declared.takes:
            earlier += [task for task, _ in self._touched[Memory(pool, batch - distance)]]
        for_host: list[_Task] = []
        for name in declared.on_host:
            for_host += [task for task, changed in self._touched[Memory(name, batch)] if changed]
        if not lane.is_thread:  # a stream cannot wait for a thread
            for_host += [task for task in earlier if task.lane.is_thread]
        yield from self._wait(HOST, for_host)
        yield from self._wait(lane, earlier)
        yield Instruction("run", lane, stage, batch)

        self._count += 1
        self._clocks[lane] = self._clocks[lane] | Counter({lane: self._count})
        task = _Task(self._count, stage, batch, lane, self._clocks[lane])
        self._tasks[batch][stage] = task
        for name in declared.writes:
            if name not in self._declarations.results:
                # What a thread frees, any thread may get next.
                self._owners[Memory(name, batch)] = HOST if lane.is_thread else lane
        for memory, changes in touches.items():
            self._touched[memory].append((task, changes))
            all_issued = len(self._touched[memory]) == self._uses[memory._replace(batch=0)]
            if all_issued and memory in self._owners:
                self._spent.append(memory)
        yield from self._release()

    def _wait(self, lane: LaneSpec, tasks: Iterable[_Task]) -> Iterator[Instruction]:
        """Wait for the latest task first, as that may make the other waits needless."""
        for task in sorted(tasks, key=lambda task: -task.number):
            if not self._is_past(lane, task):
                self._clocks[lane] = self._clocks[lane] | task.clock
                yield Instruction("wait", lane, task.stage, task.batch)
                yield from self._release()

    def _release(self) -> Iterator[Instruction]:
        """Release each buffer whose owner is now past all its uses."""
        for buffer in list(self._spent):
            owner = self._owners[buffer]
            if all(self._is_past(owner, task) for task, _ in self._touched[buffer]):
                assert buffer.batch is not None
                self._spent.remove(buffer)
                yield Instruction("release", owner, buffer.name, buffer.batch)

    def _is_past(self, lane: LaneSpec, task: _Task) -> bool:
        """Return whether the lane's next work follows the task, by its own waits or the host's."""
        return task.number <= max(self._clocks[lane][task.lane], self._clocks[HOST][task.lane])
