from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from trainer.runtime import comm as module


def rows_for(sender, receiver):
    count = [[3, 0, 50], [0, 0, 0], [7, 0, 1]][sender][receiver]
    return np.arange(3 * count, dtype=np.int16).reshape(count, 3) + 1000 * (3 * sender + receiver)


def trade(limit, comm):
    parts = [rows_for(comm.rank, receiver) for receiver in range(comm.size)]
    with patch.object(module, "TRADED_BYTES", limit):
        return comm.trade(np.concatenate(parts), np.array([*map(len, parts)]))


@pytest.mark.parametrize("limit", [20, 2**24])
@pytest.mark.parametrize("workers", [1, 3])
def test_traded_rows_arrive_by_rank_in_any_number_of_rounds(ranks, workers, limit):
    for receiver, came in enumerate(ranks.run(workers, partial(trade, limit))):
        expected = np.concatenate([rows_for(sender, receiver) for sender in range(workers)])
        np.testing.assert_array_equal(came, expected, strict=True)
