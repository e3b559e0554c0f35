"""GAUC: the mean of each group's own AUC, weighted by its samples."""

from typing import NamedTuple

import numpy as np

from trainer.core.hashing import NO_GROUP


class Scored(NamedTuple):
    """Samples with their logits, without any padding."""

    logits: np.ndarray  # [samples, labels]
    labels: np.ndarray  # [samples, labels], bool
    weights: np.ndarray | None  # [samples]
    groups: np.ndarray | None  # [samples]; NO_GROUP for a sample that is in none


def joined(parts: list[Scored]) -> Scored:
    """Concatenate the samples of several batches or workers."""
    columns = zip(*parts, strict=True)
    return Scored._make(None if x[0] is None else np.concatenate(x) for x in columns)


def gauc(scored: Scored, label: int) -> float | None:
    """Return the GAUC of the label at this index.

    Groups of one class have no AUC, and are left out. If no other group is left, return None.
    """
    assert scored.groups is not None
    order = np.lexsort((scored.logits[:, label], scored.groups))
    groups = scored.groups[order]
    scores = scored.logits[order, label]
    weights = (groups != NO_GROUP) * (1.0 if scored.weights is None else scored.weights[order])
    positive = scored.labels[order, label]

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
