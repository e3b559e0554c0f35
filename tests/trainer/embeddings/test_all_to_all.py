import numpy as np
import torch

from trainer.embeddings.all_to_all import AllToAll

TARGETS = [2, 0, 1]  # the second worker serves none


def test_each_target_gets_every_workers_piece_and_sends_it_back(ranks):
    def exchange(comm):
        all_to_all = AllToAll(comm, TARGETS, in_bf16=True)
        # Target t gets t + 1 elements from each worker. bf16 would round the integers.
        sizes = np.arange(3) + 1
        ids = torch.tensor(np.repeat(1001 + 10 * np.arange(3) + comm.rank, sizes))
        splits = all_to_all.splits(sizes)
        arrived = all_to_all.to_shards(ids, splits)
        assert torch.equal(all_to_all.from_shards(arrived, splits), ids)
        assert torch.equal(all_to_all.from_shards(arrived.float(), splits), ids.bfloat16().float())
        return arrived.tolist()

    assert ranks.run(3, exchange) == [
        [1001, 1011, 1011, 1002, 1012, 1012, 1003, 1013, 1013],
        [],
        [1021] * 3 + [1022] * 3 + [1023] * 3,
    ]
