"""Assigns rows to the slots of a device cache, which is fully associative.

It evicts the oldest rows, but a row that has never been hit ages faster. Under a power law, most of
those will not come back soon, and this misses about a fifth less than LRU.

On a GPU, the host never waits to learn how many rows missed. It keeps its own accounts in
`make_room`, which leaves `assign` with only such work as a CUDA graph can replay.
"""

from collections import deque
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.ops.hash_table import HashTable, extended, zeros
from trainer.ops.jagged import index_type
from trainer.ops.swap import operators_for

BUCKETS_PER_SLOT = 6  # which leaves two for stale entries
AGES = 2**16  # are capped so that they sort as 16 bits, in two passes
NEVER_HIT_AGING = 16  # a higher factor gains little, and is slower to forget rows that went cold


class Moves(NamedTuple):
    """For each row of a batch that missed, the slot that it gets and the row that is evicted.

    The first three fields are [misses], padded with zeros on a GPU.
    """

    slots: Tensor
    incoming: Tensor  # keys
    outgoing: Tensor  # keys, or 0 if the slot is empty
    distinct: Tensor  # []: how many rows the batch has, hits included


class Slots:
    """The map from keys to a cache's `count` slots, and each slot's last use. It holds no rows."""

    def __init__(self, count: int, keys: int, depth: int, device: torch.device) -> None:
        """`keys` is the number of keys. A batch's rows stay for the next `depth - 1` batches."""
        self.count = count
        self._keys = keys
        self._depth = depth
        self._operators = operators_for(device)
        self.hash_table = HashTable(count, BUCKETS_PER_SLOT, device)
        # The clock has two ticks a batch: its misses take the even one, and its hits the odd one.
        self._clock = torch.full((1,), AGES + 1, dtype=torch.int32, device=device)
        self._urgency = _urgency_by_age(depth).to(device)
        self._last_use = zeros(count + 1, torch.int32, device)
        self._ids_held = deque[int](maxlen=depth - 1)
        self._most_ids = 1

    def needed(self, ids: int) -> int:
        """Return how many slots suffice to add a batch of this many ids, even if none repeats."""
        return min(sum(self._ids_held) + ids, self._keys)

    def grow(self, count: int) -> None:
        self.count = count
        self.hash_table.grow(count)
        self._last_use = extended(self._last_use, count + 1)

    def make_room(self, ids: int) -> int:
        """Prepare to `assign` a batch of this many keys. Return the most moves that it can need."""
        assert self.needed(ids) <= self.count
        self._ids_held.append(ids)
        self._most_ids = max(self._most_ids, ids)
        most_moves = min(ids, self.count)
        self.hash_table.tidy(most_moves)
        return most_moves

    def assign(self, keys: Tensor) -> tuple[Tensor, Tensor, Moves]:
        """Return each key's slot, the order that sorts the keys, and the moves that fill the slots.

        The key 0 is padding, and gets the slot 0. On a GPU, it is last in that order.
        """
        assert len(keys) <= self._most_ids, "`make_room` comes first"
        self._clock += 2
        ordered, order = self._operators.sort(keys.to(index_type(self._keys)))
        distinct = ordered.where(ordered != F.pad(ordered, (1, 0))[:-1], 0).long()
        hits = self.hash_table.find(distinct)
        self._operators.scatter(self._last_use, hits, self._clock)

        incoming = self._operators.compact(distinct.where(hits == 0, 0), min(len(keys), self.count))
        taken = self._victims(len(incoming)).where(incoming != 0, 0)
        self._operators.scatter(self._last_use, taken, self._clock - 1)
        outgoing = self.hash_table.keys[taken]
        self.hash_table.put(taken, incoming)
        moves = Moves(taken, incoming, outgoing, distinct.count_nonzero())
        return self.hash_table.find(keys), order, moves

    def _victims(self, wanted: int) -> Tensor:
        """Return the `wanted` slots to evict, from one stripe. Batches take the stripes in turn.

        Searching a stripe makes the cost follow the batch's size and not the cache's. A stripe has
        at least as many slots as the batches in flight can use, so its oldest are never theirs.
        """
        stripes = max(self.count // (max(self._depth, 2) * self._most_ids), 1)
        stripe = (self._clock // 2 % stripes).long()
        by_stripe = self._last_use[1 : 1 + self.count - self.count % stripes].view(-1, stripes)
        ages = (self._clock - by_stripe.index_select(1, stripe)).flatten()
        ages = ages.bitwise_and_(2**31 - 1).clamp_(max=AGES - 1)  # the clock wraps in a long run
        urgency = self._urgency.index_select(0, ages)
        return 1 + stripe + stripes * urgency.argsort(stable=True, descending=True)[:wanted]


def _urgency_by_age(depth: int) -> Tensor:
    """Return the int16 rank [AGES] of each age in ticks. The highest is evicted first.

    The rows of the `depth` batches in flight rank lowest, and empty slots highest.
    """
    ages = torch.arange(AGES)
    ages_faster = (ages % 2 == 1) & (ages >= 2 * depth)
    weighted = torch.where(ages_faster, NEVER_HIT_AGING * ages, ages)
    return (weighted.argsort(stable=True).argsort() - AGES // 2).short()
