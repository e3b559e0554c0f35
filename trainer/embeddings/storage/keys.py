"""Numbers the rows of all shards that share a cache, so that one hash table serves them all."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Shard
from trainer.ops.initializer import initial_rows, table_key
from trainer.ops.jagged import Bags


class Keys:
    """Converts between a shard's rows and keys, which run from 1 to `count`, shard after shard.

    It also gives rows their initial values, as an `ops.initializer.KeyedRows`.
    """

    def __init__(self, spec: EmbeddingSpec, used: Sequence[Shard], device: torch.device) -> None:
        """`used` has the shard of each lookup. The shards are all of one width."""
        self._spec = spec
        self.shards = list(dict.fromkeys(used))
        *self._firsts, end = accumulate((len(shard.rows) for shard in self.shards), initial=1)
        self.count = end - 1
        self.width = len(used[0].columns)
        firsts = [self._firsts[self.shards.index(shard)] for shard in used]
        self.first_of_lookup = torch.tensor(firsts, device=device)

        # What a kernel needs of each shard, to work out its rows' initial values.
        origins = [
            (first, shard.rows.start, shard.columns.start, table_key(spec.seed, shard.table))
            for first, shard in zip(self._firsts, self.shards, strict=True)
        ]
        scales = [spec.tables[shard.table].init_scale / 2**23 for shard in self.shards]
        self.origins = torch.tensor(origins, device=device).T.contiguous()
        self.scales = torch.tensor(scales, device=device)

    def of(self, bags: Bags) -> Tensor:
        """Return the key of each id. The bags are ordered by lookup, with ids local to a shard."""
        if len(self.shards) == 1:
            return bags.ids + 1
        samples = len(bags.offsets[1:]) // len(self.first_of_lookup)
        ends = bags.offsets[samples::samples].contiguous()
        positions = torch.arange(len(bags.ids), device=ends.device)
        return bags.ids + self.first_of_lookup[torch.bucketize(positions, ends, right=True)]

    def of_rows(self, shard: Shard, rows: Tensor) -> Tensor:
        """Return the keys of a shard's rows, which are numbered as in the whole table."""
        return rows - shard.rows.start + self._firsts[self.shards.index(shard)]

    def by_shard(self, keys: Tensor) -> Iterator[tuple[Shard, Tensor, Tensor]]:
        """Yield (shard, indices into `keys`, rows of its table) for each shard with any of them."""
        for first, shard in zip(self._firsts, self.shards, strict=True):
            (at,) = ((keys >= first) & (keys < first + len(shard.rows))).nonzero(as_tuple=True)
            if len(at):
                yield shard, at, keys[at] - first + shard.rows.start

    def initial(self, keys: Tensor) -> Tensor:
        """Return the rows' weights before training, [keys, width]."""
        weights = torch.empty(len(keys), self.width, device=keys.device)
        for shard, at, rows in self.by_shard(keys):
            seed = self._spec.seed
            scale = self._spec.tables[shard.table].init_scale
            weights[at] = initial_rows(seed, shard.table, scale, rows, shard.columns)
        return weights
