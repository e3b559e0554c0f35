"""The steps after which training pauses for the driver."""

from trainer.checkpoint.manifest import Progress
from trainer.config import Config


class Triggers:
    """The last step always saves, and validates if there is data for that."""

    def __init__(self, config: Config, epoch_steps: int) -> None:
        self._stopping = config.train.early_stopping
        self.last = last = config.train.last_step(epoch_steps)
        self._saves = [config.checkpoint.every_steps or last, last]
        self._validations = [config.train.eval_every_steps or last, epoch_steps, last]
        if not config.data.has_valid:
            self._validations = []

    def after(self, step: int) -> int:
        return min((step // every + 1) * every for every in self._saves + self._validations)

    def ends(self, progress: Progress, best: Progress | None) -> bool:
        """Return whether training is over, given the save with the best validation so far."""
        if progress.step >= self.last:
            return True
        if not (self._stopping and best):
            return False
        since_best = progress.validations + bool(progress.valid) - (best.validations + 1)
        return since_best >= self._stopping.patience

    def saves(self, step: int) -> bool:
        return self._is_due(step, self._saves)

    def validates(self, step: int) -> bool:
        return self._is_due(step, self._validations)

    def _is_due(self, step: int, intervals: list[int]) -> bool:
        return step > 0 and any(step % every == 0 or step > self.last for every in intervals)
