"""A source of embeddings: all that one device, the RAM or the disk holds of a scorer's tables.

The pipeline gives each source its own lanes, and `all_to_one` merges what they find.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.ranges import as_ranges
from trainer.data.batch import Batch
from trainer.embeddings.plan import Shard
from trainer.embeddings.tables.fbgemm_backend import family
from trainer.inference.lookups import Ids, PooledLookup, RowLookup, is_summed, row_layout_of
from trainer.inference.placement import ScoringShard
from trainer.inference.tables import FullTable, TrainedRows
from trainer.ops.jagged import joined


class Source:
    """Some shards, and the lookups that serve their features."""

    def __init__(
        self,
        saved: CheckpointReader,
        held: Sequence[ScoringShard],
        device: torch.device,
        dtype: torch.dtype,
        folder: str | None = None,
    ) -> None:
        """The caller must load the trained rows into `tables`. A `folder` puts them on disk."""
        config = saved.config
        self._device = device
        features = list(config.features.values())
        self._weighted = [feature.is_weighted for feature in features]
        self._lookups: list[PooledLookup | RowLookup] = []
        self.tables: dict[str, FullTable | TrainedRows] = {}

        # In config order, neighbouring features make one copy, both on the way in and out.
        used = [feature.table for feature in features]
        held = sorted(held, key=lambda shard: used.index(shard.table))
        summed = {feature.table for feature in features if is_summed(feature)}
        kernels = defaultdict(list)  # the shards that can share an FBGEMM kernel
        for shard in held:
            name, columns, whole = shard
            layout = row_layout_of(config, shard)
            rows = config.tables[name].rows
            if not whole:
                self.tables[name] = TrainedRows(saved, name, folder)
            elif name in summed:
                kernels[family(layout, Shard(name, 0, range(rows), columns))].append(shard)
            else:
                weights = torch.empty(rows, len(columns), dtype=layout.dtype, device=device)
                self.tables[name] = FullTable(saved, name, columns, weights)
        for shards in kernels.values():
            pooled = PooledLookup(config, shards, device, dtype)
            self._lookups.append(pooled)
            for n, (name, columns, _) in enumerate(shards):
                self.tables[name] = FullTable(saved, name, columns, pooled.weights(n))
        self._lookups += [
            RowLookup(config, n, shard, self.tables[shard.table], dtype)
            for shard in held
            for n, feature in enumerate(features)
            if feature.table == shard.table and not (shard.whole and is_summed(feature))
        ]
        self.slices = [lookup.slices for lookup in self._lookups]
        # Each lookup's features, as runs of consecutive indices.
        self._runs = [as_ranges(each.feature for each in slices) for slices in self.slices]

    def copy_in(self, batch: Batch) -> list[Ids]:
        """Bring each lookup's ids to the device, and no others."""
        counts = batch.counts.tolist()
        id_offsets = [0, *accumulate(counts)]
        weight_counts = [n * weighted for n, weighted in zip(counts, self._weighted, strict=True)]
        weight_offsets = [0, *accumulate(weight_counts)]
        return [
            Ids(
                self._copy_features(batch.lengths, range(len(counts) + 1), runs),
                self._copy_features(batch.ids, id_offsets, runs).long(),
                self._copy_features(batch.id_weights, weight_offsets, runs)
                if batch.id_weights is not None and self._weighted[runs[0].start]
                else None,
            )
            for runs in self._runs
        ]

    @torch.no_grad()
    def look_up(self, ids: list[Ids], pinned: bool) -> list[Tensor]:
        """Return each lookup's embeddings. `pinned` readies those on the host for a GPU."""
        found = [lookup(inputs) for lookup, inputs in zip(self._lookups, ids, strict=True)]
        return [part.pin_memory() if pinned and part.is_cpu else part for part in found]

    def _copy_features(self, values: Tensor, starts: Sequence[int], runs: list[range]) -> Tensor:
        """Bring some features' values to the device. Those of feature n begin at `starts[n]`."""
        parts = [values[starts[run.start] : starts[run.stop]] for run in runs]
        return joined([part.to(self._device, non_blocking=True) for part in parts])
