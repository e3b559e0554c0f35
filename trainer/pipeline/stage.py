"""A stage: one function of a pipeline, with a declaration of all the memory that it touches.

The compiler derives every wait and lifetime from the declarations alone, so a wrong name in one
would be a race. Shared memory is therefore named by constants, and buffer names are checked:
within a stage here, and across stages by the checker.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ScheduleError(Exception):
    """A fault in a declaration, a schedule or their program, never in what a user gave."""


class State(str):
    """Names memory that all batches share, such as weights. Define each once, as a constant."""


class Pool(str):
    """Names memory of which each batch gets a share for a while, such as a cache's slots."""


@dataclass(frozen=True)
class Stage:
    """A function and its declaration, made by `@stage`. Equal declarations make equal stages."""

    name: str
    function: Callable[..., Any] = field(compare=False)
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    on_host: tuple[str, ...]
    uses: tuple[State, ...]
    changes: tuple[State | str, ...]
    views: tuple[tuple[str, str], ...]
    parts: tuple[tuple[str, str], ...]
    takes: tuple[tuple[Pool, int], ...]
    holds: tuple[Pool, ...]
    collective: bool
    loads_data: bool
    eager: bool

    def __post_init__(self) -> None:
        overwritten = [name for name in self.changes if not isinstance(name, State)]
        self._require_among("on_host", self.on_host, self.reads, "a buffer that it reads")
        self._require_among("changes", overwritten, self.reads, "a State or a buffer that it reads")
        self._require_type("uses", self.uses, State)
        self._require_type("takes", dict(self.takes), Pool)
        self._require_type("holds", self.holds, Pool)
        for key, pairs in (("views", self.views), ("parts", self.parts)):
            for view, base in pairs:
                others = [name for name in (*self.reads, *self.writes) if name != view]
                self._require_among(key, [view], self.writes, "a buffer that it writes")
                self._require_among(key, [base], others, "another buffer that it reads or writes")

    def _require_among(
        self, key: str, names: Iterable[str], known: Sequence[str], what: str
    ) -> None:
        for name in names:
            if name not in known:
                raise ScheduleError(f"{self.name} has `{name}` in {key}, which is not {what}.")

    def _require_type(self, key: str, names: Iterable[str], kind: type) -> None:
        for name in names:
            if not isinstance(name, kind):
                raise ScheduleError(
                    f"{self.name} has `{name}` in {key}, which is not a {kind.__name__}."
                )


def stage(
    *,
    name: str | None = None,
    reads: list[str] | None = None,
    writes: list[str] | None = None,
    on_host: list[str] | None = None,
    uses: list[State] | None = None,
    changes: list[State | str] | None = None,
    views: Mapping[str, str] | None = None,
    parts: Mapping[str, str] | None = None,
    takes: Mapping[Pool, int] | None = None,
    holds: list[Pool] | None = None,
    collective: bool = False,
    loads_data: bool = False,
    eager: bool = False,
) -> Callable[[Callable[..., Any]], Stage]:
    """Declare a function as a stage. It gets the executor's context, and then its batch's buffers.

    Args:
        name: What schedules call it. By default, the function's name.
        reads: The buffers that it gets. By default, the names of its parameters after the context.
        writes: The new buffers that it returns, in order.
        on_host: Buffers of `reads` whose values the host looks at, and so must wait for.
        uses: Shared state that it only reads.
        changes: Shared state that it changes, and buffers of `reads` that it overwrites.
        views: For a buffer of `writes`, the buffer whose memory it may share.
        parts: The same for views that do not overlap, which stages may change at the same time.
        takes: Pools in which it fills its batch's share, each with a distance n. It may overwrite
            the share of any batch that is at least n before its own.
        holds: Pools in which it needs its batch's share to stay as it is.
        collective: Whether it communicates with other workers.
        loads_data: Whether it gets the next batch, on the host, which then waits for data.
        eager: Whether its Python must run for every batch, so that no graph can stand in for it.
    """

    def declare(function: Callable[..., Any]) -> Stage:
        stage_name = name or function.__name__
        parameters = list(inspect.signature(function).parameters)[1:]
        if reads is not None and len(reads) != len(parameters):
            raise ScheduleError(f"{stage_name} reads {reads}, but its function takes {parameters}.")
        return Stage(
            name=stage_name,
            function=function,
            reads=tuple(reads or parameters),
            writes=tuple(writes or ()),
            on_host=tuple(on_host or ()),
            uses=tuple(uses or ()),
            changes=tuple(changes or ()),
            views=tuple((views or {}).items()),
            parts=tuple((parts or {}).items()),
            takes=tuple((takes or {}).items()),
            holds=tuple(holds or ()),
            collective=collective,
            loads_data=loads_data,
            eager=eager,
        )

    return declare


