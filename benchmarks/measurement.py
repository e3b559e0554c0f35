"""What one side of a speed benchmark measured."""

from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Measurement:
    name: str
    milliseconds: list[float]  # a step, in each window after the warm-up
    losses: list[float]  # the mean of each window
    reserved_gb: float | None  # the peak in GPU memory, after the warm-up
    gpu_busy: float | None = None  # milliseconds a step
    first_step: float | None = None  # seconds from the command's start, at most

    @property
    def step(self) -> float:
        return median(self.milliseconds)
