"""Turns a schedule into a program: the waits, runs and releases that the host issues, in order.

A lane's allocator gives freed memory to the lane's next work at once. So a buffer is released only
when the lane that made it is known to be past every use of it, on any lane. That needs no wait of
its own, and unlike `record_stream` it does not make memory depend on how far the host runs ahead.

In a graphed program, each stretch of rows that needs nothing of the host is a `Segment`.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, takewhile
from typing import Literal, NamedTuple

from trainer.pipeline.schedule import GRAPHS, HOST, LaneKind, LaneSpec, Row, Schedule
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


class Segment(NamedTuple):
    """Instructions for streams alone, which can be captured as one graph.

    Its `lanes` begin after all earlier work of `GRAPHS`, whose later work follows all of theirs.
    A wait from outside for any of its stages is a wait for all of them.
    """

    number: int  # among its tick's segments
    lanes: tuple[LaneSpec, ...]
    body: tuple[Instruction, ...]  # with batches counted from `tick`
    tick: int = 0
    repeats: bool = False  # whether it is part of the steady state, in which all ticks are alike

    def instructions(self) -> Iterator[Instruction]:
        return (each._replace(batch=self.tick + each.batch) for each in self.body)


Item = Instruction | Segment


def always(batches: int) -> bool:
    """Allow a run any number of batches."""
    return True


class Program:
    """A schedule's instructions, for a run of any length."""

    def __init__(
        self, schedule: Schedule, declarations: Declarations, graphed: bool = False
    ) -> None:
        self.declarations = declarations
        leads = [row.lead for row in schedule]
        self._first_tick = -max(leads)
        # A batch is in flight for so many ticks.
        self.depth = max(leads) - min(leads) + RUN_AHEAD + 1
        # With this many batches, the pipeline reaches its steady state before it starts to drain.
        self.settled = self.depth + 3
        self.first_repeat = self._first_tick + self.settled  # the first tick of that state
        captured = _captured(schedule, declarations) if graphed else []
        schedule = tuple(_placed(row, captured, declarations) for row in schedule)
        # Item n has the ticks of a run of n batches.
        self._ticks = [
            list(_Compiler(schedule, declarations, captured).ticks(n))
            for n in range(self.settled + 1)
        ]
        items = chain.from_iterable(chain.from_iterable(self._ticks))
        # Only these stages need their end marked, which takes an event on a GPU.
        self.awaited = {x.name for x in items if isinstance(x, Instruction) and x.action == "wait"}

    def instructions(self, batches: int, allows: Callable[[int], bool] = always) -> Iterator[Item]:
        """Fill, run and drain. A long run repeats the last tick before the drain.

        `allows(n)` is asked before anything commits the run to n batches, and may end it there.
        """
        ticks: Iterable[list[Item]]
        if not batches or not allows(min(batches, self.settled)):
            return
        if batches <= self.settled:
            ticks = self._ticks[batches]
        else:
            fill = self._ticks[-1][: self.settled]
            drain = self._ticks[-1][self.settled :]
            more = takewhile(allows, range(self.settled + 1, batches + 1))
            steady = [x._replace(repeats=True) if isinstance(x, Segment) else x for x in fill[-1]]
            ticks = chain(fill, (steady for _ in more), drain)
        for tick, items in enumerate(ticks, self._first_tick):
            for item in items:
                if isinstance(item, Segment):
                    yield item._replace(tick=tick)
                else:
                    yield Instruction(item.action, item.lane, item.name, tick + item.batch)


def _captured(schedule: Schedule, declarations: Declarations) -> list[Row]:
    """Return the rows that a graph can stand in for."""
    on_streams = (row for row in schedule if row.lane.kind is LaneKind.STREAM)
    return [row for row in on_streams if not declarations.stages[row.stage].eager]


def _placed(row: Row, captured: list[Row], declarations: Declarations) -> Row:
    """Move an eager row between the graphs if it shares a stream, or their memory, with them."""
    if row in captured or row.lane.kind is not LaneKind.STREAM:
        return row
    reads = declarations.read_on_device(row.stage)
    writers = {declarations.writers[x] for name in reads for x in declarations.behind(name)}
    if any(other.lane == row.lane or other.stage in writers for other in captured):
        return row._replace(lane=GRAPHS)
    return row


