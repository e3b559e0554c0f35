"""What one side of a training benchmark measured, and whether two sides learnt the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

LOSS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Measurement:
    """The training of one side: a pipeline of Shardline's, or a variant of stock TorchRec."""

    name: str
    window_step_ms: list[float]  # the mean step of each timed window
    losses: list[float]  # the mean of each window, with those of the warm-up
    reserved_gb: float | None  # the peak of GPU memory, after the warm-up
    gpu_busy_ms: float | None = None  # in a step
    first_step_seconds: float | None = None  # from the command's start, at most

    @property
    def step_ms(self) -> float:
        return median(self.window_step_ms)


def losses_agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Compare two sides' losses window by window. A NaN agrees with nothing."""
    return all(abs(a - b) <= LOSS_TOLERANCE for a, b in zip(ours, theirs, strict=True))
