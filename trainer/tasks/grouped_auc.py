"""GAUC: the mean of each group's own AUC, weighted by its samples."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trainer.core.hashing import NO_GROUP, hash_rows
from trainer.runtime.comm import Communicator
from trainer.tasks.task import Scored, joined


@dataclass(frozen=True)
class GaucState:
    """The GAUC of one binary label. States merge with `+`.

    A group's samples may be in any batch, so each is kept until the state is `settled`.
    """

    parts: tuple[Scored, ...] = ()
    has_groups: bool = False
    # Of the settled groups that have both classes:
    weight: float = 0.0
    weighted_auc: float = 0.0

    @classmethod
    def of(
        cls, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, groups: np.ndarray
    ) -> Self:
        """Return the state of some samples. All four arrays are [samples]."""
        return cls((Scored(logits[:, None], labels[:, None], weights, groups),), has_groups=True)

    def __add__(self, other: "GaucState") -> "GaucState":
        return GaucState(
            self.parts + other.parts,
            self.has_groups or other.has_groups,
            self.weight + other.weight,
            self.weighted_auc + other.weighted_auc,
        )

    def settled(self, comm: Communicator) -> "GaucState":
        """Trade the samples for those of whole groups, and keep only sums. All workers call it."""
        if not self.parts:
            return self
        return replace(self, parts=()) + _summed(_whole_groups(joined(self.parts), comm))

    def metrics(self) -> dict[str, float | None]:
        """Return `gauc`, or no metric at all if no samples came with groups.

        Groups of one class have no AUC, and are left out. If no other group is left, it is None.
        """
        if not self.has_groups:
            return {}
        total = self + _summed(joined(self.parts)) if self.parts else self
        return {"gauc": total.weighted_auc / total.weight if total.weight else None}


def _whole_groups(scored: Scored, comm: Communicator) -> Scored:
    """Send each sample that has a group to that group's worker, and return those that come."""
    assert scored.groups is not None
    if comm.size == 1:
        return scored
    grouped = np.flatnonzero(scored.groups != NO_GROUP)
    owners = hash_rows(scored.groups[grouped], comm.size)
    rows = grouped[owners.argsort(kind="stable")]
    counts = np.bincount(owners, minlength=comm.size)
    return Scored._make(None if x is None else comm.trade(x[rows], counts) for x in scored)


def _summed(scored: Scored) -> GaucState:
    """Return the settled state of one label's samples, which must be all those of their groups."""
    assert scored.groups is not None
    if not len(scored.groups):
        return GaucState()
    order = np.lexsort((scored.logits[:, 0], scored.groups))
    groups = scored.groups[order]
    scores = scored.logits[order, 0]
    weights = (groups != NO_GROUP) * (1.0 if scored.weights is None else scored.weights[order])
    positive = scored.labels[order, 0].astype(bool, copy=False)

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
    aucs = area[mixed] / (positives * negatives)[mixed]
    sizes = (positives + negatives)[mixed]
    return GaucState(weight=float(sizes.sum()), weighted_auc=float((sizes * aucs).sum()))
