import pytest
import torch

from trainer.ops import jagged
from trainer.ops.jagged import NO_ID, Spans, one_bag_per_id


def assert_copies_spans(copy_spans, device):
    values = torch.arange(5000, device=device)
    starts, sizes = [4000, 7, 7, 0, 4999, 100], [1000, 0, 3, 0, 1, 1500]
    spans = Spans(torch.tensor(starts, device=device), torch.tensor(sizes, device=device))
    targets, added = [2, 1002, 1002, 1100, 1100, 1101], [10, 20, 30, 40, 50, 60]
    for floats in (False, True):
        expected = [-1] * 2700
        for start, size, target, more in zip(starts, sizes, targets, added, strict=True):
            first = start + (0 if floats else more)
            expected[target : target + size] = range(first, first + size)
        given = values.float() if floats else values
        shifts = None if floats else torch.tensor(added, device=device)
        places = torch.tensor(targets, device=device)
        copied = copy_spans(given, spans, 2700, places, -1.0 if floats else -1, shifts)
        assert copied.dtype == given.dtype
        assert copied.tolist() == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_spans_go_to_their_targets_with_padding_between(device):
    assert_copies_spans(jagged.copy_spans, device)


def test_the_gpus_kernel_copies_spans_in_the_interpreter(interpreter):
    def work(comm):
        from trainer.ops.triton.jagged import copy_spans

        assert_copies_spans(copy_spans, "cpu")

    interpreter.run(1, work)


def test_padding_among_single_ids_becomes_empty_bags():
    ids, offsets, _ = one_bag_per_id(torch.tensor([NO_ID, 5, 0, NO_ID, 5, NO_ID]))
    assert offsets.tolist() == [0, 0, 1, 2, 2, 3, 3]
    assert ids[:3].tolist() == [5, 0, 5]
