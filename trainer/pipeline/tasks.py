"""Unrolls a schedule into tasks, and derives from the stages' declarations what each waits for."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from trainer.pipeline.schedules import Schedule


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[..., Any]
    reads: tuple[str, ...]  # its arguments: tensors of its batch
    writes: tuple[str, ...]  # its results
    on_host: tuple[str, ...]  # arguments whose values the host itself looks at
    uses: tuple[str, ...]  # state that all batches share, such as weights
    changes: tuple[str, ...]

    @classmethod
    def of(
        cls,
        name: str,
        run: Callable[..., Any],
        signature: str,
        *,
        on_host: str = "",
        uses: str = "",
        changes: str = "",
    ) -> Self:
        """Declare a stage with a signature such as "pooled divisor -> embeddings"."""
        declared = (*signature.split("->"), on_host, uses, changes)
        return cls(name, run, *(tuple(names.split()) for names in declared))


class Key(NamedTuple):
    stage: str
    batch: int


class Task(NamedTuple):
    key: Key
    lane: str
    waits: set[Key]  # tasks on other lanes that its lane waits for
    host_waits: set[Key]  # tasks that must be done before it is even issued
    borrowed: list[str]  # arguments made on other lanes, whose memory must outlive its work


def unroll(schedule: Schedule, stages: Mapping[str, Stage], batches: int) -> Iterator[list[Task]]:
    """Yield each tick's tasks, from the pipeline's fill to its drain.

    A task follows the producers of its arguments and the last task to change any state it touches.
    If it changes state, it also follows the tasks that have used that state since.
    """
    rows = [row for row in schedule if row.stage in stages]
    lanes = {row.stage: row.lane for row in rows}
    producer = {name: stage.name for stage in stages.values() for name in stage.writes}
    borrowed = {
        name: [value for value in stages[name].reads if lanes[producer[value]] != lane]
        for name, lane in lanes.items()
    }
    changed_by: dict[str, Key] = {}
    used_by: dict[str, dict[str, Key]] = defaultdict(dict)  # the last user on each lane

    for tick in range(-max(row.lead for row in rows), batches):
        tasks = []
        for name, lead, lane in rows:
            if not 0 <= (batch := tick + lead) < batches:
                continue
            stage, key = stages[name], Key(name, batch)
            waits, host_waits = set(), set()
            for value in borrowed[name]:
                waits.add(Key(producer[value], batch))
            for value in stage.on_host:
                host_waits.add(Key(producer[value], batch))
            for state in stage.uses + stage.changes:
                earlier = [changed_by[state]] if state in changed_by else []
                if state in stage.changes:
                    earlier += used_by.pop(state, {}).values()
                    changed_by[state] = key
                else:
                    used_by[state][lane] = key
                waits.update([other for other in earlier if lanes[other.stage] != lane])
            tasks.append(Task(key, lane, waits, host_waits, borrowed[name]))
        yield tasks
