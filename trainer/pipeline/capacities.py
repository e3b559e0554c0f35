"""`Capacities`: the sizes of buffers whose contents vary from batch to batch, learnt as they come.

A graph needs fixed sizes. A batch that overflows makes them grow before it is put into any buffer,
so nothing is ever dropped.
"""

import numpy as np
import torch
from torch import Tensor

# A size that varies gets room for this share more, for so many standard deviations of a count, and
# for a few more. One that is smaller than those few is taken to vary from the start.
MARGIN = 1 / 32
DEVIATIONS = 2
FEW = 16
# That share is at most so many times the range so far, which is small for balanced tokens.
RANGES = 4
# One freak batch should not slow all later ones. So the sizes are learnt anew from this many
# batches if those needed less than this share of them.
RECENT_BATCHES = 1024
LEAST_USE = 0.75


def margin_of(size: np.ndarray, least: np.ndarray | int = 0) -> np.ndarray:
    """Return the spare room that a size gets if it varies, and has been as small as `least`."""
    return np.minimum(MARGIN * size, RANGES * (size - least)) + DEVIATIONS * np.sqrt(size) + FEW


class Capacities:
    """Turns each batch's needs into sizes. Workers that give it the same needs get the same sizes.

    `version` counts how often they have changed.
    """

    def __init__(self, device: torch.device, lasting: bool) -> None:
        """Unless the sizes are to be `lasting`, each batch gets just what it needs."""
        self.version = 0
        self._pinned = device.type != "cpu"
        self._lasting = lasting
        self._batches = 0

    def fit(self, needs: Tensor) -> Tensor:
        """Return sizes [n] of at least `needs` [n], and at least 1. Both are on the host."""
        needed = np.maximum(needs.numpy(), 1)
        if not self._lasting:
            return self._set(needed)
        if not self._batches:
            self._first = self._recent = self._least = needed
            self._varies = needed < FEW
            self._set(needed)
        self._batches += 1
        self._varies |= needed != self._first
        self._recent = np.maximum(self._recent, needed)
        self._least = np.minimum(self._least, needed)
        if (needed > self._array).any():
            self._set(np.maximum(self._array, self._with_margin(self._recent)))
        if self._batches % RECENT_BATCHES == 0:
            enough = self._with_margin(self._recent)
            if enough.sum() < LEAST_USE * self._array.sum():
                self._set(enough)
            self._recent = needed
        return self._sizes

    def _with_margin(self, most: np.ndarray) -> np.ndarray:
        return most + self._varies * np.ceil(margin_of(most, self._least)).astype(np.int64)

    def _set(self, sizes: np.ndarray) -> Tensor:
        self.version += 1
        self._array = sizes
        self._sizes = torch.from_numpy(sizes)
        if self._pinned:
            self._sizes = self._sizes.pin_memory()
        return self._sizes
