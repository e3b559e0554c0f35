"""From ids to finished embeddings, on the device that holds their rows."""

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
from trainer.inference.placement import Held
from trainer.inference.tables import Stored, Whole
from trainer.ops.gather import PADDING, is_real, take_rows
from trainer.ops.jagged import Bags, offsets_of

_NO_STATE = SparseOptimizerConfig(name="sgd")


class Ids(NamedTuple):
    """Those of one lookup's features."""

    lengths: Tensor  # [features, batch]
    ids: Tensor
    weights: Tensor | None


def is_summed(feature: FeatureConfig) -> bool:
    """Return whether FBGEMM's kernel can look it up."""
    return not (feature.is_sequence or feature.is_weighted)


def record_of(config: Config, held: Held) -> RowLayout:
    return RowLayout(_NO_STATE.name, len(held.columns), DTYPES[config.tables[held.table].precision])


class PooledLookup:
    """The plain bags of any number of whole shards, in one kernel: [batch, padded widths]."""

    def __init__(
        self, config: Config, shards: Sequence[Held], device: torch.device, dtype: torch.dtype
    ) -> None:
        features = list(config.features.values())
        served = [
            (n, shard)
            for shard, held in enumerate(shards)
            for n, feature in enumerate(features)
            if feature.table == held.table and is_summed(feature)
        ]
        widths = [padded(len(shards[shard].columns)) for _, shard in served]
        starts = zip(served, accumulate(widths, initial=0), strict=False)
        self.spans = [ColumnSlice(n, shards[shard].columns, start) for (n, shard), start in starts]

        means = torch.tensor([features[n].pooling == "mean" for n, _ in served])
        self._means = means.to(device)[:, None] if means.any() else None
        self._feature_of_column = torch.repeat_interleave(torch.tensor(widths)).to(device)
        self._dtype = dtype
        shapes = [(config.tables[held.table].rows, record_of(config, held)) for held in shards]
        # A mean is divided before it is rounded, as in training.
        sums = dtype if self._means is None and device.type != "cpu" else torch.float32
        self._kernel = FbgemmBackend(
            shapes, [shard for _, shard in served], _NO_STATE, device, sums
        )

    def weights(self, shard: int) -> Tensor:
        return self._kernel.tensors(shard)["weights"]

    def __call__(self, given: Ids) -> Tensor:
        sums, _ = self._kernel.look_up(Bags(given.ids, offsets_of(given.lengths)))
        if self._means is not None:
            divisor = (given.lengths * self._means).clamp(min=1).float().T
            sums = sums / divisor.index_select(1, self._feature_of_column)
        return sums.to(self._dtype)


class RowLookup:
    """One feature of any kind, from single rows: [batch, columns] or [batch, length, columns]."""

    def __init__(
        self, config: Config, feature: int, held: Held, table: Whole | Stored, dtype: torch.dtype
    ) -> None:
        self.spans = [ColumnSlice(feature, held.columns, 0)]
        self._feature = list(config.features.values())[feature]
        self._table = table
        self._dtype = dtype

    def __call__(self, given: Ids) -> Tensor:
        rows, at = self._table.gather(given.ids)
        lengths = given.lengths[0]
        weights = given.weights
        if self._feature.is_sequence:
            real = is_real(lengths, self._feature.max_length or 0)
            if weights is not None:
                weights = weights.new_zeros(real.shape).masked_scatter_(real, weights)
            at = at.new_full(real.shape, PADDING).masked_scatter_(real, at)
            return take_rows(rows, at, weights, self._dtype)
        sums = F.embedding_bag(
            at,
            rows,
            offsets_of(lengths),
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        if self._feature.pooling == "mean" and weights is None:  # weights come divided already
            sums = sums / lengths.clamp(min=1)[:, None]
        return sums.to(self._dtype)
