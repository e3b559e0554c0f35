"""What the executor hands to a lane: one stage for one batch, with the buffers that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.cuda import Event

from trainer.pipeline.stage import Stage


class Tensorless:
    """Marks a class whose objects hold no tensor, so that a buffer may hold them too."""


@dataclass(slots=True, eq=False)
class Buffer:
    """Holds a tensor, or a sequence of them, from its stage's run to its release."""

    name: str
    value: Any = None
    in_graphs: bool = False  # whether a segment has used it, so that later ones find it in place
    fed_from: Any = None  # what it held before that was copied into a graph's memory


InFlight = dict[int, dict[str, Buffer]]  # by batch and name


@dataclass(slots=True)
class Work:
    """Calling it runs the stage on its arguments' values, and fills its result buffers."""

    stage: Stage
    batch: int
    function: Callable[..., Any]
    arguments: list[Buffer]
    results: list[Buffer]

    def __call__(self) -> None:
        values = self.function(*[buffer.value for buffer in self.arguments])
        if len(self.results) == 1:
            values = [values]
        for buffer, value in zip(self.results, values or [], strict=True):
            # A tensor hidden in a closure or an object would have no declared lifetime.
            assert _only_tensors(value), f"`{buffer.name}` must hold only tensors, not {value!r}"
            buffer.value = value


_ALLOWED = (Tensor, Event, Tensorless, int)


def _only_tensors(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_only_tensors, value))
    return value is None or isinstance(value, _ALLOWED)
