"""A tensor that grows keeps its address and its values, and gives its memory back."""

import pytest
import torch

from trainer.runtime.growing_tensor import GrowingTensor, mapped_bytes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_rows_stay_where_they_are_and_new_ones_are_zeros(device):
    growing = GrowingTensor((10**9, 12), torch.float32, torch.device(device))
    first = growing.grow(3).fill_(1)
    grown = growing.grow(10**6)
    assert (grown.data_ptr(), grown.shape) == (first.data_ptr(), (10**6, 12))
    assert grown.sum() == grown[:3].sum() == 36
    with pytest.raises(torch.OutOfMemoryError):
        growing.grow(10**9 + 1)


@pytest.mark.gpu
def test_a_gpus_memory_is_counted_and_lasts_as_long_as_any_view():
    device = torch.device("cuda:0")
    before = mapped_bytes[device]
    growing = GrowingTensor((10**12,), torch.uint8, device)
    view = growing.grow(10**8)
    with pytest.raises(torch.OutOfMemoryError):
        growing.grow(10**12)
    del growing
    assert 10**8 <= mapped_bytes[device] - before < 1.1e8
    assert view.add_(1).sum() == 10**8
    del view
    assert mapped_bytes[device] == before
