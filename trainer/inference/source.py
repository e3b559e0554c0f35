"""All that one device, the RAM or the disk holds of a model's tables."""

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
from trainer.inference.lookups import Ids, PooledLookup, RowLookup, is_summed, record_of
from trainer.inference.placement import Held
from trainer.inference.tables import Stored, Whole
from trainer.ops.jagged import joined


class Source:
    def __init__(
        self,
        saved: CheckpointReader,
        held: Sequence[Held],
        device: torch.device,
        dtype: torch.dtype,
        folder: str | None = None,
    ) -> None:
        """The `tables` still lack their trained rows. With a folder, those go to disk."""
        config = saved.config
        self._device = device
        features = list(config.features.values())
        self._weighted = [feature.is_weighted for feature in features]
        self._lookups: list[PooledLookup | RowLookup] = []
        self.tables: dict[str, Whole | Stored] = {}

        # In config order, neighbouring features make one copy, both on the way in and out.
        used = [feature.table for feature in features]
        held = sorted(held, key=lambda shard: used.index(shard.table))
        summed = {feature.table for feature in features if is_summed(feature)}
        kernels = defaultdict(list)
        for shard in held:
            name, columns, whole = shard
            record = record_of(config, shard)
            rows = config.tables[name].rows
            if not whole:
                self.tables[name] = Stored(saved, name, folder)
            elif name in summed:
                kernels[family(record, Shard(name, 0, range(rows), columns))].append(shard)
            else:
                weights = torch.empty(rows, len(columns), dtype=record.dtype, device=device)
                self.tables[name] = Whole(saved, name, columns, weights)
        for shards in kernels.values():
            self._lookups.append(sums := PooledLookup(config, shards, device, dtype))
            for n, (name, columns, _) in enumerate(shards):
                self.tables[name] = Whole(saved, name, columns, sums.weights(n))
        self._lookups += [
            RowLookup(config, n, shard, self.tables[shard.table], dtype)
            for shard in held
            for n, feature in enumerate(features)
            if feature.table == shard.table and not (shard.whole and is_summed(feature))
        ]
        self.spans = [lookup.spans for lookup in self._lookups]
        self._runs = [as_ranges(span.feature for span in spans) for spans in self.spans]

    def copy_in(self, batch: Batch) -> list[Ids]:
        """Bring each lookup's ids to the device, and no others."""
        counts = batch.counts.tolist()
        ids_at = [0, *accumulate(counts)]
        weights_at = [0, *accumulate(n * w for n, w in zip(counts, self._weighted, strict=True))]
        return [
            Ids(
                self._taken(batch.lengths, range(len(counts) + 1), runs),
                self._taken(batch.ids, ids_at, runs).long(),
                self._taken(batch.id_weights, weights_at, runs)
                if batch.id_weights is not None and self._weighted[runs[0].start]
                else None,
            )
            for runs in self._runs
        ]

    @torch.no_grad()
    def look_up(self, ids: list[Ids], pinned: bool) -> list[Tensor]:
        found = [lookup(given) for lookup, given in zip(self._lookups, ids, strict=True)]
        return [part.pin_memory() if pinned and part.is_cpu else part for part in found]

    def _taken(self, values: Tensor, starts: Sequence[int], runs: list[range]) -> Tensor:
        parts = [values[starts[run.start] : starts[run.stop]] for run in runs]
        return joined([part.to(self._device, non_blocking=True) for part in parts])
