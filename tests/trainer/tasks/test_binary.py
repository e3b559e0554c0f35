import numpy as np
import pytest
import torch

from trainer.core.hashing import NO_GROUP
from trainer.tasks.binary import BinaryHead
from trainer.tasks.grouped import GroupedState
from trainer.tasks.head import Scored
from trainer.tasks.task import Task

TASK = Task(("click", "like"), (BinaryHead(),) * 2, (1.0, 0.5))


@pytest.fixture
def scored():
    rng = np.random.default_rng(0)
    return Scored(
        logits=rng.normal(scale=4, size=(200, 2)).astype(np.float32),
        labels=rng.integers(2, size=(200, 2)).astype(np.float32),
        weights=rng.random(200).astype(np.float32),
        groups=rng.integers(9, size=200),
    )


def test_the_trained_loss_is_the_reported_one_and_the_one_that_tells_divergence(scored):
    weights = scored.weights[:, None].repeat(2, axis=1)
    trained = TASK.loss(*map(torch.from_numpy, (scored.logits, scored.labels, weights))).item()
    reported = sum(state.loss for state in TASK.metric_states(scored, training=True))
    capped = TASK.watched(scored, 50).losses
    assert reported == pytest.approx(trained, rel=1e-5)
    assert (weights * capped).sum() == pytest.approx(trained, rel=1e-5)


def test_each_label_has_its_own_gauc_over_all_batches_and_none_without_groups(scored):
    halves = (Scored._make(x[at] for x in scored) for at in (slice(70), slice(70, None)))
    first, second = (TASK.metric_states(half, training=False) for half in halves)
    for label in range(2):
        columns = scored.logits[:, label], scored.labels[:, label]
        whole = GroupedState.of(Scored(*columns, scored.weights, scored.groups), (), has_auc=True)
        assert (first[label] + second[label]).metrics()["gauc"] == whole.metrics()["gauc"]
    ungrouped, _ = TASK.metric_states(scored._replace(groups=None), training=False)
    assert "gauc" not in ungrouped.metrics()


def test_score_is_the_first_labels_probability_and_several_labels_get_a_column_each():
    logits = torch.tensor([[0.0, 20.0]])
    names = [field.name for field in TASK.score_fields]
    scores = dict(zip(names, np.concatenate(TASK.scores(logits)), strict=True))
    assert scores == {"score": 0.5, "score_click": 0.5, "score_like": pytest.approx(1)}
    assert scores["score_like"] < 1
    alone = Task(("click",), (BinaryHead(),), (1.0,))
    assert [field.name for field in alone.score_fields] == ["score"]


@pytest.mark.parametrize("groups", [0, 1, 9])
def test_workers_settle_gauc_among_themselves_and_keep_no_sample(ranks, scored, groups):
    scored = scored._replace(groups=np.where(scored.groups < groups, scored.groups, NO_GROUP))

    def settled(comm):
        own = (slice(70), slice(0), slice(70, None))[comm.rank]
        state, _ = TASK.metric_states(Scored._make(x[own] for x in scored), training=False)
        return state.settled(comm)

    first, second, third = ranks.run(3, settled)
    total = first + second + third
    whole, _ = TASK.metric_states(scored, training=False)
    assert not total.grouped.parts
    assert total.metrics()["gauc"] == pytest.approx(whole.metrics()["gauc"], abs=1e-12)
    assert (total.metrics()["gauc"] is None) == (groups == 0)
