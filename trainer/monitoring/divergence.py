"""Tells a run that has diverged from one whose loss has only spiked, and will come down again.

Each worker sums up its steps' losses in `StepLosses`. The driver adds those up over the workers,
and a `DivergenceWatch` judges them, in these terms:

- A block is a few consecutive steps, so that no verdict rests on one tiny batch. The window is the
  latest blocks.
- A block is abnormal if its mean log loss is far above a coin flip's, if many of its logits are
  extreme or, after such a block, if all samples have come to get the same logit.
- A model's gain is how far its log loss is below that of always predicting the base rate.
- A spike begins when many of the window's blocks are abnormal. It ends when few are, and the others
  have most of the gain from before it. A spike that does not end is a divergence.

Labels that are not binary come in those terms too, as `Watched`.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trainer.core.errors import DivergedError
from trainer.runtime.pointers import kernel
from trainer.tasks.head import COIN_FLIP, Scored, Watched
from trainer.tasks.task import Task

BLOCK_SAMPLES = 50  # a block is the fewest whole steps that hold this many samples
WINDOW_BLOCKS = 12
ABNORMAL_LOSS = 2.0  # about three times a coin flip's
# This share of a window's blocks may be abnormal with no spike, as batches of bad rows are.
ABNORMAL_SHARE = 0.25
DIVERGED_BLOCKS = 500  # a spike that lasts this many blocks ends the run

MAX_SAMPLE_LOSS = 50.0  # so that a few bad rows cannot make a block abnormal
# With rare labels, a diverged model is right about nearly every sample, and only the size of its
# logits gives it away. Such logits are no fault in a model that separates the classes.
EXTREME_LOGIT = 250.0
EXTREME_SHARE = 0.25  # a larger share of such logits makes a block abnormal
RECOVERED_EXTREME_SHARE = 0.02  # and a larger share than this keeps a spike from ending

# A model has recovered if it lacks at most half of its earlier gain, or this much if that is more.
GAIN_SLACK = 0.05

# A blow-up often kills every ReLU. The loss is then small again, but all samples get one logit.
CONSTANT_SHARE = 0.98  # a model counts as constant if a larger share of samples has the same logit
BUCKETS = 13  # of hashed logits; a prime, so that the few bits of a bf16 logit fill them all


@dataclass(frozen=True)
class StepLosses:
    """The losses of some steps, in sums that add up over the workers.

    A sample or a label with a weight of 0 is not trained on, and does not count.
    """

    weights: np.ndarray  # [steps], the sum of the samples' weights
    positives: np.ndarray  # [steps, labels], the weight of the positive samples
    losses: np.ndarray  # [steps, labels], the weighted sum of the capped losses
    extremes: np.ndarray  # [steps, labels], the weight of the samples with an extreme logit
    buckets: np.ndarray  # [steps, BUCKETS], the number of samples by a hash of their first logit

    @classmethod
    def of(cls, scored: Scored, sizes: Sequence[int], task: Task | None) -> Self:
        """Sum up samples that lie one step after another, with `sizes[n]` of them in step n.

        There is no `task` to judge by if the model has its own loss, under which any logit may be
        sound. Every sample then counts as a coin flip.
        """
        count = len(scored.logits)
        if task:
            watched = task.watched(scored, MAX_SAMPLE_LOSS)
        else:
            watched = Watched._make(np.full((count, 1), x, np.float32) for x in (0, 0.5, COIN_FLIP))
        weights = np.ones(count, np.float32) if scored.weights is None else scored.weights
        arrays = map(np.ascontiguousarray, (weights, *watched))
        return cls(*_sum_steps(np.array(sizes), *arrays))

    @classmethod
    def concatenate(cls, parts: Sequence["StepLosses"]) -> Self:
        """Join one worker's consecutive steps, whereas `+` adds up workers' sums of the same."""
        return cls(
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.positives for part in parts]),
            np.concatenate([part.losses for part in parts]),
            np.concatenate([part.extremes for part in parts]),
            np.concatenate([part.buckets for part in parts]),
        )

    def __add__(self, other: "StepLosses") -> "StepLosses":
        return StepLosses(
            self.weights + other.weights,
            self.positives + other.positives,
            self.losses + other.losses,
            self.extremes + other.extremes,
            self.buckets + other.buckets,
        )

    def steps(self) -> Iterator["StepSums"]:
        """Yield the sums of each single step."""
        samples = self.buckets.sum(axis=1)
        commonest = self.buckets.max(axis=1)
        for n, weight in enumerate(self.weights):
            yield StepSums(
                samples=int(samples[n]),
                weight=float(weight),
                positives=self.positives[n],
                losses=self.losses[n],
                extremes=self.extremes[n],
                compared=max(int(samples[n]) - 1, 0),
                alike=max(int(commonest[n]) - 1, 0),
            )


@dataclass(frozen=True)
class StepSums:
    """The fields of `StepLosses`, summed over some whole steps, such as a block or a window."""

    samples: int = 0
    weight: float = 0
    positives: np.ndarray | float = 0  # [labels]
    losses: np.ndarray | float = 0  # [labels]
    extremes: np.ndarray | float = 0  # [labels]
    # In each step, one sample with the commonest logit is compared with all the others.
    compared: int = 0  # the number of those others
    alike: int = 0  # and how many of them are in the same bucket

    def __add__(self, other: "StepSums") -> "StepSums":
        return StepSums(
            self.samples + other.samples,
            self.weight + other.weight,
            self.positives + other.positives,
            self.losses + other.losses,
            self.extremes + other.extremes,
            self.compared + other.compared,
            self.alike + other.alike,
        )

    def is_constant(self) -> bool:
        """Return whether nearly all samples of each step have one logit."""
        return self.compared >= BLOCK_SAMPLES / 2 and self.alike > CONSTANT_SHARE * self.compared

    def gains(self) -> np.ndarray:
        """Return [labels], the base rate's log loss less the model's."""
        rates = np.clip(self.positives / self.weight, 1e-12, 1 - 1e-12)
        base_losses = -rates * np.log(rates) - (1 - rates) * np.log1p(-rates)
        return np.asarray(base_losses - self.losses / self.weight)

    def separates(self) -> np.ndarray:
        """Return [labels], true where the model's log loss is under half the base rate's."""
        return np.asarray(self.gains() > self.losses / self.weight + 1e-6)


def batches_to_rescore(batch_size: int) -> int:
    """Return how many global batches hold a window's worth of samples, and at least four."""
    return max(math.ceil(WINDOW_BLOCKS * BLOCK_SAMPLES / batch_size), 4)


