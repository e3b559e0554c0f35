"""Retrieval's lists and metrics by brute force, one row at a time."""

import math
from collections import defaultdict

import numpy as np


def full_list(scores, seen):
    """Return the indices of all unseen items, best first."""
    return [n for n in np.argsort(-np.asarray(scores), kind="stable").tolist() if n not in seen]


def metrics_of(lists, targets, cutoffs, items, weights=None, groups=None):
    """`lists` are each row's `full_list`, in the terms of `targets`."""
    weights = [1] * len(lists) if weights is None else weights
    groups = range(len(lists)) if groups is None else groups
    rows = [row for row in zip(lists, targets, weights, groups, strict=True) if row[2] > 0]
    places = [x.index(target) + 1 if target in x else math.inf for x, target, _, _ in rows]
    by_group = defaultdict(list)
    for row in rows:
        if row[3] is not None:
            by_group[row[3]].append(row)

    def mean(values):
        return np.average(values, weights=[row[2] for row in rows])

    def recall(group, k):
        found = {target for x, target, _, _ in group if target in x[:k]}
        return len(found) / len({row[1] for row in group})

    metrics = {"mrr": mean([1 / place for place in places])}
    for k in cutoffs:
        metrics[f"hr@{k}"] = mean([place <= k for place in places])
        metrics[f"ndcg@{k}"] = mean([(place <= k) / math.log2(place + 1) for place in places])
        metrics[f"coverage@{k}"] = len({item for row in rows for item in row[0][:k]}) / items
        metrics[f"recall@{k}"] = np.average(
            [recall(group, k) for group in by_group.values()],
            weights=[np.mean([row[2] for row in group]) for group in by_group.values()],
        )
    return metrics
