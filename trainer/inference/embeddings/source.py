"""A source of embeddings: all that one device, the RAM or the disk holds of a scorer's tables.

The pipeline gives each source its own lanes, and `all_to_one` merges what they find.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from trainer.checkpoint.reader import CheckpointReader
from trainer.data.batch import Batch
from trainer.embeddings.plan import Shard, as_ranges
from trainer.embeddings.sharding.layout import Lookup
from trainer.embeddings.storage.device import DenseStore
from trainer.embeddings.storage.sparse import SparseStore
from trainer.embeddings.tables.selection import GroupKey, group_key
from trainer.inference.embeddings.lookups import PooledLookup, RowLookup, is_summed, row_layout_of
from trainer.ops.jagged import SparseFeatures, joined
from trainer.planner.inference import ScoringShard


class EmbeddingSource:
    """Some shards, and the lookups that serve their features.

    `slices[n]` says which features' columns lookup n returns.
    """

    def __init__(
        self,
        saved: CheckpointReader,
        held: Sequence[ScoringShard],
        device: torch.device,
        dtype: torch.dtype,
        folder: str | None = None,
    ) -> None:
        """The caller must restore the trained rows into `stores`. A `folder` puts them on disk."""
        config = saved.config
        self._device = device
        features = list(config.features.values())
        self._weighted = [feature.is_weighted for feature in features]
        self._lookups: list[PooledLookup | RowLookup] = []

        # In config order, neighbouring features make one copy, both on the way in and out.
        used = [feature.table for feature in features]
        held = sorted(held, key=lambda shard: used.index(shard.table))
        summed = {feature.table for feature in features if is_summed(feature)}
        sparse: dict[Shard, SparseStore] = {}
        whole: dict[Shard, Tensor] = {}  # the weights [rows, columns]
        groups: dict[GroupKey, list[Shard]] = defaultdict(list)  # those that share a backend
        for name, columns, is_whole in held:
            shard = saved.shard(name, columns)
            layout = row_layout_of(config, shard)
            if not is_whole:
                sparse[shard] = saved.sparse_store(name, folder)
            elif name in summed:
                groups[group_key(layout, shard, device.type)].append(shard)
            else:
                size = len(shard.rows), len(columns)
                whole[shard] = torch.empty(size, dtype=layout.dtype, device=device)
        for shards in groups.values():
            pooled = PooledLookup(config, shards, device, dtype)
            self._lookups.append(pooled)
            whole |= pooled.weights
        for shard, weights in whole.items():
            saved.initialize(shard, weights)
        dense = DenseStore({shard: {"weights": weights} for shard, weights in whole.items()})
        self.stores: list[DenseStore | SparseStore] = [dense, *sparse.values()]

        for name, columns, is_whole in held:
            shard = saved.shard(name, columns)
            store = dense if is_whole else sparse[shard]
            self._lookups += [
                RowLookup(config, Lookup(n, shard), store, device, dtype)
                for n, feature in enumerate(features)
                if feature.table == name and not (is_whole and is_summed(feature))
            ]
        self.slices = [lookup.slices for lookup in self._lookups]
        # Each lookup's features, as runs of consecutive indices.
        self._runs = [as_ranges(each.feature for each in slices) for slices in self.slices]

    def copy_in(self, batch: Batch) -> list[SparseFeatures]:
        """Bring each lookup's ids to the device, and no others."""
        counts = batch.counts.tolist()[: len(self._weighted)]  # no table has the carried ones
        id_offsets = [0, *accumulate(counts)]
        weight_counts = [n * weighted for n, weighted in zip(counts, self._weighted, strict=True)]
        weight_offsets = [0, *accumulate(weight_counts)]
        return [
            SparseFeatures(
                self._copy_features(batch.lengths, range(len(counts) + 1), runs),
                self._copy_features(batch.ids, id_offsets, runs).long(),
                self._copy_features(batch.id_weights, weight_offsets, runs)
                if batch.id_weights is not None and self._weighted[runs[0].start]
                else None,
            )
            for runs in self._runs
        ]

    @torch.no_grad()
    def look_up(self, ids: list[SparseFeatures], pinned: bool) -> list[Tensor]:
        """Return each lookup's embeddings. `pinned` readies those on the host for a GPU."""
        found = [lookup(inputs) for lookup, inputs in zip(self._lookups, ids, strict=True)]
        return [part.pin_memory() if pinned and part.is_cpu else part for part in found]

    def _copy_features(self, values: Tensor, starts: Sequence[int], runs: list[range]) -> Tensor:
        """Bring some features' values to the device. Those of feature n begin at `starts[n]`."""
        parts = [values[starts[run.start] : starts[run.stop]] for run in runs]
        return joined([part.to(self._device, non_blocking=True) for part in parts])
