"""`swap.Operators` on a CPU, mostly in numpy. That protocol documents each function.

Counts cost nothing to read here, so no result is padded.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.core.hashing import hash_rows
from trainer.ops.initializer import KeyedRows, row_blocks

SWAP_BYTES = 2**20  # swapped at a time, which keeps the temporaries in the processor's cache


def compact(values: Tensor, limit: int) -> Tensor:
    return values[values != 0]


def find(buckets: Tensor, keys: Tensor, wanted: Tensor) -> Tensor:
    entries = buckets.numpy()
    known = keys.numpy()
    sought = wanted.numpy()
    found = np.zeros(len(sought), np.int64)
    probing = np.flatnonzero(sought)
    bucket = hash_rows(sought[probing], len(entries))
    while len(probing):
        positions = entries[bucket]
        found[probing] = positions
        collided = (positions != 0) & (known[positions] != sought[probing])
        probing = probing[collided]
        bucket = (bucket[collided] + 1) % len(entries)
    return torch.from_numpy(found)


def insert(buckets: Tensor, positions: Tensor, keys: Tensor) -> None:
    entries = buckets.numpy()
    real = keys.numpy() != 0
    waiting = positions.numpy()[real]
    bucket = hash_rows(keys.numpy()[real], len(entries))
    while len(waiting):
        empty = entries[bucket] == 0
        # If several keys want the same bucket, the last gets it and the others probe on.
        entries[bucket[empty]] = waiting[empty]
        collided = entries[bucket] != waiting
        waiting = waiting[collided]
        bucket = (bucket[collided] + 1) % len(entries)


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
