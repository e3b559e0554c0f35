import torch

from trainer.embeddings.plan import Shard
from trainer.embeddings.tables.id_index import IdIndex
from trainer.ops.jagged import Bags

USERS = Shard("user", 0, range(10, 15), range(4))
ITEMS = Shard("item", 0, range(3), range(4))


def test_keys_run_through_the_shards_and_lead_back_to_their_ids():
    index = IdIndex([USERS, ITEMS, ITEMS], torch.device("cpu"), first_key=1)
    assert (index.count, index.key_range(ITEMS)) == (8, range(6, 9))
    assert index.keys_of(USERS, torch.tensor([10, 14])).tolist() == [1, 5]

    # Two samples for each of three lookups. The second's bags are empty, and two ids are padding.
    bags = Bags(torch.tensor([4, 0, 2, 0, 1, -7]), torch.tensor([0, 1, 2, 2, 2, 4, 4]))
    keys = index.keys_of_bags(bags)
    assert keys.tolist() == [5, 1, 8, 6, 0, 0]
    found = [(shard, at.tolist(), ids.tolist()) for shard, at, ids in index.by_shard(keys)]
    assert found == [(USERS, [0, 1], [14, 10]), (ITEMS, [2, 3], [2, 0])]
