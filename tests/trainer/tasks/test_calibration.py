import numpy as np
import pytest
import torch

from trainer.tasks.binary import BinaryHead
from trainer.tasks.head import Scored
from trainer.tasks.multiclass import MulticlassHead
from trainer.tasks.regression import RegressionHead

ROWS = 3000


@pytest.mark.parametrize(
    ("head", "classes"),
    [
        (BinaryHead(offset=-1.0), 2),
        (RegressionHead(center=1e6, scale=3), 50),
        (MulticlassHead(("a", "b", "c")), 3),
    ],
)
def test_a_curve_has_the_means_of_each_tenth_however_the_samples_are_cut(head, classes):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(ROWS, head.width)).astype(np.float32)
    labels = rng.integers(classes, size=ROWS).astype(np.float32)
    weights = rng.integers(3, size=ROWS).astype(np.float32)
    scored = Scored(logits, labels, weights, None)
    first, second = (head.metric_state(scored.rows(x), training=False) for x in np.s_[:7, 7:])

    predicted, *probabilities = head.scores(torch.from_numpy(logits))
    if probabilities:
        predicted, labels = np.max(probabilities, axis=0), logits.argmax(axis=1) == labels
    order = predicted.argsort()
    tenths = 10 * (weights[order].cumsum(dtype=float) - weights[order] / 2) // weights.sum()
    expected = [
        [np.average(x[rows], weights=weights[rows].astype(float)) for x in (predicted, labels)]
        for rows in (order[tenths == n] for n in range(10))
    ]
    np.testing.assert_allclose((first + second).calibration_curve(), expected, atol=1e-5, rtol=0)
    assert head.metric_state(scored.rows(np.s_[:0]), training=False).calibration_curve() == []
