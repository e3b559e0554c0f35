"""What a sample tells of a column: how many values it has, and how it bears on the label."""

import math

import numpy as np

LEAST_NATS = 8  # a gain that noise hardly ever reaches
SHARED_IDS = 50  # fewer are in common by chance
TREND_DEGREE = 5  # of the polynomial that stands for a smooth trend
PROBES = 1000  # so many of a column's values tell how much of it another column has


def distinct_estimate(counts: np.ndarray, share: float) -> int:
    """Given how often each value is in a share of the rows, return how many all rows have.

    This is the estimator of Chao and Lin (2012), for a sample without replacement.
    """
    once = int((counts == 1).sum())
    twice = int((counts == 2).sum())
    if share >= 1 or not once:
        return len(counts)
    return len(counts) + round(once**2 / (2 * twice + once * share / (1 - share)))


def comes_in_runs(keys: np.ndarray) -> bool:
    """Return whether the rows of each value lie together."""
    distinct = len(np.unique(keys))
    return 2 * distinct < len(keys) and int(np.count_nonzero(np.diff(keys))) < 1.1 * distinct


def is_serial(numbers: np.ndarray, rows: int) -> bool:
    """Return whether a sample's integers count the data's rows, in their order or another."""
    distinct = len(np.unique(numbers))
    if distinct == len(numbers) and np.ptp(numbers) < 2 * rows:
        return True
    return distinct > 0.9 * len(numbers) and abs(np.sign(np.diff(numbers)).sum()) > 0.8 * distinct


def is_smooth(numbers: np.ndarray, bins: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether ranges of a column predict the label, and do so better than its values."""
    constant, by_range, by_value = (_loss(x, labels, 20) for x in (0 * bins, bins, numbers))
    return by_range < min(by_value, constant - LEAST_NATS)


def signal_beyond_trend(numbers: np.ndarray, labels: np.ndarray) -> float:
    """Return how far single values depart from a column's smooth trend, in standard deviations.

    If only the size of a number matters, the trend's errors on two rows of one value are
    independent, and their products add up to about zero. An id's own effect makes them positive.
    """
    is_known = ~np.isnan(numbers)
    labels = labels[is_known].astype(np.float64)
    _, at, counts = np.unique(numbers[is_known], return_inverse=True, return_counts=True)
    ranks = (2 * np.cumsum(counts) - counts) / len(at) - 1  # from -1 to 1
    basis = np.polynomial.legendre.legvander(ranks, TREND_DEGREE)
    weights = np.sqrt(counts)
    rates = np.bincount(at, labels) / counts
    fit = np.linalg.lstsq(basis * weights[:, None], rates * weights)[0]
    margin = min(labels.mean(), 1 - labels.mean()) / 10
    trend = np.clip(basis @ fit, margin, 1 - margin)
    errors = labels - trend[at]
    products = (np.bincount(at, errors) ** 2).sum() - (errors**2).sum()
    variance = 2 * (counts * (counts - 1) * (trend * (1 - trend)) ** 2).sum()
    return float(products / np.sqrt(variance)) if variance else 0


def shared_values(own: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Return the share of `own` that `other` has too, and the share that it would by chance.

    Both are distinct integers, sorted. Chance goes by how densely `other` fills the range of
    `own`: the ids 1 to 1,000 include every age, which says nothing.
    """
    if min(len(own), len(other)) < SHARED_IDS:
        return 0, 0
    probes = own[:: -(-len(own) // PROBES)]
    found = other[other.searchsorted(probes).clip(max=len(other) - 1)] == probes
    if not found.any():
        return 0, 0
    # Only the middle half of the values in common counts, as a few outliers would thin any range.
    common = probes[found]
    low = common[len(common) // 4]
    high = common[3 * len(common) // 4]
    within = other.searchsorted(high, side="right") - other.searchsorted(low)
    return float(found.mean()), int(within) / (int(high) - int(low) + 1)


def chance_of_missing(rows: int, marked: int, drawn: int) -> float:
    """Return the probability that `drawn` random rows include none of the `marked` ones."""
    if marked + drawn > rows:
        return 0
    free = math.lgamma(rows - marked + 1) - math.lgamma(rows - marked - drawn + 1)
    return math.exp(free - math.lgamma(rows + 1) + math.lgamma(rows - drawn + 1))


def is_sorted_by(labels: np.ndarray) -> bool:
    """Return whether the label changes from row to row far less often than if they were mixed."""
    if_mixed = 2 * float(labels.sum()) * (1 - float(labels.mean()))
    return 0 < int(np.count_nonzero(np.diff(labels))) < if_mixed / 10


def explained(codes: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of the label's entropy that the codes take away."""
    if labels.min() == labels.max():
        return 0
    return 1 - _loss(codes, labels, 1) / _loss(np.zeros(len(codes)), labels, 1)


def _loss(codes: np.ndarray, labels: np.ndarray, caution: float) -> float:
    """Return the log loss of predicting each row by the click rate of the others with its code."""
    _, at, counts = np.unique(codes, return_inverse=True, return_counts=True)
    prior = (labels.sum(dtype=np.float64) + 1) / (len(labels) + 2)
    rates = (np.bincount(at, labels)[at] - labels + caution * prior) / (counts[at] - 1 + caution)
    return float(-np.log(np.where(labels, rates, 1 - rates)).sum())
