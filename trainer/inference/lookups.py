"""A scorer's lookups: from ids to finished embeddings, on the device that holds their rows.

FBGEMM's kernel pools the unweighted bags of whole tables. Everything else is built from single
rows: sequences, weighted bags, and tables of which only the trained rows are kept.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.config import Config
from trainer.core.optimizer_config import SparseOptimizerConfig
from trainer.core.schema import FeatureConfig
from trainer.embeddings.plan import padded
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import DTYPES, RowLayout
from trainer.inference.all_to_one import ColumnSlice
from trainer.inference.placement import ScoringShard
from trainer.inference.tables import FullTable, TrainedRows
from trainer.ops.gather import PADDING, length_mask, take_rows
from trainer.ops.jagged import Bags, offsets_of

_NO_STATE = SparseOptimizerConfig(name="sgd")


class Ids(NamedTuple):
    """The input of one lookup, for its features only."""

    lengths: Tensor  # [features, batch]
    ids: Tensor  # [ids], by feature and then by sample
    weights: Tensor | None  # [ids]


def is_summed(feature: FeatureConfig) -> bool:
    """Return whether a feature is an unweighted bag, which FBGEMM's kernel can pool."""
    return not (feature.is_sequence or feature.is_weighted)


def row_layout_of(config: Config, held: ScoringShard) -> RowLayout:
    """Return the layout of a shard's rows, which have no optimizer state."""
    return RowLayout(_NO_STATE.name, len(held.columns), DTYPES[config.tables[held.table].precision])


class PooledLookup:
    """Pools the unweighted bags of some whole shards in one kernel, into [batch, padded widths]."""

    def __init__(
        self,
        config: Config,
        shards: Sequence[ScoringShard],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        features = list(config.features.values())
        # The kernel's features in order, as (index in the config, index in `shards`).
        served = [
            (n, shard)
            for shard, held in enumerate(shards)
            for n, feature in enumerate(features)
            if feature.table == held.table and is_summed(feature)
        ]
        widths = [padded(len(shards[shard].columns)) for _, shard in served]
        starts = zip(served, accumulate(widths, initial=0), strict=False)
        self.slices = [ColumnSlice(n, shards[shard].columns, start) for (n, shard), start in starts]

        means = torch.tensor([features[n].pooling == "mean" for n, _ in served])
        self._means = means.to(device)[:, None] if means.any() else None
        self._feature_of_column = torch.repeat_interleave(torch.tensor(widths)).to(device)
        self._dtype = dtype
        shapes = [(config.tables[held.table].rows, row_layout_of(config, held)) for held in shards]
        # A mean is divided before it is rounded, as in training.
        sum_dtype = dtype if self._means is None and device.type != "cpu" else torch.float32
        self._kernel = FbgemmBackend(
            shapes, [shard for _, shard in served], _NO_STATE, device, sum_dtype
        )

    def weights(self, shard: int) -> Tensor:
        """Return a view [rows, columns] of a shard in the kernel's memory, to load it through."""
        return self._kernel.tensors(shard)["weights"]

    def __call__(self, inputs: Ids) -> Tensor:
        sums, _ = self._kernel.look_up(Bags(inputs.ids, offsets_of(inputs.lengths)))
        if self._means is not None:
            divisor = (inputs.lengths * self._means).clamp(min=1).float().T
            sums = sums / divisor.index_select(1, self._feature_of_column)
        return sums.to(self._dtype)


class RowLookup:
    """Builds one feature from single rows, into [batch, columns] or [batch, length, columns]."""

    def __init__(
        self,
        config: Config,
        feature: int,
        held: ScoringShard,
        table: FullTable | TrainedRows,
        dtype: torch.dtype,
    ) -> None:
        self.slices = [ColumnSlice(feature, held.columns, 0)]
        self._feature = list(config.features.values())[feature]
        self._table = table
        self._dtype = dtype

    def __call__(self, inputs: Ids) -> Tensor:
        rows, indices = self._table.gather(inputs.ids)
        lengths = inputs.lengths[0]
        weights = inputs.weights
        if self._feature.is_sequence:
            real = length_mask(lengths, self._feature.max_length or 0)
            if weights is not None:
                weights = weights.new_zeros(real.shape).masked_scatter_(real, weights)
            indices = indices.new_full(real.shape, PADDING).masked_scatter_(real, indices)
            return take_rows(rows, indices, weights, self._dtype)
        sums = F.embedding_bag(
            indices,
            rows,
            offsets_of(lengths),
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        if self._feature.pooling == "mean" and weights is None:  # weights come divided already
            sums = sums / lengths.clamp(min=1)[:, None]
        return sums.to(self._dtype)
