"""Ranges of numbers, and even shares of them."""

from collections.abc import Iterable
from itertools import groupby


def as_ranges(numbers: Iterable[int]) -> list[range]:
    """[3, 4, 5, 0] -> [range(3, 6), range(0, 1)]"""
    groups = (list(group) for _, group in groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    return [range(group[0][1], group[-1][1] + 1) for group in groups]


def local_batch_size(batch_size: int, workers: int) -> int:
    return -(-batch_size // workers)
