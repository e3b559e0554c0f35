"""Runs any schedule of stages on lanes."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

from trainer.pipeline.checker import check
from trainer.pipeline.compiler import Program
from trainer.pipeline.lanes import Lane, Mark
from trainer.pipeline.schedule import HOST, Schedule
from trainer.pipeline.stage import Declarations, Stage
from trainer.pipeline.timer import Stopwatch
from trainer.pipeline.work import Buffer, Work


@cache
def checked_program(
    schedule: Schedule, stages: tuple[Stage, ...], results: tuple[str, ...]
) -> Program:
    program = Program(schedule, Declarations(stages, results))
    check(program)
    return program


class Executor:
    def __init__(
        self,
        schedule: Schedule,
        stages: tuple[Stage, ...],
        results: tuple[str, ...],
        functions: Mapping[str, Callable[..., Any]],
        lanes: Callable[[str], Lane],
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """`functions` has one for each stage, and `lanes` returns the lane of a name."""
        self._program = checked_program(schedule, stages, results)
        self._functions = functions
        self._lanes = lanes
        self._stopwatch = stopwatch

    def stream(self, has_another: Callable[[], bool]) -> Iterator[list[Any]]:
        """Run for as long as there are batches. Each is asked for once, before its first stage."""
        settled = self._program.settled
        known = sum(islice(iter(has_another, False), settled))
        if known < settled:
            return self.run(known)
        return self.run(sys.maxsize, lambda count: count <= settled or has_another())

    def run(self, batches: int, allows: Callable[[int], bool] = bool) -> Iterator[list[Any]]:
        """Fill, run and drain the pipeline. Yield each batch's results once it is wholly done."""
        declarations = self._program.declarations
        watch = self._stopwatch
        contexts: dict[int, dict[str, Buffer]] = defaultdict(dict)
        marks: dict[int, dict[str, Mark]] = defaultdict(dict)
        for action, lane_name, name, batch in self._program.instructions(batches, allows):
            lane = self._lanes(lane_name)
            context = contexts[batch]
            match action:
                case "release":
                    lane.release(context.pop(name))
                case "wait" if watch and lane_name == HOST:
                    with watch.waiting(name, batch):
                        lane.wait(marks[batch][name])
                case "wait":
                    lane.wait(marks[batch][name])
                case "run":
                    stage = declarations.stages[name]
                    arguments = [context[argument] for argument in stage.reads]
                    results = [context.setdefault(n, Buffer(n)) for n in stage.writes]
                    function = self._functions[name]
                    if watch:
                        function = watch.timing(function, stage, batch, lane_name)
                    lane.run(Work(stage, batch, function, arguments, results))
                    if name in self._program.awaited:
                        marks[batch][name] = lane.mark()
                case "deliver":
                    del contexts[batch], marks[batch]
                    if watch:
                        watch.deliver(batch)
                    yield [context[result].value for result in declarations.results]
