"""Orders a shuffled part of a window so that batches, and workers' slices, have even tokens.

`Sampler` deals each position of a window's batches a run of samples, one for each batch. Here each
run becomes a **stratum**: samples of about one length, in a random order. So all batches get about
the same tokens. The strata are then split into two halves of even tokens, those again, and so on.
So any stretch of positions has about its share, whatever the number of workers is.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.data.loader.sampler import random_words
from trainer.data.records.records import Records
from trainer.runtime.pointers import SIGNED_GOLDEN, high_product, kernel, load, mix


def balance(records: Records, lists: Sequence[int], runs: np.ndarray, key: Sequence[int]) -> None:
    """Reorder shuffled records in place, given how many of them each position gets.

    A record's tokens are the sum of the lengths that its header has at the offsets in `lists`.
    """
    if len(runs):
        tokens = _tokens(records.spans[:, 0].copy(), np.array(lists, np.int64))
        state = int(random_words(np.zeros(1), *key).view(np.int64)[0])
        ranked = _longest_first(tokens.max() - tokens, int(np.ptp(tokens)))
        # A stratum's size is that of its position, which it has yet to get. They are about equal.
        totals = np.add.reduceat(tokens[ranked], np.arange(len(runs)) * len(ranked) // len(runs))
        positions = _halved(totals, state).argsort()
        starts = runs.cumsum() - runs
        order = _dealt(ranked, starts[positions], runs[positions], state)
        records.spans[:] = records.spans.take(order, axis=0)


@kernel
def _tokens(addresses: np.ndarray, lists: np.ndarray) -> np.ndarray:
    tokens = np.zeros(len(addresses), np.int64)
    for n in range(len(addresses)):
        for offset in lists:
            tokens[n] += load(addresses[n] + offset, np.int32)
    return tokens


@kernel
def _longest_first(shortfalls: np.ndarray, most: int) -> np.ndarray:
    """A counting sort, which leaves equal lengths in their shuffled order."""
    places = np.zeros(most + 2, np.int64)
    for shortfall in shortfalls:
        places[shortfall + 1] += 1
    for shortfall in range(most):
        places[shortfall + 1] += places[shortfall]
    ranked = np.zeros(len(shortfalls), np.int64)
    for n in range(len(shortfalls)):
        ranked[places[shortfalls[n]]] = n
        places[shortfalls[n]] += 1
    return ranked


@kernel
def _halved(totals: np.ndarray, state: Any) -> np.ndarray:
    """Return the stratum for each position. From the heaviest on, each joins the lighter half."""
    strata = np.arange(len(totals))
    stretches = [(0, len(totals))]
    while stretches:
        start, stop = stretches.pop()
        if stop - start < 2:
            continue
        middle = (start + stop) // 2
        left, right = start, middle  # the halves' next places
        excess = 0  # of the left half's mean over the right one's, times both their sizes
        for stratum in strata[start:stop].copy():
            state -= SIGNED_GOLDEN
            prefers_left = excess < 0 if excess else mix(state) & 1 == 0
            if right == stop or (left < middle and prefers_left):
                strata[left] = stratum
                left += 1
                excess += totals[stratum] * (stop - middle)
            else:
                strata[right] = stratum
                right += 1
                excess -= totals[stratum] * (middle - start)
        stretches.append((start, middle))
        stretches.append((middle, stop))
    return strata


@kernel
def _dealt(ranked: np.ndarray, starts: np.ndarray, sizes: np.ndarray, state: Any) -> np.ndarray:
    """Cut the records into strata of these `sizes`, and put each at its start, shuffled."""
    order = np.zeros(len(ranked), np.int64)
    rank = 0
    for stratum, start in enumerate(starts):
        for n in range(sizes[stratum]):  # Fisher and Yates's shuffle, from the inside out
            state += SIGNED_GOLDEN
            other = start + high_product(mix(state), n + 1)
            order[start + n] = order[other]
            order[other] = ranked[rank]
            rank += 1
    return order
