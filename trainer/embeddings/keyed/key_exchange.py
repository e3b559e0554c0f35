"""`KeyExchange`: takes a batch's keys to their shards, and brings the shards' answers back.

Shards are numbered worker by worker. A worker sends each distinct key once, with the number of its
occurrences. A `slot` is a place in its messages to all workers, and so also in their answers. All
shapes follow from capacities, so a graph can replay the exchange. A lone worker sends nothing.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.all_to_all import AllToAll
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.keyed.hash_ranges import HASHES, hashes_of
from trainer.embeddings.plan import Plan
from trainer.ops.jagged import offsets_of
from trainer.ops.keys.interface import NO_SHARD, Keys
from trainer.runtime.comm import Communicator

# Keys are sorted by their shard and at least so many bits of their hash. Where two keys share
# those, their occurrences mingle and are sent in several slots, which does no harm.
LEAST_HASH_BITS = 20


class SortedKeys(NamedTuple):
    """A batch's ids by shard, with equal keys together. The other tables' and padding come last."""

    order: Tensor  # [ids]: where each came from
    distinct: Tensor  # [ids + 1]: how many distinct keys there are before each place
    before: Tensor  # [workers + 1]: the same before each worker's keys


class KeyRoute(NamedTuple):
    """Where one batch's keys must go."""

    ends: Tensor  # [features]: of each one's ids
    shards: Tensor  # [ids], int32: each id's, in the order of `by_shard` if there is that
    by_shard: SortedKeys | None


