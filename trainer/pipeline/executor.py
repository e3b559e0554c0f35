"""Runs a schedule of stages: it issues the checked program's instructions to the lanes."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

from trainer.pipeline.checker import check, check_names
from trainer.pipeline.compiler import Instruction, Program, Segment, always
from trainer.pipeline.lanes import Lane, Mark
from trainer.pipeline.replay import Replayer
from trainer.pipeline.schedule import GRAPHS, HOST, LaneSpec, Schedule
from trainer.pipeline.stage import Declarations, Stage
from trainer.pipeline.timer import Stopwatch
from trainer.pipeline.work import Buffer, InFlight, Work

_Marks = dict[int, dict[str, Mark]]  # the ends of stages, by batch and name


@cache
def checked_program(
    schedule: Schedule, stages: tuple[Stage, ...], results: tuple[str, ...], graphed: bool = False
) -> Program:
    """Compile a schedule. Raise a `ScheduleError` if it has an unknown name or a race."""
    declarations = Declarations(stages, results)
    check_names(schedule, declarations)
    program = Program(schedule, declarations, graphed)
    check(program)
    return program


class Executor:
    """A pipeline that is ready to run, any number of times. The calling thread is its host."""

    def __init__(
        self,
        schedule: Schedule,
        stages: tuple[Stage, ...],
        results: tuple[str, ...],
        context: object,
        lanes: Callable[[LaneSpec], Lane],
        stopwatch: Stopwatch | None = None,
        shapes: Callable[[], Hashable] | None = None,
        keeps_graphs: bool = False,
    ) -> None:
        """`results` names the buffers to yield, and `context` is each stage's first argument.

        `lanes` must return the same lane whenever it gets the same spec. With `shapes`, a long run
        is replayed as CUDA graphs; `Replayer` says what that function must return, and when the
        graphs may be kept from one run to the next.
        """
        self._program = checked_program(schedule, stages, results, shapes is not None)
        # The cached program may stem from equal declarations with other functions.
        self._functions = {stage.name: partial(stage.function, context) for stage in stages}
        self._lanes = lanes
        self._stopwatch = stopwatch
        self._replayer = None
        if shapes:
            self._replayer = Replayer(self._program, lanes(GRAPHS), shapes, stopwatch, keeps_graphs)

    def stream(self, has_another: Callable[[], bool]) -> Iterator[list[Any]]:
        """Run while `has_another()` is true. It is called once a batch, before the first stage."""
        settled = self._program.settled
        known = sum(islice(iter(has_another, False), settled))
        if known < settled:
            return self.run(known)
        return self.run(sys.maxsize, lambda count: count <= settled or has_another())

    def run(self, batches: int, allows: Callable[[int], bool] = always) -> Iterator[list[Any]]:
        """Fill, run and drain the pipeline. Yield each batch's results once it is wholly done.

        What a graph has made is overwritten by a later replay, so use or copy it before going on.
        """
        program = self._program
        in_flight: InFlight = defaultdict(dict)
        marks: _Marks = defaultdict(dict)
        if replayer := self._replayer:
            replayer.start(batches, in_flight)
        for item in program.instructions(batches, allows):
            if isinstance(item, Segment):
                assert replayer
                replayer.run(item, self._issue_segment)
                end = self._lanes(GRAPHS).mark()
                for action, _, name, lead in item.body:
                    if action == "run":
                        marks[item.tick + lead][name] = end
            elif item.action == "deliver":
                buffers = in_flight.pop(item.batch)
                marks.pop(item.batch)
                if self._stopwatch:
                    self._stopwatch.deliver(item.batch)
                yield [buffers[result].value for result in program.declarations.results]
            else:
                self._issue(item, in_flight, marks, item.name in program.awaited)
        if replayer:
            replayer.pause()  # a schedule without leads ends in its steady state

    def _issue(
        self, instruction: Instruction, in_flight: InFlight, marks: _Marks, is_awaited: bool
    ) -> None:
        action, spec, name, batch = instruction
        watch = self._stopwatch
        lane = self._lanes(spec)
        buffers = in_flight[batch]
        match action:
            case "release":
                lane.release(buffers.pop(name))
            case "wait" if watch and spec == HOST:
                with watch.waiting(name, batch):
                    lane.wait(marks[batch][name])
            case "wait":
                lane.wait(marks[batch][name])
            case "run":
                stage = self._program.declarations.stages[name]
                arguments = [buffers[argument] for argument in stage.reads]
                results = [buffers.setdefault(n, Buffer(n)) for n in stage.writes]
                function: Callable[..., Any] = self._functions[name]
                if watch:
                    function = watch.timing(function, stage, batch, spec)
                lane.run(Work(stage, batch, function, arguments, results))
                if is_awaited:
                    marks[batch][name] = lane.mark()

    def _issue_segment(self, in_flight: InFlight, segment: Segment) -> None:
        """Fork the lanes from that of the graphs, which may be capturing, and join them again."""
        graphs = self._lanes(GRAPHS)
        lanes = list(map(self._lanes, segment.lanes))
        start = graphs.mark()
        for lane in lanes:
            lane.wait(start)
        awaited = {each.name for each in segment.body if each.action == "wait"}
        marks: _Marks = defaultdict(dict)
        for instruction in segment.instructions():
            self._issue(instruction, in_flight, marks, instruction.name in awaited)
        for lane in lanes:
            graphs.wait(lane.mark())
