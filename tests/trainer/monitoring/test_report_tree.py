from collections import Counter
from concurrent.futures import Future

import pytest

from trainer.monitoring.report_tree import FAN_IN, ReportTree, parents_of


@pytest.mark.parametrize(("workers", "roots", "children"), [(8, 8, 0), (9, 2, 7), (512, 8, 14)])
def test_no_process_merges_more_than_a_few_reports(workers, roots, children):
    counts = Counter(parents_of(workers))
    assert counts.pop(None) == roots <= FAN_IN
    assert max(counts.values(), default=0) == children


@pytest.mark.parametrize("workers", [1, 8, 9, 70, 513])
def test_each_steps_reports_are_added_up_once_and_in_the_workers_order(workers):
    """Lists stand for reports, and the last worker's are ready first."""
    parents = parents_of(workers)
    trees = [
        ReportTree(rank, parents, lambda parent, sent, rank=rank: trees[parent].receive(rank, sent))
        for rank in range(workers)
    ]
    own = [[Future() for _ in trees] for _ in range(2)]
    sums = [[*map(ReportTree.add, trees, of_step)] for of_step in own]
    for rank in reversed(range(workers)):
        for step in range(2):
            own[step][rank].set_result([(step, rank)])
    for step, branches in enumerate(sums):
        found = [item for branch in branches for item in branch.result(60) or []]
        assert found == [(step, rank) for rank in range(workers)]
