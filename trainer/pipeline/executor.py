"""Runs a schedule of stages: it issues the checked program's instructions to the lanes."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

from trainer.pipeline.checker import check, check_names
from trainer.pipeline.compiler import Program, always
from trainer.pipeline.lanes import Lane, Mark
from trainer.pipeline.schedule import HOST, LaneSpec, Schedule
from trainer.pipeline.stage import Declarations, Stage
from trainer.pipeline.timer import Stopwatch
from trainer.pipeline.work import Buffer, Work


@cache
def checked_program(
    schedule: Schedule, stages: tuple[Stage, ...], results: tuple[str, ...]
) -> Program:
    """Compile a schedule. Raise a `ScheduleError` if it has an unknown name or a race."""
    declarations = Declarations(stages, results)
    check_names(schedule, declarations)
    program = Program(schedule, declarations)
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
    ) -> None:
        """`results` names the buffers to yield, and `context` is each stage's first argument.

        `lanes` must return the same lane whenever it gets the same spec.
        """
        self._program = checked_program(schedule, stages, results)
        # The cached program may stem from equal declarations with other functions.
        self._functions = {stage.name: partial(stage.function, context) for stage in stages}
        self._lanes = lanes
        self._stopwatch = stopwatch

    def stream(self, has_another: Callable[[], bool]) -> Iterator[list[Any]]:
        """Run while `has_another()` is true. It is called once a batch, before the first stage."""
        settled = self._program.settled
        known = sum(islice(iter(has_another, False), settled))
        if known < settled:
            return self.run(known)
        return self.run(sys.maxsize, lambda count: count <= settled or has_another())

    def run(self, batches: int, allows: Callable[[int], bool] = always) -> Iterator[list[Any]]:
        """Fill, run and drain the pipeline. Yield each batch's results once it is wholly done."""
        declarations = self._program.declarations
        watch = self._stopwatch
        in_flight: dict[int, dict[str, Buffer]] = defaultdict(dict)
        marks: dict[int, dict[str, Mark]] = defaultdict(dict)
        for action, spec, name, batch in self._program.instructions(batches, allows):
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
                    stage = declarations.stages[name]
                    arguments = [buffers[argument] for argument in stage.reads]
                    results = [buffers.setdefault(n, Buffer(n)) for n in stage.writes]
                    function: Callable[..., Any] = self._functions[name]
                    if watch:
                        function = watch.timing(function, stage, batch, spec)
                    lane.run(Work(stage, batch, function, arguments, results))
                    if name in self._program.awaited:
                        marks[batch][name] = lane.mark()
                case "deliver":
                    del in_flight[batch], marks[batch]
                    if watch:
                        watch.deliver(batch)
                    yield [buffers[result].value for result in declarations.results]
