"""Copies scattered rows between arrays in one pass, where numpy would gather and then scatter."""

import numpy as np

from trainer.runtime.pointers import copy_bytes, kernel, prefetch_range

_AHEAD = 4  # rows that are on their way into the processor's cache


def copy_rows(target: np.ndarray, to: np.ndarray, source: np.ndarray, of: np.ndarray) -> None:
    """Do `target[to] = source[of]` for arrays [rows, floats], each row of which is contiguous."""
    if len(to):
        assert len(to) == len(of)
        assert 0 <= to.min() <= to.max() < len(target)
        assert 0 <= of.min() <= of.max() < len(source)
        targets = target.ctypes.data + target.strides[0] * to
        sources = source.ctypes.data + source.strides[0] * of
        _copy(targets, sources, target[0].nbytes)


@kernel
def _copy(targets: np.ndarray, sources: np.ndarray, size: int) -> None:
    for n in range(len(targets)):
        later = min(n + _AHEAD, len(targets) - 1)
        prefetch_range(sources[later], sources[later] + size)
        prefetch_range(targets[later], targets[later] + size)
        copy_bytes(targets[n], sources[n], size)
