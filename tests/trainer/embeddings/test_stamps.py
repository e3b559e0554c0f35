import pytest
import torch

from trainer.embeddings.kernel import Bags
from trainer.embeddings.stamps import Stamp, Stamps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_batch_stamps_its_rows_and_no_others(device):
    generator, rows = torch.Generator().manual_seed(0), 10**6
    counts, firsts = torch.tensor([200_001, 0, 7, 1024]), torch.tensor([0, rows, 0, 2 * rows])
    ids = torch.randint(rows, (int(counts.sum()),), generator=generator)
    lengths = torch.stack([counts // 3, counts - counts // 3], dim=1)
    offsets = torch.cat([torch.tensor([0]), lengths.flatten().cumsum(0)])
    stamps = Stamps(3 * rows, torch.device(device))
    stamps.touch(Bags(ids.to(device), offsets.to(device)), firsts.to(device))

    expected = (ids + firsts.repeat_interleave(counts)).unique()
    assert torch.equal(torch.cat([*stamps.find(Stamp.UNSAVED)]).cpu(), expected)
    assert stamps.count(Stamp.IN_FULL) == len(expected)