class DivergenceWatch:
    """Decides whether a run's model is sound enough to be saved, and whether the run must end.

    It follows the run step by step, so it does not matter how the steps are cut into reports.
    """

    def __init__(self, gains: Sequence[float] = ()) -> None:
        """`gains` are those of the checkpoint that the run resumes from. A new run has none."""
        self.gains = list(gains)  # each trained label's, a moving average over normal windows
        self.awaits_validation = False  # no validation has been sound since the last spike
        self._partial_block = StepSums()
        self._window: deque[StepSums] = deque(maxlen=WINDOW_BLOCKS)
        self._were_abnormal: deque[bool] = deque(maxlen=WINDOW_BLOCKS)  # each block of the window
        # Whether the last normal window was constant too, as with rows that are nearly all alike.
        self._was_constant = False
        self._blew_up_at: int | None = None  # the first abnormal step since the last normal window
        self._has_high_loss = False
        self._failed_validation = False
        self._spike_blocks = 0  # how long the present spike has lasted

    @property
    def is_spiking(self) -> bool:
        """Whether the training loss, or the validation loss after a spike, is still too high."""
        return self._has_high_loss or self._failed_validation

    def observe(self, last_step: int, losses: StepLosses, not_finite_at: int | None) -> None:
        """Take in the steps that end with `last_step`, and raise if the run has diverged."""
        first_step = last_step - len(losses.weights) + 1
        for step, sums in enumerate(losses.steps(), first_step):
            if step == not_finite_at:
                raise DivergedError(f"The loss is not finite at step {step}.")
            self._partial_block += sums
            if self._partial_block.samples >= BLOCK_SAMPLES:
                self._add_block(self._partial_block, step)
                self._partial_block = StepSums()
            if self._spike_blocks >= DIVERGED_BLOCKS:
                raise self.error(step)

    def validated(self, log_loss: float | None) -> None:
        """Take in a validation's `Report.watched_loss`, which counts only after a spike.

        The model may then fit the rows that it has seen, and be far off on all others.
        """
        if self.awaits_validation and log_loss is not None:
            self._failed_validation = log_loss > ABNORMAL_LOSS
            self.awaits_validation = self.is_spiking

    def accepts(self, rescored: StepLosses) -> bool:
        """Return whether the model is sound, given how it now scores its latest batches.

        It has just trained on those, so a low loss on them is weak evidence. That overrules only a
        spike that is no longer than the window.
        """
        if self._failed_validation or (self._has_high_loss and self._spike_blocks > WINDOW_BLOCKS):
            return False
        blocks = [StepSums()]
        for sums in rescored.steps():
            if blocks[-1].samples >= BLOCK_SAMPLES:
                blocks.append(StepSums())
            blocks[-1] += sums
        normal = [block for block in blocks if not self._is_abnormal(block, blocks)]
        if len(blocks) - len(normal) > ABNORMAL_SHARE * len(blocks):
            return False
        return not self.is_spiking or self._has_recovered(normal)

    def error(self, step: int) -> DivergedError:
        """Return the error for a model that is not sound after this step."""
        return DivergedError(
            f"Training has diverged: the loss blew up at step {self._blew_up_at or step}, and the "
            f"model has not recovered by step {step}. Nothing of that state is saved."
        )

    def _add_block(self, block: StepSums, step: int) -> None:
        """Move the window on by the block that ends with `step`, and begin or end a spike."""
        self._window.append(block)
        is_abnormal = self._is_abnormal(block, self._window)
        self._were_abnormal.append(is_abnormal)
        if is_abnormal and self._blew_up_at is None:
            self._blew_up_at = step
        verdicts = zip(self._window, self._were_abnormal, strict=True)
        normal = [earlier for earlier, was_abnormal in verdicts if not was_abnormal]
        abnormal = sum(self._were_abnormal)

        if self._has_high_loss:
            self._failed_validation = False  # it says nothing of the model after the spike
        if abnormal > ABNORMAL_SHARE * WINDOW_BLOCKS:
            self._has_high_loss = True
            self.awaits_validation = True
        elif self._has_high_loss:
            self._has_high_loss = not self._has_recovered(normal)

        self._spike_blocks = self._spike_blocks + 1 if self.is_spiking else 0
        if not (abnormal or self.is_spiking):
            self._blew_up_at = None
            self._update_baseline(sum(normal, StepSums()))

    def _update_baseline(self, window: StepSums) -> None:
        """Record a normal window as the level that a model must return to after a spike.

        The average lags, so that a loss that climbs for some steps does not lower that level.
        """
        self._was_constant = window.is_constant()
        gains = window.gains()
        before = np.array(self.gains or np.zeros_like(gains))
        self.gains = (before + (gains - before) / WINDOW_BLOCKS).tolist()

    def _is_abnormal(self, block: StepSums, window: Sequence[StepSums]) -> bool:
        if np.any(block.losses > ABNORMAL_LOSS * block.weight):
            return True
        if self._blew_up_at is not None and block.is_constant() and not self._was_constant:
            return True
        is_extreme = np.asarray(block.extremes > EXTREME_SHARE * block.weight)
        if not is_extreme.any():
            return False
        return bool(np.any(is_extreme & ~sum(window, StepSums()).separates()))

    def _has_recovered(self, normal: Sequence[StepSums]) -> bool:
        """Return whether these normal blocks are back near the level from before the spike."""
        pooled = sum(normal, StepSums())
        if not pooled.weight:
            return False
        is_extreme = pooled.extremes > RECOVERED_EXTREME_SHARE * pooled.weight
        if np.any(is_extreme & ~pooled.separates()):
            return False
        before = np.maximum(self.gains or 0, 0)
        return bool(np.all(pooled.gains() >= before - np.maximum(before / 2, GAIN_SLACK)))


@kernel
def _sum_steps(sizes: Any, weights: Any, logits: Any, labels: Any, losses: Any) -> Any:
    """Return the fields of `StepLosses`. numpy would take longer than a small model's step."""
    totals = np.zeros(len(sizes))
    sums = np.zeros((3, len(sizes), logits.shape[1]))
    buckets = np.zeros((len(sizes), BUCKETS), np.int64)
    bits = logits.view(np.uint32)
    start = 0
    for step, size in enumerate(sizes):
        for sample in range(start, start + size):
            weight = np.float64(weights[sample])
            totals[step] += weight
            # Counts by a hash, unlike a set of distinct logits, can be added up over the workers.
            buckets[step, bits[sample, 0] % BUCKETS] += weight > 0
            for label in range(logits.shape[1]):
                sums[0, step, label] += weight * labels[sample, label]
                sums[1, step, label] += weight * losses[sample, label]
                sums[2, step, label] += weight * (abs(logits[sample, label]) > EXTREME_LOGIT)
        start += size
    return totals, sums[0], sums[1], sums[2], buckets
