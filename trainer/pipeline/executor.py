"""Runs any schedule of stages on lanes."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from trainer.pipeline.lanes import Lane, Mark, wait
from trainer.pipeline.schedules import Schedule
from trainer.pipeline.tasks import Stage, Task, unroll

# How many steps the host may issue beyond the last that it has seen finish. This keeps the device
# busy, and bounds the memory held for steps that have not run yet.
RUN_AHEAD = 2

_CALLER = "caller"


class _Context:
    """One batch in flight: its tensors, and the marks of its tasks."""

    def __init__(self) -> None:
        # Each consumer has its own reference, so a tensor is released with its last use.
        self.inboxes: dict[str, dict[str, Any]] = defaultdict(dict)
        self.marks: dict[str, Mark] = {}
        self.last_marks: dict[str, Mark] = {}  # by lane


class Executor:
    def __init__(
        self,
        schedule: Schedule,
        stages: Iterable[Stage],
        lanes: Mapping[str, Lane],
        results: Sequence[str],
    ) -> None:
        self._schedule, self._lanes, self._results = schedule, lanes, results
        self._stages = {stage.name: stage for stage in stages}
        assert self._stages.keys() <= {row.stage for row in schedule}
        self._consumers = defaultdict(list, {name: [_CALLER] for name in results})
        for stage in self._stages.values():
            for name in stage.reads:
                self._consumers[name].append(stage.name)

    def run(self, batches: int) -> Iterator[list[Any]]:
        """Fill, run and drain the pipeline. Yield each batch's results once it is wholly done."""
        contexts: dict[int, _Context] = defaultdict(_Context)
        issued: deque[int] = deque()
        for tasks in unroll(self._schedule, self._stages, batches):
            for task in tasks:
                self._issue(task, contexts)
                if len(contexts[task.key.batch].marks) == len(self._stages):
                    issued.append(task.key.batch)
            while len(issued) > RUN_AHEAD:
                yield self._retire(contexts.pop(issued.popleft()))
        for batch in issued:
            yield self._retire(contexts.pop(batch))

    def _issue(self, task: Task, contexts: dict[int, _Context]) -> None:
        context = contexts[task.key.batch]
        for key in task.host_waits:
            wait(context.marks[key.stage])
        # A batch that has left `contexts` is done, and needs no waiting for.
        after = [
            contexts[key.batch].marks[key.stage] for key in task.waits if key.batch in contexts
        ]
        mark = self._lanes[task.lane].submit(partial(self._work, task, context), after)
        context.marks[task.key.stage] = context.last_marks[task.lane] = mark

    def _work(self, task: Task, context: _Context) -> None:
        stage = self._stages[task.key.stage]
        inbox = context.inboxes.pop(stage.name, {})
        for name in task.borrowed:
            _protect(inbox[name], self._lanes[task.lane])
        results = stage.run(*map(inbox.__getitem__, stage.reads))
        results = [results] if len(stage.writes) == 1 else results or []
        for name, value in zip(stage.writes, results, strict=True):
            for consumer in self._consumers[name]:
                context.inboxes[consumer][name] = value

    def _retire(self, context: _Context) -> list[Any]:
        for mark in context.last_marks.values():
            wait(mark)
        return [context.inboxes[_CALLER][name] for name in self._results]


def _protect(value: Any, lane: Lane) -> None:
    if isinstance(value, Tensor):
        lane.protect(value)
    elif value is not None:
        # A tensor hidden in a closure or an object would escape protection.
        assert isinstance(value, list | tuple), f"stages pass only tensors, not {type(value)}"
        for part in value:
            _protect(part, lane)
