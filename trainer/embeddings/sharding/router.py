"""Sorts a batch's pooled bags by the worker and the lookup that they go to, before the exchange."""

from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharding.layout import Lookup
from trainer.ops.fbgemm import ops
from trainer.ops.jagged import KeyPermutation


class Router:
    """Bucketizes a feature's ids over its row shards, and copies them to each column shard."""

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
        self._buckets = max((len(tables[feature].shards) for feature in row_sharded), default=0)
        self._block_sizes = torch.tensor([block_sizes[n] for n in row_sharded], device=device)
        self._select_row_sharded = KeyPermutation(row_sharded, device)

        # The keys to pick from are the features, and then each bucket of the row-sharded ones.
        keys = []
        copies = Counter(row_sharded)  # how often each feature's ids are sent
        for feature, shard in lookups:
            if feature in row_sharded:
                bucket = shard.rows.start // block_sizes[feature]
                keys.append(len(tables) + bucket * len(row_sharded) + row_sharded.index(feature))
            else:
                keys.append(feature)
                copies[feature] += 1
        self._select = KeyPermutation(keys, device)
        self._copies = np.array([copies[feature] for feature in range(len(tables))])

    def route(self, lengths: Tensor, ids: Tensor, counts: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return lengths [lookups, batch], and ids relative to their shard's first row.

        `lengths` is [features, batch], and `counts` [features] has its sums.
        """
        if not self._row_sharded:
            return self._select(lengths, ids, counts)
        if counts[self._row_sharded].any():
            chosen_lengths, chosen_ids = self._select_row_sharded(lengths, ids, counts)
            bucket_lengths, bucket_ids, *_ = ops.block_bucketize_sparse_features(
                chosen_lengths.flatten(), chosen_ids, False, False, self._block_sizes, self._buckets
            )
            lengths = torch.cat([lengths, bucket_lengths.view(-1, lengths.shape[1])])
            ids = torch.cat([ids, bucket_ids])
        else:
            lengths = F.pad(lengths, (0, 0, 0, self._buckets * len(self._row_sharded)))
        return self._select.by_total(lengths, ids, int(counts @ self._copies))
