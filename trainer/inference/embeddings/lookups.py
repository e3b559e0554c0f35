"""A scorer's lookups: from ids to finished embeddings, on the device that holds their rows.

They are built from training's backend, stores and pooling, read-only. The backend pools the
unweighted bags of whole tables. Everything else is made from single rows: sequences, weighted bags,
and tables of which only the trained rows are kept. Each lookup is given only its own features.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.config import Config
from trainer.core.schema import FeatureConfig
from trainer.core.sections.optimizer import SparseOptimizerConfig
from trainer.embeddings.plan import Shard
from trainer.embeddings.sharding.layout import ColumnSlice, Lookup, column_block
from trainer.embeddings.storage.device import DenseStore
from trainer.embeddings.storage.sparse import SparseStore
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.row_layout import DTYPES, RowLayout
from trainer.embeddings.tables.selection import backend_for
from trainer.ops.gather import PADDING, length_mask, pad_sequences, take_rows
from trainer.ops.jagged import Bags, SparseFeatures, offsets_of
from trainer.ops.pooling import MeanPooling, sum_bags

_NO_STATE = SparseOptimizerConfig(name="sgd")


def is_summed(feature: FeatureConfig) -> bool:
    """Return whether a feature is an unweighted bag, which a backend can pool."""
    return not (feature.is_sequence or feature.is_weighted)


def row_layout_of(config: Config, shard: Shard) -> RowLayout:
    """Return the layout of a shard's rows, which have no optimizer state."""
    dtype = DTYPES[config.tables[shard.table].precision]
    return RowLayout(_NO_STATE.name, len(shard.columns), dtype)


class PooledLookup:
    """Pools the unweighted bags of some whole shards in one kernel, into [batch, padded widths].

    `weights` has a view [rows, columns] of each shard in the backend's memory, to load it through.
    """

    def __init__(
        self, config: Config, shards: Sequence[Shard], device: torch.device, dtype: torch.dtype
    ) -> None:
        features = list(config.features.values())
        lookups = [
            Lookup(n, shard)
            for shard in shards
            for n, feature in enumerate(features)
            if feature.table == shard.table and is_summed(feature)
        ]
        self.slices = column_block(lookups).slices
        self._dtype = dtype
        is_mean = [features[lookup.feature].needs_divisor for lookup in lookups]
        self._means = MeanPooling(is_mean, [lookup.width for lookup in lookups], device)
        # A mean is divided before it is rounded, as in training.
        sum_dtype = torch.float32 if any(is_mean) or device.type == "cpu" else dtype
        shapes = [ShardShape(len(shard.rows), row_layout_of(config, shard)) for shard in shards]
        shard_of_feature = [shards.index(lookup.shard) for lookup in lookups]
        self._backend = backend_for(device)(shapes, shard_of_feature, _NO_STATE, device, sum_dtype)
        buffers = self._backend.buffers
        self.weights = {shard: buffers.tensors(n)["weights"] for n, shard in enumerate(shards)}

    def __call__(self, features: SparseFeatures) -> Tensor:
        sums, _ = self._backend.look_up(Bags(features.ids, offsets_of(features.lengths)))
        return self._means.divide(sums, self._means.divisor(features.lengths)).to(self._dtype)


class RowLookup:
    """Builds one feature from single rows, into [batch, columns] or [batch, length, columns]."""

    def __init__(
        self,
        config: Config,
        lookup: Lookup,
        store: DenseStore | SparseStore,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._shard = lookup.shard
        self.slices = [ColumnSlice(lookup.feature, lookup.shard.columns, 0)]
        self._feature = list(config.features.values())[lookup.feature]
        self._store = store
        self._dtype = dtype
        width = len(lookup.shard.columns)
        self._mean = MeanPooling([self._feature.needs_divisor], [width], device)

    def __call__(self, features: SparseFeatures) -> Tensor:
        rows, indices = self._store.gather(self._shard, features.ids)
        weights = features.weights
        if self._feature.is_sequence:
            is_real = length_mask(features.lengths[0], self._feature.max_length or 0)
            if weights is not None:
                weights = pad_sequences(weights, is_real, 0)
            return take_rows(rows, pad_sequences(indices, is_real, PADDING), weights, self._dtype)
        sums = sum_bags(rows, Bags(indices, offsets_of(features.lengths)), weights)
        return self._mean.divide(sums, self._mean.divisor(features.lengths)).to(self._dtype)
