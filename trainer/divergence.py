"""Tells a run that has diverged from one whose loss has only spiked.

The loss alone cannot: its size follows the sample weights, one bad row can make up all of it, and
a wrecked model has none on a batch without a positive. So this goes by the logits of each step's
global batch, and takes the negatives and the positives of each label as classes of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.errors import RunError
from trainer.grouped import Scored

# A step is wild for a class if more than WILD_SHARE of its samples are blunders, or if their logits
# are larger than WILD_LOGIT on average.
BLUNDER_LOGIT = 20.0  # on the wrong side, where the true label has odds of 2 in 10^9
WILD_SHARE = 0.1
WILD_LOGIT = 1e4

# Wild steps often kill every ReLU. The loss is then small again, but all samples get one score. A
# step is flat if more than FLAT_SHARE of its samples do.
FLAT_SHARE = 0.98
FLAT_SAMPLES = 8  # fewer say nothing
FLAT_STEPS = 50  # for so long after a wild step, a flat one is put down to it
BUCKETS = 13  # a prime, so that the few bits of a bf16 logit fill them all

# A wild step raises a class's level by one, and any other step with that class lowers it by one.
SPIKE_LEVEL = 3  # from here on, saves are left out
DIVERGED_LEVEL = 200  # and here the run ends

REMEDY = (
    "Lower optimizer.dense.lr or optimizer.sparse.lr; under `dense_transform: none`, check the "
    "dense values too."
)


class DivergedError(RunError):
    """Training has wrecked the model. The argument says how that shows, and gets the remedy."""

    def __str__(self) -> str:
        return f"{self.args[0]} {REMEDY}"


@dataclass(frozen=True)
class LogitCounts:
    """What the logits of some steps were like, in sums that add up over the workers.

    A sample or a label with a weight of 0 is not trained on, and does not count.
    """

    samples: np.ndarray  # [steps, classes]
    blunders: np.ndarray  # [steps, classes]
    magnitudes: np.ndarray  # [steps, classes], the sum of the logits' absolute values
    buckets: np.ndarray  # [steps, BUCKETS], samples by a hash of their first logit

    @classmethod
    def of(cls, scored: Scored, sizes: Sequence[int], label_weights: Sequence[float]) -> Self:
        """Count samples that lie one step after another, with `sizes[n]` of them in step n."""
        trained = np.flatnonzero(label_weights)
        logits = scored.logits[:, trained]
        labels = scored.labels[:, trained]
        steps = np.repeat(np.arange(len(sizes)), sizes)[:, None]
        if scored.weights is not None:
            counted = scored.weights > 0
            logits, labels, steps = logits[counted], labels[counted], steps[counted]

        def sums(columns: np.ndarray, width: int, values: np.ndarray | None = None) -> np.ndarray:
            cells = (steps * width + columns).ravel()
            weights = None if values is None else values.ravel()
            return np.bincount(cells, weights, len(sizes) * width).reshape(-1, width)

        classes = 2 * np.arange(len(trained)) + labels
        width = 2 * len(trained)
        magnitudes = np.abs(logits)
        is_blunder = (magnitudes > BLUNDER_LOGIT) & ((logits > 0) != labels)
        return cls(
            samples=sums(classes, width),
            blunders=sums(classes, width, is_blunder),
            magnitudes=sums(classes, width, magnitudes),
            buckets=sums(logits[:, :1].view(np.uint32) % BUCKETS, BUCKETS),
        )

    @classmethod
    def in_turn(cls, parts: Sequence["LogitCounts"]) -> Self:
        """Join the steps of one worker."""
        return cls(
            np.concatenate([part.samples for part in parts]),
            np.concatenate([part.blunders for part in parts]),
            np.concatenate([part.magnitudes for part in parts]),
            np.concatenate([part.buckets for part in parts]),
        )

    def __add__(self, other: "LogitCounts") -> "LogitCounts":
        return LogitCounts(
            self.samples + other.samples,
            self.blunders + other.blunders,
            self.magnitudes + other.magnitudes,
            self.buckets + other.buckets,
        )

    def wild(self) -> np.ndarray:
        """Return [steps, classes], true where a step is wild for a class."""
        is_calm = self.blunders <= WILD_SHARE * self.samples
        is_calm &= self.magnitudes <= WILD_LOGIT * self.samples  # which NaN fails too
        return ~is_calm

    def flat(self) -> np.ndarray:
        """Return [steps], true where nearly all samples have one logit."""
        samples = self.buckets.sum(axis=1)
        return (samples >= FLAT_SAMPLES) & (self.buckets.max(axis=1) > FLAT_SHARE * samples)


class DivergenceWatch:
    """Follows a run step by step, so it does not matter how the steps are cut into reports."""

    def __init__(self) -> None:
        self._levels = np.zeros(1, np.int64)  # one for each class, once a step has been seen
        self._spike_began = 0
        self._steps_to_settle = 0  # until a flat step is no longer put down to the last wild one
        self._was_flat = False  # before the spike, as with data whose rows are nearly all alike

    @property
    def is_spiking(self) -> bool:
        return bool(self._levels.max() >= SPIKE_LEVEL)

    def observe(self, last_step: int, counts: LogitCounts, not_finite_at: int | None) -> None:
        """Take in the steps that end with `last_step`, and raise if the run has diverged."""
        steps = zip(counts.wild(), counts.flat(), counts.samples > 0, strict=True)
        first_step = last_step - len(counts.samples) + 1
        for step, (is_wild, is_flat, is_present) in enumerate(steps, first_step):
            if step == not_finite_at:
                raise DivergedError(f"The loss is not finite at step {step}.")
            if is_wild.any():
                if not self._steps_to_settle:
                    self._spike_began = step
                self._steps_to_settle = FLAT_STEPS
            elif is_flat and self._blames_spike_for_flatness():
                is_wild = is_present
                self._steps_to_settle = FLAT_STEPS
            elif self._steps_to_settle:
                self._steps_to_settle -= 1
            else:
                self._was_flat = is_flat
            self._levels = np.maximum(self._levels + _votes(is_wild, is_present), 0)
            if self._levels.max() >= DIVERGED_LEVEL:
                raise self.error(step)

    def accepts(self, rescored: LogitCounts) -> bool:
        """Return whether the model is sound, given how it now scores its latest batches."""
        is_wild = rescored.wild()
        if self._blames_spike_for_flatness():
            is_wild |= rescored.flat()[:, None]
        return bool(_votes(is_wild, rescored.samples > 0).sum(axis=0).max() <= 0)

    def error(self, step: int) -> DivergedError:
        """Return the error for a model that is not sound after this step."""
        began = self._spike_began if self._steps_to_settle else step
        return DivergedError(
            f"Training has diverged: the loss blew up at step {began}, and the model has not "
            f"recovered by step {step}. Nothing of that state is saved."
        )

    def _blames_spike_for_flatness(self) -> bool:
        return self._steps_to_settle > 0 and not self._was_flat


def _votes(is_wild: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Return 1 where a class is wild, -1 where it is not, and 0 where a step lacks it."""
    return np.where(is_wild, 1, -1) * is_present
