"""Made-up histories for the benchmarks of speed: lengths by a power law, and times in bursts."""

import numpy as np
from numpy.typing import NDArray

SHORTEST = 16
LONGEST = 2048
EXPONENT = 1.2
LONGEST_GAP = 30 * 24 * 3600  # seconds


def power_law_lengths(
    random: np.random.Generator, count: int, longest: int = LONGEST
) -> NDArray[np.int64]:
    """Draw lengths whose probability falls as length ** -EXPONENT. Their default mean is 303."""
    lengths = np.arange(SHORTEST, longest + 1)
    weights = lengths**-EXPONENT
    return random.choice(lengths, count, p=weights / weights.sum())


def rising_times(random: np.random.Generator, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each token's time in seconds. The gaps' logarithms are uniform, up to a month."""
    elapsed = (LONGEST_GAP ** random.random(lengths.sum())).astype(np.int64).cumsum()
    firsts = elapsed[lengths.cumsum() - lengths]
    return 1_000_000_000 + elapsed - firsts.repeat(lengths)


def attention_flops(lengths: NDArray[np.int64], width: int) -> int:
    """Count one layer's two forward and four backward products, on the causal pairs alone."""
    return 6 * 2 * width * int((lengths * (lengths + 1) // 2).sum())
