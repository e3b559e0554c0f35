"""A stage of one batch, as a lane gets it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Event, Tensor

from trainer.pipeline.stage import Stage


@dataclass(slots=True, eq=False)
class Buffer:
    """Holds a tensor, or a sequence of them, from its stage's run to its release."""

    name: str
    value: Any = None


@dataclass(slots=True)
class Work:
    stage: Stage
    batch: int
    function: Callable[..., Any]
    arguments: list[Buffer]
    results: list[Buffer]

    def __call__(self) -> None:
        values = self.function(*[buffer.value for buffer in self.arguments])
        values = [values] if len(self.results) == 1 else values or []
        for buffer, value in zip(self.results, values, strict=True):
            # A tensor hidden in a closure or an object would have no declared lifetime.
            assert _only_tensors(value), f"`{buffer.name}` must hold only tensors, not {value!r}"
            buffer.value = value


def _only_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_only_tensors, value))
    return value is None or isinstance(value, Tensor | Event)  # an event has no memory
