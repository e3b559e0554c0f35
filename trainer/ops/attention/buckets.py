"""The buckets of HSTU's biases, by two tokens' distance and by the time between them."""

from typing import NamedTuple

import torch
from torch import Tensor


class LogBuckets(NamedTuple):
    """Buckets of integers: one for each small number, then `2**bits` for each doubling."""

    size: int
    bits: int

    def edges(self) -> list[int]:
        """Return the least number of each bucket but the first, which also has the negatives."""
        steps = 2**self.bits
        return [
            bucket if bucket < steps else (steps + bucket % steps) << (bucket // steps - 1)
            for bucket in range(1, self.size)
        ]

    def of(self, numbers: Tensor) -> Tensor:
        edges = torch.tensor(self.edges(), device=numbers.device)
        return torch.bucketize(numbers, edges, right=True)


POSITION_BUCKETS = 48  # 0, 1, ..., 7, 8, 10, 12, 14, 16, 20, ..., and 7,168 tokens or more
TIME_BUCKETS = 62  # 0, 1, 2, 3, 4, 6, 8, 12, ..., and 51 years or more
DISTANCES = LogBuckets(POSITION_BUCKETS, bits=2)
GAPS = LogBuckets(TIME_BUCKETS, bits=1)
