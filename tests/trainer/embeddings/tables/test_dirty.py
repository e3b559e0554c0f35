import pytest
import torch

from tests.support.bags import with_padding
from trainer.embeddings.tables.dirty import DirtyLevel, DirtyTracker
from trainer.ops.jagged import Bags


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_each_batch_marks_its_rows_and_no_others(device):
    """A GPU keeps the first batch's kernel, whatever the sizes and addresses of the others."""
    generator, rows = torch.Generator().manual_seed(0), 10**6
    counts, firsts = torch.tensor([200_001, 0, 7, 1024]), torch.tensor([0, rows, 0, 2 * rows])
    for samples, shift in ((1, 0), (16, 1), (3, 3)):
        ids = torch.randint(rows, (int(counts.sum()),), generator=generator)
        lengths = (counts[:, None] + torch.arange(samples)) // samples
        offsets = torch.cat([torch.tensor([0]), lengths.flatten().cumsum(0)])
        inputs = with_padding(ids, 1000 * shift), offsets, firsts
        there = [torch.cat([x[:shift], x]).to(device)[shift:] for x in inputs]
        dirty = DirtyTracker(3 * rows, torch.device(device))
        dirty.touch(Bags(*there[:2]), there[2])

        expected = (ids + firsts.repeat_interleave(counts)).unique()
        assert torch.equal(torch.cat([*dirty.find(DirtyLevel.UNSAVED)]).cpu(), expected)
        assert dirty.count(DirtyLevel.IN_FULL) == len(expected)
