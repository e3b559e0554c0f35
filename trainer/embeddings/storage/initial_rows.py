"""The initial values of a cache's rows, which are made only when a batch first touches them."""

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.tables.id_index import IdIndex
from trainer.ops.initializer import initial_rows, table_key


class InitialRows:
    """Gives rows their initial weights by key, as an `ops.initializer.KeyedRows`."""

    def __init__(self, spec: EmbeddingSpec, index: IdIndex, device: torch.device) -> None:
        """The index's shards are all of one width."""
        self._spec = spec
        self._index = index
        self.width = len(index.shards[0].columns)
        origins = [
            (
                index.key_range(shard).start,
                shard.rows.start,
                shard.columns.start,
                table_key(spec.seed, shard.table),
            )
            for shard in index.shards
        ]
        scales = [spec.tables[shard.table].init_scale / 2**23 for shard in index.shards]
        self.origins = torch.tensor(origins, device=device).T.contiguous()
        self.scales = torch.tensor(scales, device=device)

    def initial(self, keys: Tensor) -> Tensor:
        """Return the rows' weights before training, [keys, width]."""
        weights = torch.empty(len(keys), self.width, device=keys.device)
        for shard, indices, ids in self._index.by_shard(keys):
            scale = self._spec.tables[shard.table].init_scale
            weights[indices] = initial_rows(self._spec.seed, shard.table, scale, ids, shard.columns)
        return weights
