"""`IdIndex`, which turns the ids of a group of shards into keys: one run of numbers for them all.

Whatever is kept for each row of a group goes by key: its dirty level, its row in a stack of shards,
its slot in a cache, and its record in host memory or on disk.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.plan import Shard
from trainer.ops.jagged import Bags


class ShardIds(NamedTuple):
    """Those of some keys that belong to one shard."""

    shard: Shard
    indices: Tensor  # where they are among the keys
    ids: Tensor  # their rows in the whole table


class IdIndex:
    """Numbers the `count` rows of `shards`, shard after shard."""

    def __init__(self, lookups: Sequence[Shard], device: torch.device, first_key: int = 0) -> None:
        """`lookups` has the shard of each feature in the group's bags, so a shard may repeat."""
        self.shards = list(dict.fromkeys(lookups))
        starts = accumulate((len(shard.rows) for shard in self.shards), initial=first_key)
        self._keys = {
            shard: range(start, start + len(shard.rows))
            for shard, start in zip(self.shards, starts, strict=False)
        }
        self.count = sum(len(shard.rows) for shard in self.shards)
        # [lookups]: the key of each lookup's first row.
        self.first_keys = torch.tensor([self._keys[x].start for x in lookups], device=device)

    def key_range(self, shard: Shard) -> range:
        return self._keys[shard]

    def keys_of(self, shard: Shard, ids: Tensor) -> Tensor:
        """Return the keys of a shard's rows, given their `ids` in the whole table."""
        return ids + (self._keys[shard].start - shard.rows.start)

    def keys_of_bags(self, bags: Bags) -> Tensor:
        """Return the key of each id. The bags are ordered by lookup, with ids local to a shard.

        Padding gets the key 0, which means none to an index that counts from 1.
        """
        positions = torch.arange(len(bags.ids), device=bags.ids.device)
        if len(self.shards) == 1:
            keys = bags.ids + self._keys[self.shards[0]].start
        else:
            samples = (len(bags.offsets) - 1) // len(self.first_keys)
            starts = bags.offsets[samples:-1:samples].contiguous()
            keys = bags.ids + self.first_keys[torch.bucketize(positions, starts, right=True)]
        return keys.masked_fill_(positions >= bags.offsets[-1], 0)

    def by_shard(self, keys: Tensor) -> Iterator[ShardIds]:
        """Turn keys back into ids, for each shard that has any of them."""
        for shard, own in self._keys.items():
            (indices,) = ((keys >= own.start) & (keys < own.stop)).nonzero(as_tuple=True)
            if len(indices):
                yield ShardIds(shard, indices, keys[indices] - own.start + shard.rows.start)
