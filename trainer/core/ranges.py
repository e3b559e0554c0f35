"""Integer arithmetic that the planner, the loader and the scorer have to agree on."""

from collections.abc import Iterable


def as_ranges(numbers: Iterable[int]) -> list[range]:
    """Join consecutive numbers into ranges: [3, 4, 5, 0] gives [range(3, 6), range(0, 1)]."""
    ranges: list[range] = []
    for number in numbers:
        if ranges and ranges[-1].stop == number:
            ranges[-1] = range(ranges[-1].start, number + 1)
        else:
            ranges.append(range(number, number + 1))
    return ranges


def local_batch_size(batch_size: int, workers: int) -> int:
    """Return the most samples that one worker gets of a global batch."""
    return -(-batch_size // workers)
