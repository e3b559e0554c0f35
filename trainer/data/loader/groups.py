"""The training data of a followed run, which comes as one `Group` of files after another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trainer.core.sections.train import ENDLESS
from trainer.data.batch import Batch
from trainer.data.dataset import Dataset
from trainer.data.loader.loader import DataLoader, LoaderState
from trainer.data.preparation.popularity import Counts


@dataclass(frozen=True)
class Group:
    """Rows that are trained on like one epoch, in the steps after `first_step` to `last_step`."""

    first_step: int
    last_step: int
    dataset: Dataset
    oldest: float  # the time of its oldest file, in seconds since 1970
    labels: Counts | None = None  # of a retrieval task, whose log q goes by the group's own rows

    @property
    def split(self) -> str:
        """Its name among the splits, by which processes ask each other for its parts."""
        return f"train-{self.first_step}"


class GroupLoader:
    """Yields one worker's batches of group after group, as one endless epoch.

    `current` returns the loader of the group that is open. It is called only when a batch of a new
    group is wanted, so the trainer must pause at each group's end until the next is open.
    """

    epoch_steps = ENDLESS

    def __init__(self, current: Callable[[], DataLoader]) -> None:
        self._current = current
        self._step = 0

    def load_state_dict(self, state: LoaderState) -> None:
        self._step = state["step"]

    def batches(self) -> Iterator[Batch]:
        while True:
            loader = self._current()
            done = self._step - loader.first_step
            assert 0 <= done < loader.epoch_steps, "the next group is not open"
            for batch in loader.epoch(0, done):
                self._step += 1
                yield batch
