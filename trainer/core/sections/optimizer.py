"""The `optimizer` section of the config, and the learning rates that follow from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trainer.core.section import BelowOne, Count, CountOrZero, NotNegative, Positive, Section

ADAMW_DECAY = 0.01


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


class ScheduleConfig(Section):
    """A learning-rate schedule: a linear warm-up, a constant stretch, and then a decay."""

    warmup_steps: CountOrZero = 0
    """The rate rises from 0 over these; see
    [schedules](../guides/training.md#learning-rate-schedules)."""
    hold_steps: CountOrZero = 0
    """It then stays at `lr` for these."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """And then it falls."""
    decay_steps: Count | None = None
    """If unset, it lasts to the end of the last epoch."""
    final_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Of `lr`, where the decay ends."""

    def share(
        self,
        step: Any,
        run_steps: int,
        clamp: Callable[..., Any] = _clamp,
        cos: Callable[..., Any] = math.cos,
    ) -> Any:
        """Return the factor on `lr` at a step, counted from 1. `run_steps` is all epochs' steps.

        With torch's `clamp` and `cos`, the step and the factor are tensors.
        """
        risen = clamp(step / self.warmup_steps, 0.0, 1.0) if self.warmup_steps else 1.0
        if self.decay == "none":
            return risen
        start = self.warmup_steps + self.hold_steps
        length = self.decay_steps or max(run_steps - start, 1)
        done = clamp((step - (start + 1)) / length, 0.0, 1.0)
        left = 1 - done if self.decay == "linear" else (1 + cos(math.pi * done)) / 2
        return risen * (self.final_share + (1 - self.final_share) * left)

    @property
    def is_constant(self) -> bool:
        return not self.warmup_steps and self.decay == "none"

    @property
    def follows_epochs(self) -> bool:
        """Whether the length of the decay depends on `train.epochs`."""
        return self.decay != "none" and not self.decay_steps


@dataclass
class Rates:
    """An iterator over the learning rates of the steps after the first `done`."""

    lr: float
    schedule: ScheduleConfig
    done: int
    run_steps: int  # of all epochs

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> float:
        self.done += 1
        return self.lr * self.schedule.share(self.done, self.run_steps)


class _Optimizer(Section):
    """The keys that the sparse and the dense optimizer share."""

    lr: Positive
    eps: Positive = 1e-8
    """Added to the root of the squared gradients."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """For Adam."""
    schedule: ScheduleConfig = ScheduleConfig()

    def rates(self, done: int, run_steps: int) -> Rates:
        """Return the rates of the steps after the first `done`, of `run_steps` in all epochs."""
        return Rates(self.lr, self.schedule, done, run_steps)


class SparseOptimizerConfig(_Optimizer):
    """The optimizer of the embedding tables, which is fused into their backward pass.

    It has no clipping, as a row is updated before any norm is known. It has no weight decay, as
    FBGEMM's fp32 kernels for the CPU ignore it.
    """

    name: Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] = "rowwise_adagrad"
    """For the tables. `adam` needs a GPU."""
    lr: Positive = 0.05
    """The learning rate."""
    stochastic_rounding: bool = False
    """For [fp16 tables](../guides/training.md#narrow-types) on a GPU."""


class DenseOptimizerConfig(_Optimizer):
    """The optimizer of every parameter outside the embedding tables."""

    name: Literal["sgd", "adagrad", "adam", "adamw"] = "adam"
    """For the dense model."""
    lr: Positive = 0.001
    """The learning rate."""
    weight_decay: NotNegative | None = None
    """If unset, 0.01 for `adamw`, and 0 for the others."""
    clip_norm: Positive | None = None
    """[Clips](../guides/training.md#regularisation) the dense gradient."""

    @property
    def decay(self) -> float:
        """The weight decay in effect."""
        if self.weight_decay is None:
            return ADAMW_DECAY if self.name == "adamw" else 0.0
        return self.weight_decay


class OptimizerConfig(Section):
    """A run's two optimizers: one for the tables, and one for the dense model."""

    sparse: SparseOptimizerConfig = SparseOptimizerConfig()
    dense: DenseOptimizerConfig = DenseOptimizerConfig()

    @model_validator(mode="after")
    def _check_schedules(self) -> Self:
        for part, optimizer in self:
            schedule = optimizer.schedule
            for key in ("hold_steps", "decay_steps", "final_share"):
                if schedule.decay == "none" and getattr(schedule, key):
                    raise ValueError(
                        f"optimizer.{part}.schedule.{key}: it has no effect without a decay. "
                        f"Set optimizer.{part}.schedule.decay to linear or cosine."
                    )
        return self
