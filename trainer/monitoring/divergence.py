"""Tells a run that has diverged from one whose loss has only spiked.

Steps are pooled into blocks, so that a tiny batch says nothing by itself. A block is wild if its
mean log loss is far above a coin flip's. A spike begins when many of the latest blocks are wild,
and has passed when few are and the others are back near the level before it.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.core.errors import DivergedError
from trainer.tasks.task import Scored, Task

BLOCK_SAMPLES = 50  # a block is as few whole steps as hold so many
WINDOW_BLOCKS = 12
WILD_LOSS = 2.0  # about three times a coin flip's
WILD_SHARE = 0.25  # of a window's blocks may be wild, as batches of bad rows are
DIVERGED_BLOCKS = 500  # a spike that lasts so long ends the run

MAX_SAMPLE_LOSS = 50.0  # so that a few bad rows cannot make a block wild
# With rare labels, a wrecked model is right about nearly every sample, and only the size of its
# logits shows. A model that separates the classes may have such logits too.
EXTREME_LOGIT = 250.0
EXTREME_SHARE = 0.25  # more such logits make a block wild
LINGERING_SHARE = 0.02  # and more than this keep a spike from passing

# A model's gain is how far its log loss is below that of always predicting the base rate. After a
# spike, it may lack half of its earlier gain, or GAIN_SLACK if that is more.
GAIN_SLACK = 0.05

# A blow-up often kills every ReLU. The loss is then small again, but all samples get one score.
FLAT_SHARE = 0.98
BUCKETS = 13  # a prime, so that the few bits of a bf16 logit fill them all


@dataclass(frozen=True)
class StepLosses:
    """The losses of some steps, in sums that add up over the workers.

    A sample or a label with a weight of 0 is not trained on, and does not count.
    """

    weights: np.ndarray  # [steps], the sum of the samples' weights
    positives: np.ndarray  # [steps, labels], weighted
    losses: np.ndarray  # [steps, labels], weighted
    extremes: np.ndarray  # [steps, labels], the weight of the samples with an extreme logit
    buckets: np.ndarray  # [steps, BUCKETS], the number of samples by a hash of their first logit

    @classmethod
    def of(cls, scored: Scored, sizes: Sequence[int], task: Task) -> Self:
        """Sum up samples that lie one step after another, with `sizes[n]` of them in step n."""
        trained = np.flatnonzero(task.loss_weights)
        logits = scored.logits[:, trained]
        labels = scored.labels[:, trained]
        steps = np.repeat(np.arange(len(sizes)), sizes)
        weights = np.ones(len(steps)) if scored.weights is None else scored.weights.astype(float)

        def weighted_sums(values: np.ndarray) -> np.ndarray:
            sums = [np.bincount(steps, weights * column, len(sizes)) for column in values.T]
            return np.stack(sums, axis=1)

        cells = steps * BUCKETS + logits[:, 0].view(np.uint32) % BUCKETS
        buckets = np.bincount(cells[weights > 0], minlength=len(sizes) * BUCKETS)
        return cls(
            weights=np.bincount(steps, weights, len(sizes)),
            positives=weighted_sums(labels),
            losses=weighted_sums(task.capped_losses(logits, labels, MAX_SAMPLE_LOSS)),
            extremes=weighted_sums(np.abs(logits) > EXTREME_LOGIT),
            buckets=buckets.reshape(-1, BUCKETS),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["StepLosses"]) -> Self:
        """Join the steps of one worker."""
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
        """Yield each step as a block of its own."""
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
    """The sums over some whole steps."""

    samples: int = 0
    weight: float = 0
    positives: np.ndarray | float = 0  # [labels]
    losses: np.ndarray | float = 0  # [labels]
    extremes: np.ndarray | float = 0  # [labels]
    # In each step, one sample with the commonest logit is compared with all the others.
    compared: int = 0
    alike: int = 0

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

    def is_flat(self) -> bool:
        """Return whether nearly all samples of each step have one logit."""
        return self.compared >= BLOCK_SAMPLES / 2 and self.alike > FLAT_SHARE * self.compared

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
    """Follows a run step by step, so it does not matter how the steps are cut into reports."""

    def __init__(self, gains: Sequence[float] = ()) -> None:
        """`gains` are those of the checkpoint that the run resumes from. A new run has none."""
        self.gains = list(gains)  # of each trained label, averaged over the latest calm windows
        self._unfinished = StepSums()
        self._window: deque[StepSums] = deque(maxlen=WINDOW_BLOCKS)
        self._were_wild: deque[bool] = deque(maxlen=WINDOW_BLOCKS)
        self._was_flat = False  # in the last calm window, as with rows that are nearly all alike
        self._blew_up_at: int | None = None  # the first wild step since the last calm window
        self._has_high_loss = False
        self._spike_blocks = 0  # how long the present spike has lasted
        self.awaits_validation = False  # no validation has been sound since the last spike
        self._failed_validation = False

    @property
    def is_spiking(self) -> bool:
        return self._has_high_loss or self._failed_validation

    def observe(self, last_step: int, losses: StepLosses, not_finite_at: int | None) -> None:
        """Take in the steps that end with `last_step`, and raise if the run has diverged."""
        first_step = last_step - len(losses.weights) + 1
        for step, sums in enumerate(losses.steps(), first_step):
            if step == not_finite_at:
                raise DivergedError(f"The loss is not finite at step {step}.")
            self._unfinished += sums
            if self._unfinished.samples >= BLOCK_SAMPLES:
                self._take(self._unfinished, step)
                self._unfinished = StepSums()
            if self._spike_blocks >= DIVERGED_BLOCKS:
                raise self.error(step)

    def validated(self, log_loss: float | None) -> None:
        """After a spike, a model may fit the rows that it has seen and be wild on all others."""
        if self.awaits_validation and log_loss is not None:
            self._failed_validation = log_loss > WILD_LOSS
            self.awaits_validation = self.is_spiking

    def accepts(self, rescored: StepLosses) -> bool:
        """Return whether the model is sound, given how it now scores its latest batches.

        It has just trained on those, so they overrule only a spike that has only just begun.
        """
        if self._failed_validation or (self._has_high_loss and self._spike_blocks > WINDOW_BLOCKS):
            return False
        blocks = [StepSums()]
        for sums in rescored.steps():
            if blocks[-1].samples >= BLOCK_SAMPLES:
                blocks.append(StepSums())
            blocks[-1] += sums
        calm = [block for block in blocks if not self._is_wild(block, blocks)]
        if len(blocks) - len(calm) > WILD_SHARE * len(blocks):
            return False
        return not self.is_spiking or self._has_recovered(calm)

    def error(self, step: int) -> DivergedError:
        """Return the error for a model that is not sound after this step."""
        return DivergedError(
            f"Training has diverged: the loss blew up at step {self._blew_up_at or step}, and the "
            f"model has not recovered by step {step}. Nothing of that state is saved."
        )

    def _take(self, block: StepSums, step: int) -> None:
        self._window.append(block)
        is_wild = self._is_wild(block, self._window)
        self._were_wild.append(is_wild)
        if is_wild and self._blew_up_at is None:
            self._blew_up_at = step
        verdicts = zip(self._window, self._were_wild, strict=True)
        calm = [earlier for earlier, was_wild in verdicts if not was_wild]
        wild = sum(self._were_wild)

        if self._has_high_loss:
            self._failed_validation = False  # it says nothing of the model after the spike
        if wild > WILD_SHARE * WINDOW_BLOCKS:
            self._has_high_loss = True
            self.awaits_validation = True
        elif self._has_high_loss:
            self._has_high_loss = not self._has_recovered(calm)

        self._spike_blocks = self._spike_blocks + 1 if self.is_spiking else 0
        if not (wild or self.is_spiking):
            self._blew_up_at = None
            self._remember(sum(calm, StepSums()))

    def _remember(self, window: StepSums) -> None:
        """The average lags, so that a loss that climbs for some steps does not lower the bar."""
        self._was_flat = window.is_flat()
        gains = window.gains()
        before = np.array(self.gains or np.zeros_like(gains))
        self.gains = (before + (gains - before) / WINDOW_BLOCKS).tolist()

    def _is_wild(self, block: StepSums, window: Sequence[StepSums]) -> bool:
        if np.any(block.losses > WILD_LOSS * block.weight):
            return True
        if self._blew_up_at is not None and block.is_flat() and not self._was_flat:
            return True
        is_extreme = np.asarray(block.extremes > EXTREME_SHARE * block.weight)
        return bool(is_extreme.any() and np.any(is_extreme & ~sum(window, StepSums()).separates()))

    def _has_recovered(self, calm: Sequence[StepSums]) -> bool:
        pooled = sum(calm, StepSums())
        if not pooled.weight:
            return False
        if np.any((pooled.extremes > LINGERING_SHARE * pooled.weight) & ~pooled.separates()):
            return False
        before = np.maximum(self.gains or 0, 0)
        return bool(np.all(pooled.gains() >= before - np.maximum(before / 2, GAIN_SLACK)))
