"""Finds the ids of a batch's pooled bags for each lookup of every worker, before the exchange."""

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharding.layout import Lookup
from trainer.embeddings.sharding.sharding import LocalIds
from trainer.ops.jagged import Spans, copy_spans


class Router:
    """Bucketizes a feature's ids over its row shards. Its column shards all get the same.

    `is_identity` says whether the lookups are just the features, whole and in their order.
    """

    def __init__(
        self, spec: EmbeddingSpec, plan: Plan, lookups: list[Lookup], device: torch.device
    ) -> None:
        """`lookups` has those of all workers, in the order of the exchange."""
        tables = [plan.tables[feature.table] for feature in spec.features.values()]
        # A table's row shards all have the same size, except for the last.
        block_sizes = [len(table.shards[0].rows) for table in tables]
        features = sorted({lookup.feature for lookup in lookups})
        row_sharded = [feature for feature in features if tables[feature].cut_by_rows]
        self._row_sharded = row_sharded
        self._row_sharded_on_device = torch.tensor(row_sharded, device=device)
        self._buckets = max((len(tables[feature].shards) for feature in row_sharded), default=0)
        self._block_sizes = torch.tensor([block_sizes[n] for n in row_sharded], device=device)

        # The keys to pick from are the features, and then each bucket of the row-sharded ones.
        keys = []
        for feature, shard in lookups:
            if feature in row_sharded:
                bucket = shard.rows.start // block_sizes[feature]
                keys.append(len(tables) + bucket * len(row_sharded) + row_sharded.index(feature))
            else:
                keys.append(feature)
        self._keys = torch.tensor(keys, device=device)
        self.is_identity = keys == list(range(len(tables)))

    def route(self, local: LocalIds) -> tuple[Tensor, Tensor, Spans]:
        """Return lengths [lookups, batch], ids relative to their shard, and each lookup's span."""
        lengths, ids, _ = local.features
        spans = local.spans
        if self._row_sharded:
            from trainer.ops.fbgemm import ops  # FBGEMM is slow to import

            chosen = self._row_sharded_on_device
            capacity = int(local.capacities[self._row_sharded].sum())
            if ids.is_cpu:  # FBGEMM takes padding only on a GPU
                capacity = int(spans.sizes[chosen].sum())
            bucket_lengths, bucket_ids, *_ = ops.block_bucketize_sparse_features(
                lengths.index_select(0, chosen).flatten(),
                copy_spans(ids, spans.chosen(chosen), capacity),
                False,
                False,
                self._block_sizes,
                self._buckets,
            )
            bucket_lengths = bucket_lengths.view(-1, lengths.shape[1])
            buckets = Spans.end_to_end(bucket_lengths.sum(1))
            starts = torch.cat([spans.starts, len(ids) + buckets.starts])
            spans = Spans(starts, torch.cat([spans.sizes, buckets.sizes]))
            lengths = torch.cat([lengths, bucket_lengths])
            ids = torch.cat([ids, bucket_ids])
        return lengths.index_select(0, self._keys), ids, spans.chosen(self._keys)
