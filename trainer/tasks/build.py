"""Makes a run's `Task` from its config."""

from typing import Protocol

from trainer.tasks.binary import BinaryTask
from trainer.tasks.task import Task


class LabelConfig(Protocol):
    """The keys of the config's `data` section that a task is made from."""

    @property
    def label(self) -> list[str]: ...

    @property
    def loss_weights(self) -> list[float]: ...


def build_task(config: LabelConfig) -> Task:
    return BinaryTask(tuple(config.label), tuple(config.loss_weights))
