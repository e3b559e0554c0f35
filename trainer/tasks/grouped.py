"""The metrics that rank each group's samples among themselves: GAUC and NDCG@k."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from trainer.core.hashing import NO_GROUP, hash_rows
from trainer.runtime.comm import Communicator
from trainer.tasks.head import Scored, joined


@dataclass(frozen=True)
class GroupedState:
    """One label's metrics by group. States merge with `+`.

    A group's samples may be in any batch, so each is kept until the state is `settled`.
    """

    cutoffs: tuple[int, ...]  # each k of NDCG@k
    has_auc: bool
    parts: tuple[Scored, ...] = ()
    # By metric, over the settled groups: the weighted sum of its values, and that of the weights.
    sums: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, scored: Scored, cutoffs: tuple[int, ...], has_auc: bool) -> Self:
        """Return the state of some samples, all of whose arrays are [samples]."""
        return cls(cutoffs, has_auc, () if scored.groups is None else (scored,))

    def __add__(self, other: "GroupedState") -> "GroupedState":
        added = {name: sums + self.sums.get(name, 0) for name, sums in other.sums.items()}
        return replace(self, parts=self.parts + other.parts, sums=self.sums | added)

    def settled(self, comm: Communicator) -> "GroupedState":
        """Trade the samples for those of whole groups, and keep only sums. All workers call it."""
        return self._summed(whole_groups(joined(self.parts), comm)) if self.parts else self

    def metrics(self) -> dict[str, float | None]:
        """Return no metric at all if no samples came with groups, and None if no group has it."""
        total = self._summed(joined(self.parts)) if self.parts else self
        return {
            name: float(value / weight) if weight and np.isfinite(value) else None
            for name, (value, weight) in total.sums.items()
        }

    def _summed(self, scored: Scored) -> "GroupedState":
        """Return the settled state, with these samples for `parts`. Their groups must be whole."""
        assert scored.groups is not None
        counts = scored.groups != NO_GROUP
        if scored.weights is not None:
            counts &= scored.weights > 0
        names = ["gauc"] * self.has_auc + [f"ndcg@{k}" for k in self.cutoffs]
        found = [np.zeros(2)] * len(names)
        if counts.any():
            ranked = _Ranked.of(scored, counts)
            found = [_gauc(ranked)] if self.has_auc else []
            found += _ndcgs(ranked, self.cutoffs)
        own = replace(self, parts=(), sums=dict(zip(names, found, strict=True)))
        return replace(self, parts=()) + own


class _Ranked(NamedTuple):
    """Samples in the order of their groups, and within each from the highest score down."""

    labels: np.ndarray  # [samples], as is `weights`
    weights: np.ndarray
    group_starts: np.ndarray  # [groups], the index of each one's first sample
    tie_starts: np.ndarray  # [ties]; a tie is a run of equal scores within a group
    first_ties: np.ndarray  # [groups], the index of each one's first tie

    @classmethod
    def of(cls, scored: Scored, counts: np.ndarray) -> Self:
        """Rank the samples that the mask `counts` picks."""
        assert scored.groups is not None
        order = np.lexsort((-scored.logits, scored.groups))
        scores, labels, weights, groups = scored.rows(order[counts[order]])
        assert groups is not None
        new_group = np.r_[True, groups[1:] != groups[:-1]]
        tie_starts = np.flatnonzero(new_group | np.r_[True, scores[1:] != scores[:-1]])
        return cls(
            labels=labels,
            weights=np.ones(len(labels), np.float32) if weights is None else weights,
            group_starts=np.flatnonzero(new_group),
            tie_starts=tie_starts,
            first_ties=np.flatnonzero(new_group[tie_starts]),
        )


def whole_groups(scored: Scored, comm: Communicator) -> Scored:
    """Send each sample that has a group to that group's worker, and return those that come."""
    assert scored.groups is not None
    if comm.size == 1:
        return scored
    grouped = np.flatnonzero(scored.groups != NO_GROUP)
    owners = hash_rows(scored.groups[grouped], comm.size)
    rows = grouped[owners.argsort(kind="stable")]
    counts = np.bincount(owners, minlength=comm.size)
    return Scored._make(None if x is None else comm.trade(x[rows], counts) for x in scored)


def _sums(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, starts, dtype=np.float64)


def _gauc(ranked: _Ranked) -> np.ndarray:
    """Sum each group's own AUC, weighted by its samples. Groups of one class have none."""
    # These arrays have an entry for each tie.
    positives = _sums(ranked.weights * ranked.labels, ranked.tie_starts)
    negatives = _sums(ranked.weights * (np.float32(1) - ranked.labels), ranked.tie_starts)
    ties_per_group = np.diff(ranked.first_ties, append=len(positives))
    before = np.cumsum(positives) - positives
    # A negative is outranked by the higher positives of its group, and half of those it ties with.
    above = before - np.repeat(before[ranked.first_ties], ties_per_group) + positives / 2

    # From here on, the arrays have an entry for each group.
    area = _sums(negatives * above, ranked.first_ties)
    positives = _sums(positives, ranked.first_ties)
    negatives = _sums(negatives, ranked.first_ties)
    mixed = (positives > 0) & (negatives > 0)
    aucs = area[mixed] / (positives * negatives)[mixed]
    sizes = (positives + negatives)[mixed]
    return np.array([(sizes * aucs).sum(), sizes.sum()])


def _ndcgs(ranked: _Ranked, cutoffs: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Sum each group's NDCG at each cutoff, weighted by the mean weight of its samples.

    As in scikit-learn, a label is its own gain, tied samples share their gains, a group with no
    gain counts as 0, and neither a group of one sample nor a negative gain has an NDCG.
    """
    gains = ranked.labels.astype(np.float32)
    starts = ranked.group_starts
    sizes = np.diff(starts, append=len(gains))
    weights = _sums(ranked.weights, starts) / sizes * (sizes > 1)
    own_start = np.repeat(starts, sizes)
    best_gains = gains[np.lexsort((-gains, own_start))]
    ranks = np.arange(len(gains)) - own_start
    tie_gains = _sums(gains, ranked.tie_starts) / np.diff(ranked.tie_starts, append=len(gains))
    for k in cutoffs:
        discounts = (ranks < k) / np.log2(ranks + 2)
        found = _sums(tie_gains * _sums(discounts, ranked.tie_starts), ranked.first_ties)
        best = _sums(best_gains * discounts, starts)
        total = (weights * found / np.where(best > 0, best, 1)).sum()
        yield np.array([np.nan if gains.min() < 0 else total, weights.sum()])