class KeyExchange:
    """The exchanges of all keyed tables, which share each collective.

    Attributes:
        shards: Those of all workers, by number.
        own: This worker's.
    """

    def __init__(self, spec: EmbeddingSpec, plan: Plan, comm: Communicator) -> None:
        self._comm = comm
        self._all_to_all = AllToAll(comm, [1] * comm.size, in_bf16=False)
        self._features = len(spec.features)
        by_table = [shard for name in spec.keyed for shard in plan.tables[name].shards]
        self.shards = sorted(by_table, key=lambda shard: shard.worker)
        self.own = [shard for shard in self.shards if shard.worker == comm.rank]
        numbers = {shard: n for n, shard in enumerate(self.shards)}
        count = len(self.shards)

        def on_device(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=comm.device)

        # By feature, and then for the padding: where its shards begin in `by_table`, and the
        # hashes that each has. What has no shard gets the number that follows the last.
        tables = [*(feature.table for feature in spec.features.values()), ""]
        sizes = (len(plan.tables[name].shards) for name in spec.keyed)
        firsts = dict(zip(spec.keyed, accumulate(sizes, initial=0), strict=False))
        starts = [firsts.get(name, count) for name in tables]
        self._firsts = on_device(starts)
        blocks = [len(by_table[first].rows) if first < count else HASHES for first in starts]
        self._blocks = torch.tensor(blocks, device=comm.device)
        self._numbers = on_device([*map(numbers.get, by_table), count])
        self._lone_shards = on_device([first if first < count else NO_SHARD for first in starts])

        workers = [shard.worker for shard in self.shards]
        self._workers = on_device([*workers, comm.size])
        self._first_of_worker = on_device(np.searchsorted(workers, range(comm.size + 1)))
        self._first_own = sum(worker < comm.rank for worker in workers)
        table_numbers = {name: n for n, name in enumerate(spec.keyed)}
        self._tables = on_device([table_numbers[shard.table] for shard in self.shards]).long()
        self._table_count = len(table_numbers)
        self._own_tables = np.array([table_numbers[shard.table] for shard in self.own], np.int64)
        self._own_features = np.array(
            [[name == shard.table for name in tables[:-1]] for shard in self.own], np.int64
        )
        bits = 31 - count.bit_length()
        self._hash_bits, self._label_type = (
            (bits, torch.int32) if bits >= LEAST_HASH_BITS else (32, torch.int64)
        )

    def shards_of(self, features: Tensor, hashes: Tensor) -> Tensor:
        """Return the shard [keys] of each key, given its feature's index and its `hashes_of`."""
        blocks = hashes // self._blocks.index_select(0, features)
        return self._numbers.index_select(0, self._firsts.index_select(0, features) + blocks)

    def route(self, lengths: Tensor, ids: Tensor) -> tuple[KeyRoute, Tensor | None]:
        """Among several workers, also return the batch's needs [workers + keyed tables].

        Those are its distinct keys for each worker, and the most for any one shard of each table.
        What follows the model's features counts as padding.
        """
        ends = lengths[: self._features].sum(1).cumsum(0)
        places = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
        features = torch.bucketize(places, ends.int(), out_int32=True, right=True)
        if self._comm.size == 1:
            return KeyRoute(ends, self._lone_shards.index_select(0, features), None), None

        bits = self._hash_bits
        hashes = hashes_of(ids)
        labels = self.shards_of(features, hashes).to(self._label_type) << bits
        labels, order = (labels | (hashes & 2**bits - 1).to(labels.dtype)).sort(stable=True)
        keys = ids.index_select(0, order)
        is_first = torch.ones_like(keys, dtype=torch.bool)
        torch.logical_or(keys[1:] != keys[:-1], labels[1:] != labels[:-1], out=is_first[1:])
        distinct = offsets_of(is_first)
        shards = (labels >> bits).int()
        numbers = torch.arange(len(self.shards) + 1, dtype=torch.int32, device=ids.device)
        before_shards = distinct.index_select(0, torch.searchsorted(shards, numbers))
        before = before_shards.index_select(0, self._first_of_worker)
        most = before.new_zeros(self._table_count)
        most.scatter_reduce_(0, self._tables, before_shards.diff(), "amax")
        route = KeyRoute(ends, shards, SortedKeys(order, distinct, before))
        return route, torch.cat([before.diff(), most])

    def most_keys(self, needs: np.ndarray) -> np.ndarray:
        """Return how many distinct keys each shard here can get at most.

        `needs` are the largest of all workers or, for a lone one, each feature's most ids.
        """
        workers = self._comm.size
        if workers == 1:
            return self._own_features @ needs[: self._features]
        return workers * needs[workers + self._own_tables]

    def send_keys(self, route: KeyRoute, ids: Tensor, sizes: Tensor) -> tuple[Keys, Tensor | None]:
        """Return the global batch's keys for the shards here, and each sorted id's slot.

        `sizes` [workers] is on the host, and has the capacity of a message to each.
        """
        if not route.by_shard:
            return Keys(ids, route.shards, None), None
        order, distinct, before = route.by_shard
        splits = self._all_to_all.splits(2 * sizes.numpy())
        capacity = int(sizes.sum())
        ranks = distinct[1:]
        first_slots = offsets_of(sizes.to(ids.device, non_blocking=True))
        workers = self._workers.index_select(0, route.shards)
        # What has no shard goes to one spare slot at the end.
        slots = (ranks + (first_slots - before - 1).index_select(0, workers)).clamp_(max=capacity)
        repeats = torch.searchsorted(ranks, ranks, right=True) - torch.searchsorted(ranks, ranks)
        outgoing = ids.new_zeros(capacity + 1, 2)
        outgoing[:, 0].scatter_(0, slots, ids.index_select(0, order))
        outgoing[:, 1].scatter_(0, slots, (repeats << 32) + route.shards)

        received = self._all_to_all.to_shards(outgoing[:-1].flatten(), splits).view(-1, 2)
        _, _, shards, repeats = received.view(torch.int32).unbind(1)
        shards = torch.where(repeats > 0, shards - self._first_own, NO_SHARD)
        return Keys(received[:, 0].contiguous(), shards, repeats.contiguous()), slots

    def send_answers(
        self,
        route: KeyRoute,
        ids: Tensor,
        sizes: Tensor,
        slots: Tensor | None,
        rows: Tensor,
        is_new: Tensor,
    ) -> Tensor:
        """Given `rows` and `is_new` for the keys that came, overwrite the keys among the `ids`.

        Return `is_new` for those.
        """
        if not route.by_shard or slots is None:
            ids.copy_(rows)
            return is_new
        order, distinct, _ = route.by_shard
        splits = self._all_to_all.splits(sizes.numpy())
        received = self._all_to_all.from_shards(2 * rows + is_new, splits)
        answers = received.index_select(0, slots.clamp(max=len(received) - 1))
        has_shard = slots < len(received)
        ids.scatter_(0, order, torch.where(has_shard, answers >> 1, ids.index_select(0, order)))
        flags = (answers & distinct.diff() & has_shard).to(torch.uint8)
        return torch.empty_like(flags).scatter_(0, order, flags)
