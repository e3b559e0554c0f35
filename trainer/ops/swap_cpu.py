"""`swap.Operators` on a CPU, in numpy and Numba. That protocol documents each function.

Counts cost nothing to read here, so no result is padded.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.ops.initializer import KeyedRows, row_blocks
from trainer.runtime.pointers import compiled, high_product, kernel, mix, prefetch

SWAP_BYTES = 2**20  # swapped at a time, which keeps the temporaries in the processor's cache
_AHEAD = 12  # keys whose buckets are on their way into that cache


def compact(values: Tensor, limit: int) -> Tensor:
    return values[values != 0]


def sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    return keys.sort()  # only a rising sort goes by radix


def scatter(target: Tensor, indices: Tensor, values: Tensor) -> None:
    target[indices] = values.to(target.dtype)


def find(buckets: Tensor, keys: Tensor, wanted: Tensor) -> Tensor:
    return torch.from_numpy(_find(buckets.numpy(), keys.numpy(), wanted.contiguous().numpy()))


def insert(buckets: Tensor, positions: Tensor, keys: Tensor) -> None:
    _insert(buckets.numpy(), positions.contiguous().numpy(), keys.contiguous().numpy())


def route(records: int, sources: Tensor, targets: Tensor) -> Sequence[Tensor]:
    return sources, targets


def swap(records: Tensor, parts: list[Tensor], slots: Tensor, route: Sequence[Tensor]) -> None:
    store = records.numpy()
    step = max(SWAP_BYTES // records[0].nbytes, 1)
    for start in range(0, len(slots), step):
        slot, source, target = (x.numpy()[start : start + step] for x in (slots, *route))
        filled = slot[source != 0]
        source = source[source != 0]
        emptied = slot[target != 0]
        target = target[target != 0]
        column = 0
        for part in parts:
            cached = part.numpy()
            stored = store[:, column : column + part.shape[1]]
            incoming = stored[source]
            stored[target] = cached[emptied]
            cached[filled] = incoming
            column += part.shape[1]


def make_rows(parts: list[Tensor], slots: Tensor, new: Tensor, keys: KeyedRows) -> None:
    slots = slots[new != 0]
    new = new[new != 0]
    for part in parts:
        part.index_fill_(0, slots, 0)
    for block in row_blocks(len(new), keys.width, new.device):
        initial = keys.initial(new[block]).to(parts[0].dtype)
        parts[0][:, : keys.width].index_copy_(0, slots[block], initial)


@kernel
def _find(buckets: np.ndarray, keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    found = np.zeros(len(wanted), np.int64)
    for n in range(len(wanted)):
        bucket = _first_bucket(buckets, wanted, n)
        if wanted[n]:
            while buckets[bucket] and keys[buckets[bucket]] != wanted[n]:
                bucket = (bucket + 1) % len(buckets)
            found[n] = buckets[bucket]
    return found


@kernel
def _insert(buckets: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> None:
    for n in range(len(keys)):
        bucket = _first_bucket(buckets, keys, n)
        if keys[n]:
            while buckets[bucket] and buckets[bucket] != positions[n]:
                bucket = (bucket + 1) % len(buckets)
            buckets[bucket] = positions[n]


@compiled
def _first_bucket(buckets: np.ndarray, keys: np.ndarray, n: int) -> int:
    """Return that of `keys[n]`, and start to fetch that of a later key."""
    later = high_product(mix(keys[min(n + _AHEAD, len(keys) - 1)]), len(buckets))
    prefetch(np.int64(buckets.ctypes.data) + buckets.itemsize * later)
    return high_product(mix(keys[n]), len(buckets))