class Memory(NamedTuple):
    """One batch's buffer or share of a pool or, with no batch, state that all batches share."""

    name: str
    batch: int | None


class Declarations:
    """The stages of one pipeline, and the buffers that its caller gets from each batch."""

    def __init__(self, stages: Iterable[Stage], results: Iterable[str]) -> None:
        self.results = tuple(results)
        self.stages: dict[str, Stage] = {}
        self.writers: dict[str, str] = {}  # the stage that writes each buffer
        self.takers: dict[str, str] = {}  # the stage that takes each pool
        self._wholes: dict[str, str] = {}  # the buffer that each part lies in
        self._bases: dict[str, str] = {}  # the same for each view or part
        for declared in stages:
            self._add(declared)

    def behind(self, buffer: str) -> list[str]:
        """Return a buffer, and all those whose memory it may be a view of."""
        return [buffer, *self.behind(self._bases[buffer])] if buffer in self._bases else [buffer]

    def read_on_device(self, stage: str) -> list[str]:
        """Return the buffers that a stage reads, less those that the host looks at."""
        declared = self.stages[stage]
        return [name for name in declared.reads if name not in declared.on_host]

    def holders(self, pool: str) -> list[str]:
        """Return the stages that hold a pool."""
        return [name for name, declared in self.stages.items() if pool in declared.holds]

    def touches(self, stage: str, batch: int) -> dict[Memory, bool]:
        """Return all memory that a stage touches for a batch, each with whether it changes it."""
        declared = self.stages[stage]
        touched = {Memory(state, None): False for state in declared.uses}
        touched |= {Memory(pool, batch): False for pool in declared.holds}
        touched |= {Memory(pool, batch): True for pool, _ in declared.takes}
        for argument in declared.reads:
            touched |= {Memory(name, batch): False for name in self._overlapping(argument)}
        for name in declared.changes:
            if isinstance(name, State):
                touched[Memory(name, None)] = True
            else:
                changed = [name] if name in self._wholes else self._overlapping(name)
                touched |= {Memory(buffer, batch): True for buffer in changed}
        return touched | {Memory(name, batch): True for name in declared.writes}

    def _add(self, declared: Stage) -> None:
        name = declared.name
        if name in self.stages:
            raise ScheduleError(f"Two stages are called {name}.")
        self.stages[name] = declared
        for buffer in declared.writes:
            if buffer in self.writers:
                raise ScheduleError(f"`{buffer}` is written by {self.writers[buffer]} and {name}.")
            self.writers[buffer] = name
        for pool, _ in declared.takes:
            if pool in self.takers:
                raise ScheduleError(f"`{pool}` is taken by {self.takers[pool]} and {name}.")
            self.takers[pool] = name
        self._wholes.update(declared.parts)
        self._bases.update(declared.views + declared.parts)

    def _overlapping(self, buffer: str) -> list[str]:
        """Return the buffers behind one and, unless it is a part itself, all their parts."""
        behind = self.behind(buffer)
        if buffer in self._wholes:
            return behind
        return behind + [part for part, whole in self._wholes.items() if whole in behind]
