"""What a stage says about itself. Every wait and lifetime is derived from this alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self


@dataclass(frozen=True)
class Stage:
    name: str
    reads: tuple[str, ...]  # its arguments: buffers of its batch
    writes: tuple[str, ...]  # its results: new buffers
    on_host: tuple[str, ...]  # arguments whose values the host itself looks at
    uses: tuple[str, ...]  # state that all batches share, such as weights
    changes: tuple[str, ...]  # such state, or an argument that it overwrites
    views: tuple[tuple[str, str], ...]  # (result, argument) where the first may hold the second
    # The same, for views that do not overlap: stages may change different parts at once.
    parts: tuple[tuple[str, str], ...]
    collective: bool
    # Memory that batches get in turns, such as a cache's slots. The stage that takes it for its
    # batch may overwrite the share of any batch at least so many before; the others only hold it.
    takes: tuple[tuple[str, int], ...]
    holds: tuple[str, ...]

    @classmethod
    def of(
        cls,
        name: str,
        signature: str,
        *,
        on_host: str = "",
        uses: str = "",
        changes: str = "",
        views: Mapping[str, str] | None = None,
        parts: Mapping[str, str] | None = None,
        collective: bool = False,
        takes: Mapping[str, int] | None = None,
        holds: str = "",
    ) -> Self:
        """Declare a stage with a signature such as "pooled divisor -> embeddings"."""
        reads, writes = (tuple(names.split()) for names in signature.split("->"))
        seen, used, changed = (tuple(names.split()) for names in (on_host, uses, changes))
        shared, apart = (tuple((pairs or {}).items()) for pairs in (views, parts))
        taken = tuple((takes or {}).items())
        held = tuple(holds.split())
        return cls(name, reads, writes, seen, used, changed, shared, apart, collective, taken, held)


class Memory(NamedTuple):
    """A buffer of one batch or, with no batch, state that all share."""

    name: str
    batch: int | None


class Declarations:
    """The stages of one pipeline, and the buffers that its caller gets from each batch."""

    def __init__(self, stages: Iterable[Stage], results: Iterable[str]) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self.results = tuple(results)
        self.writers = {name: s.name for s in self.stages.values() for name in s.writes}
        self.takers = {name: s.name for s in self.stages.values() for name, _ in s.takes}
        self._wholes = dict(part for stage in self.stages.values() for part in stage.parts)
        self._bases = dict(view for s in self.stages.values() for view in s.views) | self._wholes

    def behind(self, buffer: str) -> list[str]:
        """Return a buffer, and all those whose memory it may be a view of."""
        return [buffer, *self.behind(self._bases[buffer])] if buffer in self._bases else [buffer]

    def holders(self, memory: str) -> list[str]:
        return [stage.name for stage in self.stages.values() if memory in stage.holds]

    def touches(self, stage: str, batch: int) -> dict[Memory, bool]:
        """Return all that a stage touches, each with whether it changes it."""
        declared = self.stages[stage]
        touched = {Memory(name, None): False for name in declared.uses}
        touched |= {Memory(name, batch): False for name in declared.holds}
        touched |= {Memory(name, batch): True for name, _ in declared.takes}
        for argument in declared.reads:
            touched |= {Memory(name, batch): False for name in self._reached(argument)}
        for name in declared.changes:
            if name in declared.reads:
                changed = [name] if name in self._wholes else self._reached(name)
                touched |= {Memory(buffer, batch): True for buffer in changed}
            else:
                touched[Memory(name, None)] = True
        return touched | {Memory(name, batch): True for name in declared.writes}

    def _reached(self, buffer: str) -> list[str]:
        """Return the buffers behind one and, unless it is a part itself, all their parts."""
        behind = self.behind(buffer)
        if buffer in self._wholes:
            return behind
        return behind + [part for part, whole in self._wholes.items() if whole in behind]
