"""Sums over padded bags, and their gradients. Values are whole numbers, exact in any order."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support.bags import random_bags, real_ids, to
from trainer.ops import pooling
from trainer.ops.jagged import Bags
from trainer.ops.pooling import NO_KEY, SortedIds

ROWS, FEATURES = 12, 2
CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
# The width, and the types of the rows and of the results.
CASES = [
    (4, torch.float32, torch.float32),
    (20, torch.float16, torch.float32),
    (1028, torch.bfloat16, torch.bfloat16),
]


def check_sums(ops, device, width, rows_dtype, dtype, batches):
    torch.manual_seed(0)
    rows = torch.randint(-3, 4, (ROWS, width)).float()
    for samples, longest, padding in batches:
        bags = random_bags([ROWS] * FEATURES, samples, longest, padding)
        ids, sample, feature = real_ids(bags, FEATURES)
        there = to(device, bags)
        weights = torch.randint(3, (len(bags.ids),)).float()
        weights[len(ids) :] = torch.nan
        for given in (None, weights.to(device)):
            taken = rows[ids] * (1 if given is None else weights[: len(ids), None])
            expected = torch.zeros(samples, FEATURES, width)
            expected.index_put_((sample, feature), taken, accumulate=True)
            sums = ops.sum_features(rows.to(device, rows_dtype), there, FEATURES, given, dtype)
            assert torch.equal(sums.cpu(), expected.flatten(1).to(dtype))

        expected_rows = (sample * FEATURES + feature).tolist() + [0] * padding
        assert ops.bag_rows(there, FEATURES).tolist() == expected_rows

        gradient = torch.randint(-3, 4, (samples, FEATURES, width)).float()
        expected = torch.full((ROWS + 2, width), 7.0).index_fill_(0, ids + 1, 0)
        expected.index_add_(0, ids + 1, gradient[sample, feature])
        total = torch.full((ROWS + 2, width), 7.0, dtype=dtype, device=device)
        ordered = ops.sort_bags(there, FEATURES, ROWS)
        ops.sum_gradients(total[1:-1], ordered, gradient.flatten(1).to(device, dtype))
        assert torch.equal(total.cpu(), expected.to(dtype))


def check_runs(ops, device, runs):
    """`runs` has the lengths of the padding in front, of each key's run, and of that behind."""
    torch.manual_seed(0)
    distinct = torch.tensor([NO_KEY, *range(0, 2 * len(runs) - 4, 2), NO_KEY])
    keys = distinct.repeat_interleave(torch.tensor(runs))
    is_real = keys != NO_KEY
    bags = torch.randint(50, keys.shape, dtype=torch.int32).masked_fill_(~is_real, 2**31 - 1)
    gradient = torch.randint(1, 4, (50, 4)).float()
    expected = torch.zeros(2 * len(runs), 4).index_add_(0, keys[is_real], gradient[bags[is_real]])
    total = torch.zeros_like(expected, device=device)
    ops.sum_gradients(total, SortedIds(keys.to(device), bags.to(device)), gradient.to(device))
    assert torch.equal(total.cpu(), expected)


def triton_ops():
    from trainer.ops.triton import embedding_bag, row_update

    return SimpleNamespace(
        sum_features=embedding_bag.sum_features,
        bag_rows=embedding_bag.bag_rows,
        sort_bags=embedding_bag.sort_bags,
        sum_gradients=lambda total, *others: row_update.update_rows([total], *others, None),
    )


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_sums_and_gradients_leave_out_the_padding(device, case):
    check_sums(pooling, device, *case, [(1, 0, 1), (1, 3, 0), (40, 0, 300), (300, 9, 500)])


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)])
def test_a_hot_rows_gradients_are_all_summed(device):
    check_runs(pooling, device, [5000, 3, 300_000, 1, 4096, 9000, 5000])


def test_interpreted_kernels_leave_out_the_padding(interpreter):
    def work(comm):
        for case in CASES:
            check_sums(triton_ops(), CPU, *case, [(2, 0, 1), (3, 4, 40)])

    interpreter.run(1, work)


def test_interpreted_kernels_sum_runs_wherever_chunks_and_spans_cut_them(interpreter):
    def work(comm):
        from trainer.ops.triton import row_update

        with patch.multiple(row_update, NARROW_CHUNK=4, SPAN=4, EDGES_AHEAD=2):
            for runs in ([0, 32, 0], [0, 16, 29, 3], [37, 2, 75, 1, 14, 35], [1, 1, 1]):
                check_runs(triton_ops(), CPU, runs)

    interpreter.run(1, work)


@pytest.mark.gpu
def test_the_length_of_the_padding_changes_no_bit():
    bags = to(GPU, random_bags([ROWS], 5000, 20, 9000))
    gradient = torch.randn(5000, 128, device=GPU)
    totals = torch.zeros(2, ROWS, 128, device=GPU)
    for total, ids in zip(totals, (bags.ids, bags.ids[:-8995]), strict=True):
        pooling.sum_gradients(total, pooling.sort_bags(Bags(ids, bags.offsets), 1, ROWS), gradient)
    assert torch.equal(*totals)
