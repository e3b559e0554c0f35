import operator
from functools import partial, reduce

import numpy as np
import pytest
import torch

from tests.trainer.tasks.retrieval.oracle import full_list, metrics_of
from tests.trainer.tasks.retrieval.test_index import CPU, ITEMS, QUERIES, problem
from trainer.core.hashing import NO_GROUP
from trainer.monitoring.divergence import DivergenceWatch, StepLosses
from trainer.monitoring.meter import Report
from trainer.tasks.head import Scored
from trainer.tasks.retrieval.evaluator import EvaluationQueries, RetrievalEvaluator
from trainer.tasks.retrieval.head import RetrievalHead
from trainer.tasks.retrieval.index import ItemIndex
from trainer.tasks.task import Task

CUTOFFS = (3, 100, 400)
KEYS = 7 * np.arange(ITEMS) - 1000
POPULARITY = np.arange(ITEMS) * 37 % 11
WEIGHTS = (np.arange(QUERIES) % 4 / 2).astype(np.float32)
GROUPS = np.where(np.arange(QUERIES) % 9, np.arange(QUERIES) % 5, NO_GROUP)


def rows():
    vectors, queries, seen, targets = problem("integers")
    targets[20:30] = targets[10:20]  # of the same groups
    targets[5] = ITEMS  # as a key, beyond the last
    return vectors, queries, seen, targets


def measure(grouped, comm, spoil=lambda vectors, queries: None):
    """Of three workers, the first has no rows."""
    vectors, queries, seen, targets = rows()
    spoil(vectors, queries)
    first, stop = (ITEMS * n // comm.size for n in (comm.rank, comm.rank + 1))
    index = ItemIndex(vectors[first:stop].to(comm.device), first, ITEMS, comm)
    evaluator = RetrievalEvaluator(KEYS, POPULARITY, index, CUTOFFS, grouped=grouped)
    starts = [[], [0, 10, 30], [20]][comm.rank] if comm.size > 1 else [0, 10, 20, 30]
    chunks = [
        EvaluationQueries.of(
            queries[n : n + 10],
            (np.ones(QUERIES), 7 * targets[n:] - 1000),
            (np.array([*map(len, seen[n:])]), 7 * np.concatenate(seen[n:]) - 1000),
            WEIGHTS[n:],
            GROUPS[n:] if grouped else None,
        )
        for n in starts
    ]
    return (evaluator.measure(chunks[:1]) + evaluator.measure(chunks[1:])).settled(comm)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_metrics_and_the_baselines_equal_those_of_brute_force(ranks, workers, grouped):
    found = reduce(operator.add, ranks.run(workers, partial(measure, grouped))).metrics()
    vectors, queries, seen, targets = rows()
    groups = [None if x == NO_GROUP else x for x in GROUPS] if grouped else None

    def expected(scores):
        lists = [full_list(own, set(hidden)) for own, hidden in zip(scores, seen, strict=True)]
        return metrics_of(lists, targets, CUTOFFS, ITEMS, WEIGHTS, groups)

    assert found.pop("popularity") == pytest.approx(expected([POPULARITY] * QUERIES))
    is_known = (targets >= 0) & (targets < ITEMS)
    is_seen = is_known & [target in own for target, own in zip(targets, seen, strict=True)]
    shares = {
        "target_seen_share": np.average(is_seen, weights=WEIGHTS),
        "target_unknown_share": np.average(~is_known, weights=WEIGHTS),
    }
    assert all(shares.values())
    assert found == pytest.approx(expected(queries @ vectors.T) | shares | {"rows": QUERIES})


@pytest.mark.parametrize("side", [0, 1])
def test_vector_that_is_not_finite_marks_the_evaluation_as_diverged(side):
    state = measure(False, CPU, lambda *sides: sides[side][7].fill_(torch.nan))
    assert Report.of_retrieval(5, 1, state).diverged_at == 5
    assert Report.of_retrieval(5, 1, measure(False, CPU)).diverged_at is None


def test_training_loss_is_the_mean_for_a_position_and_no_size_of_it_is_a_spike():
    task = Task(("item",), (RetrievalHead(),), (1.0,))
    logits = np.tile(np.float32([[3000, 3], [500, 1]]), (500, 1))
    scored = Scored(logits, np.full((1000, 1), -9, np.float32), np.tile([1, 2], 500), None)
    (state,) = task.metric_states(scored, training=True)
    assert (state + state).loss / (state + state).weight == pytest.approx(4000 / 5)
    watch = DivergenceWatch()
    watch.observe(20, StepLosses.of(scored, [50] * 20, task), None)
    assert not watch.is_spiking
