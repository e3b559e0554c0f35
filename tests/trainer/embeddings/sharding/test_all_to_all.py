import numpy as np
import torch

from trainer.embeddings.sharding.all_to_all import AllToAll

TARGETS = [2, 0, 1]  # the second worker serves none


def test_each_target_gets_every_workers_piece_and_sends_it_back(ranks):
    def exchange(comm):
        all_to_all = AllToAll(comm, TARGETS, in_bf16=True)
        # Worker w has w + t elements for target t. bf16 would round the integers.
        sent = np.arange(3) + comm.rank
        ids = torch.tensor(np.repeat(1001 + 10 * np.arange(3) + comm.rank, sent))
        received = all_to_all.equal_pieces(torch.tensor(sent)[:, None])
        splits = all_to_all.splits(sent, received.view(3, TARGETS[comm.rank]).numpy())
        arrived = all_to_all.to_shards(ids, splits)
        assert torch.equal(all_to_all.from_shards(arrived, splits), ids)
        assert torch.equal(all_to_all.from_shards(arrived.float(), splits), ids.bfloat16().float())
        return arrived.tolist()

    assert ranks.run(3, exchange) == [
        [1011, 1002, 1012, 1012, 1003, 1003, 1013, 1013, 1013],
        [],
        [1021] * 2 + [1022] * 3 + [1023] * 4,
    ]
