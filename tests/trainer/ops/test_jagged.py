import pytest
import torch

from trainer.ops.jagged import MAX_JOINED_KEYS, KeyPermutation


@pytest.mark.parametrize("count", [3, MAX_JOINED_KEYS + 1])
@pytest.mark.parametrize("keys", [[], [0, 1], [2, 0, 0, 1]])
def test_keys_come_in_the_chosen_order_however_many_there_are(count, keys):
    lengths = torch.arange(2 * count, dtype=torch.int32).view(count, 2) % 3
    counts = lengths.sum(1)
    ids = torch.arange(int(counts.sum()))
    found = KeyPermutation(keys, ids.device)(lengths, ids, counts.numpy())
    assert torch.equal(found[0], lengths[keys])
    assert found[1].tolist() == [x for n in keys for x in ids.split(counts.tolist())[n].tolist()]
