"""What one side of a speed benchmark measured."""

from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Measurement:
    name: str
    milliseconds: list[float]  # a step, in each epoch
    losses: list[float]  # the mean of each epoch
    reserved_gb: float | None  # the peak in GPU memory, after the first epoch
    gpu_busy: float | None = None  # milliseconds a step

    @property
    def timed(self) -> list[float]:
        """The first epoch is the warm-up."""
        return self.milliseconds[1:]

    @property
    def step(self) -> float:
        return median(self.timed)
