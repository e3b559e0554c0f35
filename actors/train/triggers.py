"""The steps at which training pauses to save or validate, and the step at which it ends."""

from trainer.checkpoint.manifest import Progress
from trainer.config import Config


class Triggers:
    """Answers from the config alone what is due at a step.

    The last step always saves, and validates if there is data for that. So does each epoch's end,
    unless `train.eval_every_epochs` says otherwise.
    """

    def __init__(self, config: Config, epoch_steps: int) -> None:
        self._stopping = config.train.early_stopping
        last = config.train.last_step(epoch_steps)
        self.last_step = last
        self._save_intervals = [config.checkpoint.every_steps or last, last]
        epochs = epoch_steps * (config.train.eval_every_epochs or 1)
        self._validation_intervals = [config.train.eval_every_steps or last, epochs, last]
        if not config.data.has_valid:
            self._validation_intervals = []

    def next_pause(self, step: int) -> int:
        """Return the first step after `step` at which a save or a validation is due."""
        intervals = self._save_intervals + self._validation_intervals
        return min((step // every + 1) * every for every in intervals)

    def ends(self, progress: Progress, best: Progress | None) -> bool:
        """Return whether training is over, given the save with the best validation so far."""
        if progress.step >= self.last_step:
            return True
        if not (self._stopping and best):
            return False
        # `validations` counts only those of earlier steps, so each side adds its own step's.
        since_best = progress.validations + bool(progress.valid) - (best.validations + 1)
        return since_best >= self._stopping.patience

    def saves(self, step: int) -> bool:
        return self._is_due(step, self._save_intervals)

    def validates(self, step: int) -> bool:
        return self._is_due(step, self._validation_intervals)

    def _is_due(self, step: int, intervals: list[int]) -> bool:
        # A resumed run can be past its last step, if its length has been lowered.
        return step > 0 and any(step % every == 0 or step > self.last_step for every in intervals)
