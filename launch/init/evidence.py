"""Statistics of one sampled column: how many values it has, and how it relates to the label.

`roles` and `outcomes` decide by these. Unless a docstring says otherwise, each array is [rows], and
labels are 0 or 1.
"""

import math

import numpy as np

MIN_GAIN_NATS = 8  # a drop in the summed log loss that noise hardly ever reaches
MIN_SHARED_IDS = 50  # two columns may have fewer values in common by chance
TREND_DEGREE = 5  # of the polynomial that stands for a smooth trend
PROBES = 1000  # how many of a column's values are looked up in another, to measure their overlap


def distinct_estimate(counts: np.ndarray, share: float) -> int:
    """Estimate the number of distinct values in all rows, from a sample of `share` of them.

    `counts` [distinct] says how often each value occurs in the sample. This is the estimator of
    Chao and Lin (2012), for a sample without replacement.
    """
    once = int((counts == 1).sum())
    twice = int((counts == 2).sum())
    if share >= 1 or not once:
        return len(counts)
    return len(counts) + round(once**2 / (2 * twice + once * share / (1 - share)))


def comes_in_runs(keys: np.ndarray) -> bool:
    """Return whether the rows of each value lie together, as in data that is sorted by it."""
    distinct = len(np.unique(keys))
    return 2 * distinct < len(keys) and int(np.count_nonzero(np.diff(keys))) < 1.1 * distinct


def is_serial(numbers: np.ndarray, rows: int) -> bool:
    """Return whether integers number the rows of the data, which has `rows` in all.

    They do if they are distinct and fill a narrow range, or nearly distinct and nearly monotonic.
    """
    distinct = len(np.unique(numbers))
    if distinct == len(numbers) and np.ptp(numbers) < 2 * rows:
        return True
    return distinct > 0.9 * len(numbers) and abs(np.sign(np.diff(numbers)).sum()) > 0.8 * distinct


def is_smooth(numbers: np.ndarray, bins: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether a column's quantile bins predict the label, and better than its values do.

    That is so for a quantity. An id's effect is lost when it is binned with its neighbours.
    """
    constant = _loss(np.zeros_like(bins), labels, smoothing=20)
    by_range = _loss(bins, labels, smoothing=20)
    by_value = _loss(numbers, labels, smoothing=20)
    return by_range < min(by_value, constant - MIN_GAIN_NATS)


def signal_beyond_trend(numbers: np.ndarray, labels: np.ndarray) -> float:
    """Return how far single values depart from a column's smooth trend, in standard deviations.

    If only the size of a number matters, the trend's errors on two rows of one value are
    independent, and their products add up to about zero. An id's own effect makes them positive.
    """
    is_known = ~np.isnan(numbers)
    labels = labels[is_known].astype(np.float64)
    _, inverse, counts = np.unique(numbers[is_known], return_inverse=True, return_counts=True)
    # The trend is a least-squares polynomial from each value's rank to its rate of positives.
    ranks = (2 * np.cumsum(counts) - counts) / len(inverse) - 1  # from -1 to 1
    basis = np.polynomial.legendre.legvander(ranks, TREND_DEGREE)
    weights = np.sqrt(counts)
    rates = np.bincount(inverse, labels) / counts
    coefficients = np.linalg.lstsq(basis * weights[:, None], rates * weights)[0]
    margin = min(labels.mean(), 1 - labels.mean()) / 10
    trend = np.clip(basis @ coefficients, margin, 1 - margin)
    errors = labels - trend[inverse]
    # The sum, over all pairs of rows with the same value, of the product of their errors.
    products = (np.bincount(inverse, errors) ** 2).sum() - (errors**2).sum()
    variance = 2 * (counts * (counts - 1) * (trend * (1 - trend)) ** 2).sum()
    return float(products / np.sqrt(variance)) if variance else 0


def shared_values(own: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Return the share of `own` that `other` has too, and the share that it would by chance.

    Both hold distinct integers, sorted. The share by chance is how densely `other` fills the range
    of `own`: the ids 1 to 1,000 include every age, which says nothing.
    """
    if min(len(own), len(other)) < MIN_SHARED_IDS:
        return 0, 0
    stride = math.ceil(len(own) / PROBES)
    probes = own[::stride]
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


def explained_entropy(codes: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of the label's entropy that knowing a row's code removes."""
    if labels.min() == labels.max():
        return 0
    return 1 - _loss(codes, labels, smoothing=1) / _loss(np.zeros(len(codes)), labels, smoothing=1)


def _loss(codes: np.ndarray, labels: np.ndarray, smoothing: float) -> float:
    """Return the summed log loss of predicting each row from the other rows with its code.

    The prediction is their rate of positives, pulled towards the overall rate by `smoothing`
    imaginary rows.
    """
    _, inverse, counts = np.unique(codes, return_inverse=True, return_counts=True)
    prior = (labels.sum(dtype=np.float64) + 1) / (len(labels) + 2)
    other_positives = np.bincount(inverse, labels)[inverse] - labels
    rates = (other_positives + smoothing * prior) / (counts[inverse] - 1 + smoothing)
    return float(-np.log(np.where(labels, rates, 1 - rates)).sum())
