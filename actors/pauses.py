"""The steps after which training pauses for the driver."""

from collections.abc import Iterator
from typing import NamedTuple

from trainer.config import Config


class Pause(NamedTuple):
    step: int
    save: bool
    validate: bool


def total_steps(config: Config, epoch_steps: int) -> int:
    steps = config.train.epochs * epoch_steps
    return min(steps, config.train.max_steps or steps)


def pauses(config: Config, epoch_steps: int) -> Iterator[Pause]:
    """Yield them in order. The last step always saves, and validates if there is data for that."""
    last = total_steps(config, epoch_steps)
    saves = [config.checkpoint.every_steps or last, last]
    validations = [config.train.eval_every_steps or last, epoch_steps, last]
    if not config.data.has_valid:
        validations = []
    step = 0
    while step < last:
        step = min((step // every + 1) * every for every in saves + validations)
        yield Pause(step, *(any(step % n == 0 for n in every) for every in (saves, validations)))
