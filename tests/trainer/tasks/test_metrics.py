import operator
from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import (
    accuracy_score,
    average_precision_score,
    log_loss,
    ndcg_score,
    roc_auc_score,
)

from trainer.core.hashing import NO_GROUP
from trainer.data.batch import Batch, BufferLayout
from trainer.monitoring.meter import Meter
from trainer.tasks.binary import BinaryHead, BinaryMetricState
from trainer.tasks.grouped import GroupedState
from trainer.tasks.head import Scored
from trainer.tasks.metrics import EVALUATION_SCORES, TRAINING_SCORES
from trainer.tasks.regression import RegressionHead
from trainer.tasks.task import Task


def scored(rows, centre=-1.0, spread=1.0):
    rng = np.random.default_rng(0)
    signal = rng.standard_normal(rows)
    labels = (rng.random(rows) < 1 / (1 + np.exp(1 - signal))).astype(np.float32)
    return (centre + spread * signal).astype(np.float32), labels


def in_parts(logits, labels, parts, limit):
    pairs = zip(np.array_split(logits, parts), np.array_split(labels, parts), strict=True)
    return reduce(operator.add, (BinaryMetricState.of(*pair, limit) for pair in pairs))


@pytest.mark.parametrize("spread", [0, 1e-6, 1, 3])
def test_metrics_equal_scikit_learns(spread):
    logits, labels = scored(1001, spread=spread)
    probabilities = 1 / (1 + np.exp(-logits.astype(np.float64)))
    loss = log_loss(labels, probabilities)
    assert in_parts(logits, labels, 3, EVALUATION_SCORES).metrics() == pytest.approx(
        {
            "auc": roc_auc_score(labels, logits),
            "pr_auc": average_precision_score(labels, logits),
            "accuracy": accuracy_score(labels, logits > 0),
            "logloss": loss,
            "normalized_entropy": loss / log_loss(labels, np.full(1001, labels.mean(dtype=float))),
            "calibration": probabilities.sum() / labels.sum(),
            "rows": 1001,
        }
    )


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (-7, 0.01), (0, 50)])
def test_auc_past_the_limit_of_bins_has_bounded_memory_and_stays_close(centre, spread):
    logits, labels = scored(300_000, centre, spread)
    state = in_parts(logits, labels, 7, TRAINING_SCORES)
    assert len(state.auc.scores) <= TRAINING_SCORES
    assert state.metrics()["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)


@given(st.integers(1, 300), st.integers(2, 300))
def test_auc_does_not_depend_on_how_samples_are_dealt_out(parts, limit):
    whole, dealt = (in_parts(*scored(200), count, limit) for count in (1, parts))
    assert dealt.metrics()["auc"] == whole.metrics()["auc"]


def test_zeros_of_either_sign_tie_between_the_least_logits():
    logits, labels = np.array([-1e-45, -0.0, 0.0, 1e-45], np.float32), np.array([0, 1, 0, 1])
    assert (
        BinaryMetricState.of(logits, labels, 10).metrics()["auc"]
        == roc_auc_score(labels, logits)
        == 0.875
    )


def test_one_class_leaves_auc_undefined():
    metrics = BinaryMetricState.of(np.zeros(4, np.float32), np.zeros(4), 10).metrics()
    assert metrics["auc"] is metrics["normalized_entropy"] is metrics["calibration"] is None
    assert metrics["logloss"] == pytest.approx(np.log(2))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_report_skips_padding_and_names_the_first_step_that_was_not_finite(bad):
    layout = BufferLayout(2, dense_width=0, labels=1, features=0, id_bytes=4, ids=0, weights=None)
    batch = Batch(torch.zeros(128, dtype=torch.uint8), layout, torch.zeros(0), real=1, groups=None)
    batch.labels[0] = 1
    task = Task(("label",), (BinaryHead(),), (1.0,))
    early, late = (
        Meter(task, torch.device("cpu"), training=True, weighted=False) for _ in range(2)
    )
    for step in range(1, 6):
        early.add(step, batch, torch.tensor([[bad if step >= 3 else 0.0], [bad]]))
        late.add(step, batch, torch.tensor([[bad if step >= 4 else 0.0], [bad]]))
    report = late.report(5).result() + early.report(5).result()
    assert (report.diverged_at, report.totals.rows) == (3, 10)


@pytest.mark.parametrize("limit", [EVALUATION_SCORES, 50])
def test_a_sample_of_weight_n_counts_as_n_samples(limit):
    logits, labels = scored(500)
    weights = np.random.default_rng(1).integers(1, 4, 500)
    halves = (slice(200), slice(200, None))
    first, second = (
        BinaryMetricState.of(logits[at], labels[at], limit, weights[at]) for at in halves
    )
    repeated = BinaryMetricState.of(logits.repeat(weights), labels.repeat(weights), limit).metrics()
    assert (first + second).metrics() == pytest.approx(repeated | {"rows": 500})


def test_samples_that_weigh_nothing_leave_every_metric_undefined():
    metrics = BinaryMetricState.of(*scored(10), 10, np.zeros(10, np.float32)).metrics()
    assert set(metrics.values()) == {None, 10}


@given(st.integers(0, 2**32), st.integers(1, 40), st.booleans())
def test_gauc_is_the_weighted_mean_of_scikit_learns_auc_in_each_group(seed, count, weighted):
    rng = np.random.default_rng(seed)
    logits, labels = rng.integers(5, size=60).astype(np.float32), rng.random(60) < 0.4
    groups = np.where(rng.random(60) < 0.1, NO_GROUP, rng.integers(count, size=60))
    weights = rng.integers(3, size=60).astype(np.float32) if weighted else np.ones(60)
    aucs, sizes = [], []
    for group in set(groups) - {NO_GROUP}:
        if len(set(labels[at := (groups == group) & (weights > 0)])) == 2:
            aucs.append(roc_auc_score(labels[at], logits[at], sample_weight=weights[at]))
            sizes.append(weights[at].sum())
    samples = Scored(logits, labels, weights if weighted else None, groups)
    found = GroupedState.of(samples, (), has_auc=True).metrics()["gauc"]
    assert found == (pytest.approx(np.average(aucs, weights=sizes)) if aucs else None)


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 8), st.booleans())
def test_ndcg_is_the_mean_of_scikit_learns_in_each_group(seed, count, k, weighted):
    rng = np.random.default_rng(seed)
    logits, gains = rng.integers([[4], [3]], size=(2, 24)).astype(np.float32)
    groups = np.where(rng.random(24) < 0.1, NO_GROUP, rng.integers(count, size=24))
    weights = rng.integers(3, size=24).astype(np.float32) if weighted else np.ones(24)
    masks = [(groups == group) & (weights > 0) for group in set(groups) - {NO_GROUP}]
    masks = [at for at in masks if at.sum() > 1]
    ndcgs = [ndcg_score([gains[at]], [logits[at]], k=k) for at in masks]
    expected = np.average(ndcgs, weights=[weights[at].mean() for at in masks])
    samples = Scored(logits, gains, weights if weighted else None, groups)
    found = GroupedState.of(samples, (k,), has_auc=False).metrics()
    assert found == {f"ndcg@{k}": pytest.approx(expected)}


def test_a_negative_gain_leaves_ndcg_undefined():
    samples = Scored(np.float32([1, 2]), np.float32([3, -1]), None, np.zeros(2, np.int64))
    assert GroupedState.of(samples, (10,), has_auc=False).metrics() == {"ndcg@10": None}


def test_a_loss_that_overflows_is_logged_as_undefined():
    task = Task(("views",), (RegressionHead(1, 1, power=1),), (1.0,))
    meter = Meter(task, torch.device("cpu"), training=True, weighted=False)
    report = meter.measure(1, Scored(np.float32([[800]]), np.float32([[1]]), None, None))
    assert report.loss([1]) is report.metrics(["views"])["rmse"] is None
