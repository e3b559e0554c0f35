"""Calibration curves: the mean label by the mean prediction, for each tenth of the samples."""

from typing import Self

import numpy as np

from trainer.tasks.metrics import Histogram

POINTS = 10
BINS = 2**12  # of the histogram that the points are cut from

Curve = list[list[float]]  # [points, 2]: what was predicted and what was observed, ascending


class CalibrationState(Histogram):
    """For each bin of predictions: the samples' weight, and the weighted sums of both values."""

    @classmethod
    def of(
        cls,
        order: np.ndarray,
        predicted: np.ndarray,
        observed: np.ndarray,
        weights: np.ndarray | None,
    ) -> Self:
        """All are [samples]. `order` is float32, and rises with the prediction."""
        sums = np.stack([np.ones(len(order)), predicted, observed])
        return cls.summing(order, sums if weights is None else sums * weights, BINS)

    @classmethod
    def empty(cls) -> Self:
        return cls(BINS, counts=np.zeros((3, 0)))

    def curve(self) -> Curve:
        return curve_of(*self.counts)


def curve_of(weights: np.ndarray, predicted: np.ndarray, observed: np.ndarray) -> Curve:
    """Gather ascending bins into points of about equal weight. All are sums for each: [bins].

    A bin is never split, so there are fewer points if many predictions are equal.
    """
    if not weights.any():
        return []
    middles = (weights.cumsum() - weights / 2) / weights.sum()
    points = np.minimum(middles * POINTS, POINTS - 1).astype(np.int64)
    weight, *sums = (np.bincount(points, x) for x in (weights, predicted, observed))
    means = np.transpose(sums)[weight > 0] / weight[weight > 0, None]
    return list(means[np.isfinite(means).all(axis=1)].tolist())
