"""Merges the shardings' blocks of sums into the model's input, and splits its gradient back up."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import padded
from trainer.embeddings.sharding.layout import ColumnBlock
from trainer.ops.columns import ColumnMap, Columns
from trainer.ops.pooling import MeanPooling


def allows_bf16_sums(spec: EmbeddingSpec, device_type: str) -> bool:
    """Return whether sums in bf16 give the model the same bits, unless row shards add theirs up.

    They do if the model rounds its input to bf16 anyway, and no arithmetic comes between the lookup
    and the model. That halves the largest buffers of a step, and the all-to-all.
    """
    return (
        device_type == "cuda"
        and "cuda" in spec.bf16_devices
        and all(f.pooling == "sum" and not f.is_weighted for f in spec.features.values())
        and all(table.dim == padded(table.dim) for table in spec.tables.values())
    )


def dtype_of_sums(spec: EmbeddingSpec, device: torch.device) -> torch.dtype:
    """Return the dtype of the sums of whole bags."""
    return torch.bfloat16 if allows_bf16_sums(spec, device.type) else torch.float32


class Merge:
    """Puts looked-up columns into config order, drops padding, adds row shards and takes means.

    Each sharding's sums are one flat tensor, in which its blocks [batch, some width] follow one
    another. `batch` is the local batch size, and `width` the total of the pooled features' dims.
    """

    def __init__(
        self,
        spec: EmbeddingSpec,
        blocks: Sequence[Sequence[ColumnBlock]],
        dtypes: Sequence[torch.dtype],
        batch: int,
        device: torch.device,
    ) -> None:
        """For each sharding that has any `blocks`, `dtypes` has the type of their gradient."""
        features = list(spec.features.values())
        dims = [0 if f.is_sequence else spec.tables[f.table].dim for f in features]
        *starts, self._width = accumulate(dims, initial=0)
        self._batch = batch
        self._device = device
        self._dtypes = dtypes
        self._sizes = [batch * sum(block.width for block in own) for own in blocks]
        # The model would cast it anyway.
        in_bf16 = device.type == "cuda" and "cuda" in spec.bf16_devices
        self._dtype = torch.bfloat16 if in_bf16 else torch.float32
        is_mean = [feature.needs_divisor for feature in features]
        self.means = MeanPooling(is_mean, dims, device)

        columns = [_columns_of(own, starts, batch) for own in blocks]
        self._maps = [ColumnMap(own, device) for own in columns]
        # As is usual with one worker, a single block may already be the model's input.
        self._is_identity = (
            list(dtypes) == [self._dtype]
            and self._sizes == [batch * self._width]
            and all(each.places == [(each.start, self._width)] for each in columns[0])
            and not any(is_mean)
        )

    def forward(self, sums: list[Tensor], divisor: Tensor | None) -> Tensor:
        """Return the pooled features [batch, width]."""
        if self._is_identity and sums[0].dtype == self._dtype:
            return sums[0].view(self._batch, self._width)
        merged = torch.empty(self._batch, self._width, dtype=self._dtype, device=self._device)
        for column_map, flat in zip(self._maps, sums, strict=True):
            column_map.gather(merged, flat, divisor)
        return merged

    def backward(self, gradient: Tensor, divisor: Tensor | None) -> list[Tensor]:
        """Given the gradient of the pooled features, return that of each sharding's sums.

        Those are flat, unless the only one is `gradient` itself, whose rows may lie apart.
        """
        if self._is_identity:
            return [gradient]
        pairs = zip(self._sizes, self._dtypes, strict=True)
        gradients = [gradient.new_empty(size, dtype=dtype) for size, dtype in pairs]
        for column_map, flat in zip(self._maps, gradients, strict=True):
            column_map.spread(gradient, flat, divisor)
        return gradients


def _columns_of(blocks: Sequence[ColumnBlock], starts: list[int], batch: int) -> list[Columns]:
    """`starts` has each feature's first column in the model's input."""
    found: dict[tuple[int, range], Columns] = {}
    offsets = accumulate((batch * block.width for block in blocks), initial=0)
    for block, offset in zip(blocks, offsets, strict=False):
        for feature, columns, start in block.slices:
            new = Columns(starts[feature] + columns.start, len(columns), feature, [])
            found.setdefault((feature, columns), new).places.append((offset + start, block.width))
    return list(found.values())