# For each lane, the number of its last task that is known to be done.
_Clock = Counter[LaneSpec]


@dataclass
class _Task:
    number: int  # in the order of issue
    stage: str
    batch: int
    lane: LaneSpec
    clock: _Clock  # what is done once it is


class _Compiler:
    """Writes the instructions of one run, keeping a vector clock for each lane."""

    def __init__(self, rows: Schedule, declarations: Declarations, captured: list[Row]) -> None:
        self._rows = rows
        self._captured = set(captured)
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

    def ticks(self, batches: int) -> Iterator[list[Item]]:
        """Yield each tick's instructions, with batches counted from the tick's number."""
        leads = [row.lead for row in self._rows]
        last = batches - min(leads)  # this tick only delivers
        issued = deque[int]()  # batches whose stages are all issued, and that are not delivered
        for tick in range(-max(leads), last + 1):
            items: list[Item] = []
            due = [row for row in self._rows if 0 <= tick + row.lead < batches]
            for is_captured, rows in groupby(due, self._captured.__contains__):
                if is_captured:
                    number = sum(isinstance(item, Segment) for item in items)
                    items += self._segment(number, list(rows), tick)
                else:
                    for stage, lead, lane in rows:
                        items += self._run(stage, tick + lead, lane)
            if 0 <= tick + min(leads) < batches:
                issued.append(tick + min(leads))
            while len(issued) > (RUN_AHEAD if tick < last else 0):
                items += self._wait(HOST, self._tasks[issued[0]].values())
                items.append(Instruction("deliver", HOST, "", issued.popleft()))
            yield [x if isinstance(x, Segment) else x._replace(batch=x.batch - tick) for x in items]

    def _segment(self, number: int, rows: list[Row], tick: int) -> Iterator[Item]:
        """A graph cannot wait for anything outside it, so all such waits come before it."""
        for stage, lead, _ in rows:
            yield from self._wait_for_earlier(stage, tick + lead, GRAPHS)
        lanes = tuple(dict.fromkeys(row.lane for row in rows))
        for lane in lanes:
            self._clocks[lane] = self._clocks[lane] | self._clocks[GRAPHS]
        body = [x for stage, lead, lane in rows for x in self._run(stage, tick + lead, lane)]
        yield Segment(number, lanes, tuple(x._replace(batch=x.batch - tick) for x in body))

        self._count += 1
        clock = self._clocks[GRAPHS] | Counter({GRAPHS: self._count})
        for lane in lanes:
            clock |= self._clocks[lane]
        # Those lanes have no work but in segments, so their next work follows this one too.
        self._clocks.update(dict.fromkeys((*lanes, GRAPHS), clock))
        for stage, lead, _ in rows:
            task = self._tasks[tick + lead][stage]
            task.number = self._count
            task.lane = GRAPHS
            task.clock = clock
        yield from self._release()

    def _wait_for_earlier(self, stage: str, batch: int, lane: LaneSpec) -> Iterator[Instruction]:
        """A task follows each earlier one that touches the same memory, if either changes it."""
        declared = self._declarations.stages[stage]
        earlier = [
            task
            for memory, changes in self._declarations.touches(stage, batch).items()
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

    def _run(self, stage: str, batch: int, lane: LaneSpec) -> Iterator[Instruction]:
        yield from self._wait_for_earlier(stage, batch, lane)
        yield Instruction("run", lane, stage, batch)

        self._count += 1
        self._clocks[lane] = self._clocks[lane] | Counter({lane: self._count})
        task = _Task(self._count, stage, batch, lane, self._clocks[lane])
        self._tasks[batch][stage] = task
        for name in self._declarations.stages[stage].writes:
            if name not in self._declarations.results:
                # What a thread frees, any thread may get next.
                self._owners[Memory(name, batch)] = HOST if lane.is_thread else lane
        for memory, changes in self._declarations.touches(stage, batch).items():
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
