"""GAUC: the mean of each group's own AUC, weighted by its samples."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.core.hashing import NO_GROUP
from trainer.tasks.task import Scored, joined


@dataclass(frozen=True)
class GaucState:
    """Every sample of one binary label, since a group's samples may be in any batch.

    States merge with `+`.
    """

    parts: tuple[Scored, ...] = ()

    @classmethod
    def of(
        cls, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, groups: np.ndarray
    ) -> Self:
        """Return the state of some samples. All four arrays are [samples]."""
        return cls((Scored(logits[:, None], labels[:, None], weights, groups),))

    def __add__(self, other: "GaucState") -> "GaucState":
        return GaucState(self.parts + other.parts)

    def metrics(self) -> dict[str, float | None]:
        """Return `gauc`, or no metric at all if no samples came with groups."""
        return {"gauc": gauc(joined(self.parts), 0)} if self.parts else {}


def gauc(scored: Scored, label: int) -> float | None:
    """Return the GAUC of the label at this index.

    Groups of one class have no AUC, and are left out. If no other group is left, return None.
    """
    assert scored.groups is not None
    order = np.lexsort((scored.logits[:, label], scored.groups))
    groups = scored.groups[order]
    scores = scored.logits[order, label]
    weights = (groups != NO_GROUP) * (1.0 if scored.weights is None else scored.weights[order])
    positive = scored.labels[order, label].astype(bool, copy=False)

    # A tie is a run of equal scores within a group. The arrays below have an entry for each tie.
    new_group = np.r_[True, groups[1:] != groups[:-1]]
    new_score = np.r_[True, scores[1:] != scores[:-1]]
    tie_starts = np.flatnonzero(new_group | new_score)
    positives = np.add.reduceat(weights * positive, tie_starts, dtype=np.float64)
    negatives = np.add.reduceat(weights * ~positive, tie_starts, dtype=np.float64)
    group_starts = np.flatnonzero(new_group[tie_starts])
    ties_per_group = np.diff(group_starts, append=len(tie_starts))
    before = np.cumsum(negatives) - negatives
    # A positive outranks the lower negatives of its group, and half of those that it ties with.
    outranked = before - np.repeat(before[group_starts], ties_per_group) + negatives / 2

    # From here on, the arrays have an entry for each group.
    area = np.add.reduceat(positives * outranked, group_starts)
    positives = np.add.reduceat(positives, group_starts)
    negatives = np.add.reduceat(negatives, group_starts)
    mixed = (positives > 0) & (negatives > 0)
    if not mixed.any():
        return None
    aucs = area[mixed] / (positives * negatives)[mixed]
    return float(np.average(aucs, weights=(positives + negatives)[mixed]))
