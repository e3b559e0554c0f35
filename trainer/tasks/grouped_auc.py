"""GAUC: the mean of each group's own AUC, weighted by its samples."""

from typing import NamedTuple

import numpy as np

from trainer.core.hashing import NO_GROUP


class Scored(NamedTuple):
    """Real samples, with their scores."""

    logits: np.ndarray  # [samples, labels], as is `labels`
    labels: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray | None


def joined(parts: list[Scored]) -> Scored:
    columns = zip(*parts, strict=True)
    return Scored._make(None if x[0] is None else np.concatenate(x) for x in columns)


def gauc(scored: Scored, label: int) -> float | None:
    """Groups of one class have no AUC, and are left out. None: no other group is left."""
    assert scored.groups is not None
    order = np.lexsort((scored.logits[:, label], scored.groups))
    groups = scored.groups[order]
    scores = scored.logits[order, label]
    weights = (groups != NO_GROUP) * (1.0 if scored.weights is None else scored.weights[order])
    positive = scored.labels[order, label]

    # A tie is a run of one score within a group.
    new_group = np.r_[True, groups[1:] != groups[:-1]]
    (ties,) = np.nonzero(new_group | np.r_[True, scores[1:] != scores[:-1]])
    positives = np.add.reduceat(weights * positive, ties, dtype=np.float64)
    negatives = np.add.reduceat(weights * ~positive, ties, dtype=np.float64)
    (firsts,) = np.nonzero(new_group[ties])
    before = np.cumsum(negatives) - negatives
    outranked = (
        before - np.repeat(before[firsts], np.diff(firsts, append=len(ties))) + negatives / 2
    )

    area, positives, negatives = (
        np.add.reduceat(values, firsts) for values in (positives * outranked, positives, negatives)
    )
    if not (mixed := (positives > 0) & (negatives > 0)).any():
        return None
    aucs = area[mixed] / (positives * negatives)[mixed]
    return float(np.average(aucs, weights=(positives + negatives)[mixed]))
